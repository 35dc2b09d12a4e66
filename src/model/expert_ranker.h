#pragma once

// Gives an offloaded expert store the rankings of each decode step (experts/ranking.h). The routers leave their logits
// here, and the host ranks them while the device runs the next step, so a step waits only for one small copy.

#include <vector>

#include "checkpoint/sharding/shard.h"
#include "experts/expert_store.h"
#include "model/forward_batch.h"
#include "model/load/weights.h"
#include "ops/route.h"

namespace sluice::model {

class ExpertRanker {
 public:
  static uint64_t bytes_needed(const checkpoint::ModelConfig& config, int decode_rows);
  ExpertRanker(device::Device& device, const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
               const DenseWeights& weights, int decode_rows);

  // For TokenChunk::kept_router_terms. It is absent for a step of too many rows to be ranked.
  ops::View<float> router_terms(int rows) const;
  // Call it once a step is queued. It reports the step before, and queues this one's copy.
  void follow_step(const ForwardBatch& step, experts::ExpertStore& store);

 private:
  void report(experts::ExpertStore& store);
  size_t rankings_size(int rows) const { return biases_.size() * rows * scores_.size(); }

  device::Device& device_;
  ops::RouteArgs own_;  // which of the experts this rank has
  int most_rows_;
  int row_terms_;                           // of all the layers
  std::vector<std::vector<float>> biases_;  // by layer, and empty for a dense one
  device::MirroredArray<float> terms_;
  device::Buffer forced_ = device::no_buffer();  // a RouteTable's rankings, which replace the routers'
  int copied_rows_ = 0;
  std::vector<ops::RowRun> copied_runs_;
  std::vector<float> scores_;
  std::vector<int32_t> rankings_;
};

}  // namespace sluice::model
