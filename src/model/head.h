#pragma once

#include <functional>
#include <span>
#include <vector>

#include "checkpoint/config.h"
#include "ops/backend.h"

namespace sluice {

// Gives an adjustment for each row, in the host's memory, or none at all. It is called once the work that makes the
// logits has been queued, so it can take as long as that work does at no cost.
using AdjustmentSource = std::function<std::span<const LogitAdjustment>()>;

// From the decoder's last output to tokens: the language-model head and the sampler, both on the device. The head takes
// every row as a reply row.
class Head {
 public:
  static uint64_t bytes_needed(const ModelConfig& config, int capacity);
  Head(Backend& backend, const ModelConfig& config, const Matrix& weights, int candidates, int capacity);

  // Sets the host's side: one request for each row to come.
  void assign(std::span<const SampleRequest> requests);
  void upload() { requests_.upload(0, count_); }

  // Each queues the work that makes the logits. The first takes the leading rows of `normed`, and can be recorded.
  void project(const Bf16* normed);
  void project_rows(const Bf16* normed, std::span<const int32_t> rows);

  // Samples those logits, and waits. `source` may be empty. The results last until the next call.
  std::span<const SampleResult> sample(const AdjustmentSource& source);

  std::vector<float> logits(int row) const;
  // For a drafter, which borrows the head between steps: [capacity][the weights' rows].
  float* logit_memory() const { return logits_.data(); }

 private:
  // Queues one copy of all that the adjustments point to, and returns them as the device has them.
  const LogitAdjustment* upload_adjustments(std::span<const LogitAdjustment> adjustments);

  Backend& backend_;
  Matrix weights_;
  int vocabulary_;
  int candidates_;
  size_t capacity_;
  size_t count_ = 0;
  MirroredArray<int32_t> chosen_rows_;
  DeviceArray<Bf16> gathered_;
  DeviceArray<float> logits_;
  MirroredArray<SampleRequest> requests_;
  MirroredArray<SampleResult> results_;
  MirroredArray<std::byte> adjustments_;
};

}  // namespace sluice
