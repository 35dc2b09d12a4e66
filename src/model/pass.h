#pragma once

#include <span>
#include <vector>

#include "base/numeric.h"
#include "device/device.h"
#include "ops/rows.h"

namespace sluice {

// Tokens at neighbouring positions of one sequence.
struct TokenRun {
  std::span<const TokenId> tokens;
  int first_position = 0;
  int sequence = 0;
};

// A batch of rows on its way through the decoder. It holds all that one layer hands to the next, so it can stop after
// any layer, let other passes run, and go on.
class Pass {
 public:
  static uint64_t bytes_needed(int capacity, int hidden_width) {
    return capacity * (2 * sizeof(Bf16) * hidden_width + 3 * sizeof(int32_t));
  }

  Pass(Device& device, RowKind kind, int capacity, int hidden_width)
      : kind_(kind),
        capacity_(capacity),
        inputs_(device, 3 * static_cast<size_t>(capacity)),
        residual_(device, static_cast<size_t>(capacity) * hidden_width),
        normed_(device, residual_.size()) {}

  // Sets the host's side of the batch. The device must have finished with the last one.
  void assign(std::span<const TokenRun> runs);
  void upload() { inputs_.upload(0, 3 * static_cast<size_t>(count_)); }

  Rows rows() const { return {kind_, count_, tokens() + count_, tokens() + count_ + count_, runs_}; }
  const TokenId* tokens() const { return inputs_.data(); }
  Bf16* residual() const { return residual_.data(); }
  Bf16* normed() const { return normed_.data(); }  // the next layer's input, or after the last one the head's

 private:
  RowKind kind_;
  int capacity_;
  int count_ = 0;
  std::vector<RowRun> runs_;
  MirroredArray<int32_t> inputs_;  // tokens, then positions, then sequences
  DeviceArray<Bf16> residual_;
  DeviceArray<Bf16> normed_;
};

}  // namespace sluice
