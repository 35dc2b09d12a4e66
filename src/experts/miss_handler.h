#pragma once

#include "experts/directory.h"
#include "experts/expert_cache.h"
#include "experts/miss_split.h"
#include "ops/backend.h"

namespace sluice::experts {

// The host's work for each MoE layer of one lane of a decode step: it finds the picked experts, divides the misses
// between the CPU and the link, and computes the CPU's share. A MissChannel calls it, from one thread at a time.
//
// Idle threads do not warm their caches with a layer's hottest absent expert. That is only one miss in six, and it
// gained nothing.
//
// After a fault its plans are empty, so the step runs to its end, and end_step() reports the fault.
class MissHandler {
 public:
  MissHandler(ExpertCache& cache, ops::HostBackend& cpu, const ops::HostMissBuffers& report, const MissRates& rates);

  const ops::HostMissBuffers& report() const { return buffers_; }

  struct Step {
    float tokens_per_sequence = 1;
    bool ranked = false;
    bool link_is_busy = false;  // with a prefill's copies, which leave misses half of its rate
    bool promotes_misses = false;
    bool divides = false;  // a shared miss may be an ops::DividedExpert
  };

  void begin_step(const Step& step) {
    const Lock lock(cache_.mutex);
    step_ = step;
  }
  // Writes the plan for the picks in the miss buffers. The device must have finished with the last plan's experts.
  void plan(int layer, int rows);
  std::span<const Miss> misses() const { return misses_; }
  const std::byte* on_host(int missed_expert) const { return places_[missed_expert]; }
  // Writes the CPU's results to the miss buffers.
  bool needs_cpu() const { return !misses_.empty() && misses_.back().way >= MissWay::kShared; }
  bool promotes() const { return !misses_.empty() && misses_.front().way == MissWay::kPromoted; }
  void compute(int layer, int rows, ops::Swiglu swiglu, const std::function<void()>& between_tasks = [] {});
  // Says that the layer's misses need neither the CPU nor the link any longer.
  void stop_serving() { stop_serving(Lock(cache_.mutex)); }
  // Once the device has finished, counts the layers that needed no plan. Throws if the step's results cannot be
  // trusted.
  void end_step();

  void record_fault(const std::string& message) { cache_.record_fault(Lock(cache_.mutex), message); }

 private:
  void place_experts(int layer);
  void choose_ways(const Lock& lock, int layer);
  void write_plan(const Lock& lock, int layer);
  void correct_link_rate();
  void count_hits(const Lock& lock);
  void stop_serving(const Lock& lock);
  void release(const Lock& lock);

  ExpertCache& cache_;
  ops::HostBackend& cpu_;
  ops::HostMissBuffers buffers_;
  MissRates rates_;
  ExpertHistogram histogram_;
  std::vector<Miss> misses_;
  std::vector<const std::byte*> places_;       // of the missed experts
  std::vector<const std::byte*> cpu_slots_;    // of those that one call computes
  std::optional<ops::DividedExpert> divided_;  // if the plan had a miss that could be

  // The expert cache's mutex guards these.
  std::vector<ExpertId> held_on_device_;
  std::vector<ExpertId> held_on_host_;
  std::vector<StagedMatrix> held_staging_;
  bool serving_ = false;
  std::optional<Move> promotion_;
  Step step_;
};

}  // namespace sluice::experts
