#pragma once

#include <vector>

#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "device/arena.h"
#include "experts/expert_layout.h"
#include "ops/gather.h"

namespace sluice::model {

struct LayerWeights {
  const float* input_norm = nullptr;
  const float* post_attention_norm = nullptr;
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  const float* index_query_norm = nullptr;
  const float* index_key_norm = nullptr;
  // Queries, keys, values and the indexer's two, in that order. Neighbours of one format are one matrix.
  std::vector<ops::Matrix> projections;
  ops::Matrix output;
  ops::Matrix gate_up;  // of the dense MLP, or of the shared expert
  ops::Matrix down;
  ops::Matrix router;
  const float* router_bias = nullptr;
};

struct DenseWeights {
  const Bf16* embedding = nullptr;
  ops::AffineTable affine_embedding;  // one of these two is used if `embedding` is null
  ops::Matrix ggml_embedding;
  std::vector<LayerWeights> layers;
  const float* final_norm = nullptr;
  ops::Matrix head;  // its rows are padded with zeros
};

// The weights that are in pinned host memory, where the device's kernels read them in place.
struct HostWeights {
  bool embedding = false;
  bool head = false;
};

struct LoadOptions {
  int threads = 1;
  HostWeights on_host;
  bool direct_reads = false;  // as for Loader
};

// A checkpoint's text model, on a device. A rank's shard may have no embedding and no head.
class Weights {
 public:
  // All but the routed experts.
  static uint64_t dense_bytes(const checkpoint::Checkpoint& checkpoint);
  static uint64_t host_bytes(const checkpoint::Checkpoint& checkpoint, const HostWeights& on_host);  // among those
  // Makes the expert store's first reads too.
  Weights(device::Device& device, const checkpoint::Checkpoint& checkpoint,
          std::span<const experts::ExpertRead> experts, const LoadOptions& options, const Progress& progress);

  const DenseWeights& dense() const { return dense_; }

 private:
  device::Arena memory_;
  device::Arena host_memory_;
  DenseWeights dense_;
};

experts::ExpertLayout expert_layout(const checkpoint::Checkpoint& checkpoint);

// For the reads that come after loading. `checkpoint` must outlive it. Several threads may call it at once, and so may
// call `progress` at once.
experts::ExpertReader make_expert_reader(const checkpoint::Checkpoint& checkpoint, int threads, Progress progress);

}  // namespace sluice::model
