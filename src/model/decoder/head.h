#pragma once

#include <span>
#include <vector>

#include "checkpoint/sharding/shard.h"
#include "device/graph_cache.h"
#include "model/parallel/peers.h"
#include "ops/backend.h"

namespace sluice::model {

// From the decoder's last output to tokens: the language-model head and the sampler, both on the device. The head takes
// every row as a decode row.
//
// Each rank of the first stage makes the logits of its shard of the vocabulary and sends them to rank 0, which samples.
class Head {
 public:
  static uint64_t bytes_needed(const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard, int capacity);
  Head(ops::Backend& backend, const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
       const Peers& peers, const ops::Matrix& weights, int candidates, int capacity);

  // One request for each row to come, kept in host memory until upload().
  void assign(std::span<const ops::SampleRequest> requests);
  void upload() { requests_.upload(0, count_); }

  // Both queue the logits. project() is for rows that every rank of the stage has, and can be captured in a graph.
  void project(const Bf16* normed, int rows);
  void project_rows(const Bf16* normed, std::span<const int32_t> rows);

  // For rows that only rank 0 has. It calls announce() outside any capture, and then broadcast_and_project(), which may
  // be captured once for each number of rows. The other ranks answer with follow().
  void announce(int rows, bool captured);
  void broadcast_and_project(const Bf16* normed, int rows);
  void follow(int rows, bool captured);

  // Samples those logits, and waits. There is an adjustment for each row, in host memory, or none at all. The results
  // last until the next call.
  std::span<const ops::SampleResult> sample(std::span<const ops::LogitAdjustment> adjustments);

  std::vector<float> logits(int row) const;
  const Bf16* chosen_rows() const { return gathered_.data(); }  // of the last project_rows()
  // For a drafter, which borrows the head between steps: [capacity][logit_stride()].
  float* logit_memory() const { return logits_.data(); }
  int logit_stride() const { return round_up(vocabulary_, kWidthMultiple); }

 private:
  // Queues one copy of all that the adjustments point to, and returns them as the device has them.
  const ops::LogitAdjustment* upload_adjustments(std::span<const ops::LogitAdjustment> adjustments);
  void collect_logits(int rows);

  ops::Backend& backend_;
  const checkpoint::RankShard& shard_;
  Peers peers_;
  ops::Matrix weights_;
  int width_;
  int vocabulary_;
  int candidates_;
  size_t capacity_;
  size_t count_ = 0;
  device::MirroredArray<int32_t> chosen_rows_;
  device::DeviceArray<Bf16> gathered_;
  device::DeviceArray<float> logits_;
  device::DeviceArray<float> parts_;  // the ranks' shards of the logits, end to end
  device::MirroredArray<ops::SampleRequest> requests_;
  device::MirroredArray<ops::SampleResult> results_;
  device::MirroredArray<std::byte> adjustments_;
  device::GraphCache graphs_{backend_.device()};
};

}  // namespace sluice::model
