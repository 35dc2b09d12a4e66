#pragma once

#include <vector>

#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "experts/expert_store.h"

namespace sluice {

struct LayerWeights {
  const float* input_norm = nullptr;
  const float* post_attention_norm = nullptr;
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  const float* index_query_norm = nullptr;
  const float* index_key_norm = nullptr;
  // Queries, keys, values and the indexer's two, in that order. Neighbours of one format are one matrix.
  std::vector<Matrix> projections;
  Matrix output;
  Matrix gate_up;  // of the dense MLP, or of the shared expert
  Matrix down;
  Matrix router;
  const float* router_bias = nullptr;
};

struct DenseWeights {
  const Bf16* embedding = nullptr;
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  Matrix head;  // its rows are padded with zeros
};

// A checkpoint's text model, on a device.
class Weights {
 public:
  static uint64_t bytes_needed(const Checkpoint& checkpoint);
  Weights(Backend& backend, const Checkpoint& checkpoint, int threads, const Progress& progress);

  const DenseWeights& dense() const { return dense_; }
  const ExpertStore& experts() const { return experts_; }

 private:
  Buffer memory_ = no_buffer();
  DenseWeights dense_;
  ExpertStore experts_;
};

}  // namespace sluice
