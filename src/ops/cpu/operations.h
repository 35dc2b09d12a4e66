#pragma once

// The CPU back end. An operation cuts its work into tasks for the thread pool, and leaves the inner loops to Kernels.
// No sum is split by thread, so the bits do not depend on the number of threads. Besides running whole models, it
// computes the experts that miss a GPU's expert cache, which costs less than sending their weights over PCIe.

#include <algorithm>
#include <functional>

#include "base/bump_allocator.h"
#include "base/thread_pool.h"
#include "ops/backend.h"
#include "ops/cpu/kernels.h"
#include "ops/cpu/node_queues.h"
#include "ops/cpu/thread_runs.h"
#include "ops/drafting.h"

namespace sluice::ops::cpu {

// What an operation runs with.
struct Workspace {
  const Kernels& kernels;
  ThreadPool& pool;
  std::span<std::byte> memory;
  std::span<std::byte> rotation_memory;     // separate, because a rotated matmul uses `memory` too
  const TensorCore* tensor_core = nullptr;  // as in HostBackend
  const std::function<void()>* between_tasks = nullptr;

  // Calls task(index, thread). Passing it on by reference keeps std::function from allocating.
  template <typename Task>
  void for_each(int64_t count, const Task& task) const {
    if (between_tasks == nullptr) return pool.for_each(count, std::cref(task));
    const auto interrupted = [&](int64_t index, int thread) {
      task(index, thread);
      if (thread == 0) (*between_tasks)();
    };
    pool.for_each(count, std::cref(interrupted));
  }

  // The same, for tasks whose time goes on reading the weights at weights_of(index).
  template <typename WeightsOf, typename Task>
  void for_each_reading(int64_t count, const WeightsOf& weights_of, const Task& task) const {
    const platform::MemoryNodes& nodes = platform::MemoryNodes::of_this_host();
    if (nodes.count() == 1) {
      ThreadRuns runs(pool.size(), count);
      return for_each(count, [&](int64_t /*index*/, int thread) { task(runs.take(thread), thread); });
    }
    const auto node_of = [&](int64_t index) { return nodes.of_address(weights_of(index)); };
    NodeQueues queues(nodes.count(), count, node_of);
    for_each(count, [&](int64_t /*index*/, int thread) { task(queues.take(nodes.of_this_thread()), thread); });
  }

  // Calls task(row) for rows that write to the KV cache. Sequences that share a page may write the same values to the
  // same place, so rows at one position go to one thread.
  template <typename Task>
  void for_each_cached_row(int rows, const int32_t* positions, const Task& task) const {
    const uint32_t classes = std::min(rows, kBlockTokens);
    for_each(classes, [&](int64_t own, int /*thread*/) {
      for (int row = 0; row < rows; ++row) {
        if (static_cast<uint32_t>(positions[row]) % classes == own) task(row);
      }
    });
  }
};

// Row `row` of an array whose rows are `stride` values apart.
template <typename T>
T* row_of(T* array, int64_t row, int64_t stride) {
  return array + row * stride;
}

void gather(const Workspace& work, const GatherArgs& args);
void add_norm(const Workspace& work, const AddNormArgs& args);
void linear(const Workspace& work, const LinearArgs& args);
void prepare_heads(const Workspace& work, const PrepareHeadsArgs& args);
void select_blocks(const Workspace& work, const SelectBlocksArgs& args);
void attention(const Workspace& work, const AttentionArgs& args);
void route(const Workspace& work, const RouteArgs& args);
void expert_mlp(const Workspace& work, const ExpertMlpArgs& args);
void tensor_core_linear(const Workspace& work, const LinearArgs& args);
void post_picks(const MissReportArgs& args);
void receive_plan(const MissReportArgs& args);
void collect_picks(const MissReportArgs& args);
void sample(const Workspace& work, const SampleArgs& args);
void add_parts(const Workspace& work, const AddPartsArgs& args);
void copy_rows(const CopyRowsArgs& args);
void read_memory(const Workspace& work, std::span<const std::byte> memory);

uint64_t linear_scratch_bytes(const OpLimits& limits, int threads);
uint64_t rotation_scratch_bytes(const OpLimits& limits);
uint64_t select_blocks_scratch_bytes(const OpLimits& limits);
uint64_t attention_scratch_bytes(int threads);
uint64_t expert_mlp_scratch_bytes(const OpLimits& limits, int threads, bool imitates);
uint64_t sample_scratch_bytes(const OpLimits& limits, int threads);

// These operations use none of the workspace's memory.
std::unique_ptr<DraftOps> make_draft_ops(const Workspace& work);

// A plane is [patch][kPatchHeadWidth].
class CpuVision final : public VisionOps {
 public:
  CpuVision(const Kernels& kernels, ThreadPool& pool) : work_{kernels, pool} {}

  void cut_patches(const CutPatchesArgs& args) override;
  void layer_norm(const LayerNormArgs& args) override;
  void add_bias(const AddBiasArgs& args) override;
  void prepare_heads(const PreparePatchHeadsArgs& args) override;
  void attention(const PatchAttentionArgs& args) override;

 private:
  Workspace work_;
};

}  // namespace sluice::ops::cpu
