#pragma once

// The CPU's part of a short prefill. Such a batch has few rows for each expert, so it spends its time on the link while
// host memory could give more than twice as much. The link takes a layer's absent experts from those with the most rows
// down, and the CPU takes them from the fewest up, until the two meet. Each takes more as it finishes, so both end
// together whatever their speeds turn out to be.

#include <future>

#include "base/task_queue.h"
#include "experts/miss_split.h"
#include "experts/prefetcher.h"
#include "ops/backend.h"

namespace sluice::experts {

// The most rows that the CPU takes at once. Its back end needs scratch for them, with one pick each.
inline constexpr int kCpuPrefillRows = 256;

// The engine's thread calls it, between steps, and a thread of its own leads the CPU's.
class CpuPrefill {
 public:
  // `cpu` must give the bits of `gpu`.
  CpuPrefill(ops::Backend& gpu, ops::Backend& cpu, ExpertCache& cache, ExpertPrefetcher& prefetcher,
             const MissRates& rates, int most_rows, bool adapted);

  static uint64_t device_bytes(const ExpertLayout& layout, int most_rows) {
    return sizeof(int32_t) * most_rows * layout.picks_per_row;
  }

  // Takes the place of ExpertPrefetcher::need(). `picks` are in host memory, and both they and `histogram` must last
  // until the layer is finished.
  void begin_layer(int layer, const ops::ExpertMlpArgs& args, std::span<const int32_t> picks,
                   const ExpertHistogram& histogram);
  // Calls `run_on_gpu` for the other experts, waits for the CPU, and queues the copy of its results to the device.
  void finish_layer(const std::function<void()>& run_on_gpu);

 private:
  int count_worth_taking(std::span<const ExpertId> absent, int in_flight) const;
  void compute(std::span<const ExpertId> experts);

  ops::Backend& gpu_;
  ops::Backend& cpu_;
  ExpertCache& cache_;
  ExpertPrefetcher& prefetcher_;
  MissRates rates_;
  int most_results_;
  device::Buffer inputs_;                       // a copy of the layer's
  device::Buffer results_;                      // in the order in which they were computed
  device::MirroredArray<int32_t> result_rows_;  // of each pick, or -1 for the GPU's
  std::unique_ptr<device::Event> inputs_copied_;
  std::vector<Bf16> taken_inputs_;

  // For adapters, as in ExpertMlpArgs. The first two are laid out as `inputs_` and `results_` are, with a row for each
  // pick.
  device::Buffer updates_ = device::no_buffer();
  device::Buffer inner_ = device::no_buffer();
  std::vector<Bf16> taken_updates_;
  std::vector<float> sums_;

  // Of the layer under way.
  int layer_ = 0;
  ops::ExpertMlpArgs args_;
  std::span<const int32_t> picks_;
  const ExpertHistogram* histogram_ = nullptr;
  int results_count_ = 0;
  std::future<void> finished_;

  TaskQueue thread_{1};  // last, so that it stops first
};

}  // namespace sluice::experts
