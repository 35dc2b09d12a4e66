#pragma once

#include <span>
#include <vector>

#include "base/forced_picks.h"
#include "base/media_segment.h"
#include "checkpoint/config.h"
#include "device/device.h"
#include "ops/rows.h"

namespace sluice {

// Tokens at neighbouring positions of one sequence.
struct TokenRun {
  std::span<const TokenId> tokens;
  int first_position = 0;
  int sequence = 0;
  const ForcedPicks* forced_picks = nullptr;
  std::span<const PlacedMedia> media;  // the whole prompt's
};

// As many of a pass's rows as the operations take at once.
struct Tile {
  Rows rows;
  const TokenId* tokens = nullptr;
  Bf16* residual = nullptr;
  Bf16* normed = nullptr;  // the next layer's input, or after the last one the head's
  const int32_t* forced_picks = nullptr;
  size_t forced_layer_stride = 0;

  const int32_t* forced_picks_of(int layer) const {
    return forced_picks == nullptr ? nullptr : forced_picks + layer * forced_layer_stride;
  }
};

struct PassLimits {
  RowKind kind = RowKind::kReply;
  int rows = 0;
  int tile_rows = 0;
  bool forced_picks = false;  // every run then has them
};

// A batch of rows on its way through the decoder. It holds all that one layer hands to the next, so it can stop after
// any layer, let other passes run, and go on. A layer runs its tiles in order, so its experts are fetched once for many
// more rows than there is scratch for.
class Pass {
 public:
  static uint64_t bytes_needed(const ModelConfig& config, const PassLimits& limits);
  Pass(Device& device, const ModelConfig& config, const PassLimits& limits);

  // Sets the host's side of the batch. The device must have finished with the last one.
  void assign(std::span<const TokenRun> runs);
  void upload();

  int rows() const { return count_; }
  int sequences() const { return sequences_; }
  std::span<const Tile> tiles() const { return tiles_; }
  Bf16* normed() const { return normed_.data(); }

 private:
  void assign_forced_picks(const TokenRun& run, int first_row);
  void cut_tiles();

  const ModelConfig& config_;
  PassLimits limits_;
  int count_ = 0;
  int sequences_ = 0;
  std::vector<std::vector<RowRun>> tile_runs_;
  std::vector<Tile> tiles_;
  MirroredArray<int32_t> inputs_;  // tokens, then positions, then sequences, then each layer's forced picks
  DeviceArray<Bf16> residual_;
  DeviceArray<Bf16> normed_;
};

}  // namespace sluice
