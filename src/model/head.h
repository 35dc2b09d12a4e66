#pragma once

#include <span>

#include "checkpoint/config.h"
#include "ops/backend.h"

namespace sluice {

// From the decoder's last output to tokens: the language-model head and the sampler, both on the device. The head takes
// every row as a reply row.
class Head {
 public:
  static uint64_t bytes_needed(const ModelConfig& config, int capacity);
  Head(Backend& backend, const ModelConfig& config, const Matrix& weights, int candidates, int capacity);

  // Sets the host's side: one request for each row to come.
  void assign(std::span<const SampleRequest> requests);
  void upload() { requests_.upload(0, count_); }

  // Each queues the work and the copy of its results. The first takes the leading rows of `normed`.
  void sample(const Bf16* normed);
  void sample_rows(const Bf16* normed, std::span<const int32_t> rows);

  // Valid once the device has been waited for.
  std::span<const SampleResult> results() const { return {results_.host(), count_}; }

 private:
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
};

}  // namespace sluice
