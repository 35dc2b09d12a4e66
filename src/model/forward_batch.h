#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/config/config.h"
#include "device/device.h"
#include "model/lora/store.h"
#include "model/routing_override.h"
#include "ops/view.h"
#include "types/media_segment.h"

namespace sluice::model {

// Tokens at neighbouring positions of one sequence.
struct TokenRun {
  std::span<const TokenId> tokens;
  int first_position = 0;
  int sequence = 0;
  RequestId request = 0;               // known to rank 0 alone
  std::span<const PlacedMedia> media;  // the whole prompt's
  int adapter = kNoAdapter;            // its slot
  int unread_rows = 0;                 // in prefill, the leading rows of which only keys and values are wanted
};

inline int count_rows(std::span<const TokenRun> runs) {
  int rows = 0;
  for (const TokenRun& run : runs) rows += static_cast<int>(run.tokens.size());
  return rows;
}

// As many of a forward batch's rows as the operations take at once.
struct TokenChunk {
  ops::Rows rows;
  const TokenId* tokens = nullptr;
  ops::View<Bf16> residual;
  ops::View<Bf16> normed;              // the next layer's input, or after the last one the head's
  int first_row = 0;                   // in its batch
  const RouteTable* routes = nullptr;  // or null, for the router's own
  AdaptedRows adapted;
  ops::View<int32_t> kept_picks;       // optional: each row's, layer by layer
  ops::View<float> kept_router_terms;  // likewise
  int unread_rows = 0;                 // as in TokenRun

  // Some of its rows, which are `runs` if they are prefill rows.
  TokenChunk slice(int first, int count, std::span<const ops::RowRun> runs = {}) const;

  // Some scratch, with a row for each of the chunk's.
  template <typename T>
  ops::View<T> view(T* data, int width) const {
    return {data, rows.count, width};
  }
};

struct BatchLimits {
  ops::RowKind kind = ops::RowKind::kDecode;
  int rows = 0;
  int chunk_rows = 0;
  bool keeps_picks = false;
};

// A batch of rows on its way through the decoder. It holds all that one layer hands to the next, so it can stop after
// any layer, let other batches run, and go on. A layer runs its chunks in order, so its experts are fetched once for
// many more rows than there is scratch for.
class ForwardBatch {
 public:
  static uint64_t bytes_needed(const checkpoint::ModelConfig& config, const BatchLimits& limits);
  // Of the rows' residuals and normed inputs, which are not among those.
  static uint64_t hidden_bytes(const checkpoint::ModelConfig& config, int rows);
  ForwardBatch(device::Device& device, const checkpoint::ModelConfig& config, const BatchLimits& limits,
               std::unique_ptr<RouteTable> routes, AdapterStore* adapters);

  // Fills the batch's inputs in host memory, for upload(). The device must have finished with the last one. `hidden`
  // has hidden_bytes() for the rows.
  void assign(std::span<const TokenRun> runs, std::byte* hidden, ops::View<float> kept_router_terms = {});
  void upload();
  // Cuts it into chunks anew, which may be done between any two layers.
  void cut_chunks(int chunk_rows);

  int rows() const { return count_; }
  int unread_rows() const;  // of all its chunks
  int sequences() const { return sequences_; }
  std::span<const ops::RowRun> runs() const { return runs_; }
  std::vector<ops::RowRun> sequence_runs() const;  // in which a sequence's drafts join its own row
  std::span<const TokenChunk> chunks() const { return chunks_; }
  // A decode batch in parts with even shares of its sequences, of which it must have at least as many.
  std::vector<TokenChunk> split(int parts) const;
  Bf16* normed() const { return residual_ + ptrdiff_t{count_} * config_.hidden_width; }
  int adapter_of(int row) const { return adapters_ ? adapters_->slot(row) : kNoAdapter; }
  // The experts that the router picked for some rows of a finished batch, as [row][layer][pick]. A dense layer has
  // zeros.
  std::vector<int32_t> picks(int first_row, int rows) const;

 private:
  TokenChunk whole() const;

  device::Device& device_;
  const checkpoint::ModelConfig& config_;
  BatchLimits limits_;
  std::unique_ptr<RouteTable> routes_;  // or null
  int count_ = 0;
  int sequences_ = 0;
  std::vector<ops::RowRun> runs_;
  std::vector<int> unread_rows_;  // of each run
  std::vector<std::vector<ops::RowRun>> chunk_runs_;
  std::vector<TokenChunk> chunks_;
  device::MirroredArray<int32_t> inputs_;  // tokens, then positions, then sequences
  Bf16* residual_ = nullptr;
  std::optional<RowAdapters> adapters_;
  device::DeviceArray<int32_t> kept_picks_;
  ops::View<float> kept_router_terms_;
};

}  // namespace sluice::model
