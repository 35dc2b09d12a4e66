#pragma once

// How a captured decode step asks the host where a layer's experts are, and gets back the work that the host took on.
// Both sides poll counters in staging memory, so the step stays one graph and neither calls the driver.
//
// Most layers miss nothing. post_picks then finds every pick in the device's own table of slots, makes the plan from
// that, and only notes the picks in `hits`, which the host reads after the step. Otherwise:
//
//   device                                          host
//   post_picks     sends the picks and their rows
//   (other work, more than the overlapped matmul)   writes a plan, and sets `planned`
//   receive_plan   waits for the plan
//   promote_miss   fetches an expert to a slot      sets `started`
//   expert_mlp     kWhole, on plan.whole()          computes its picks, and sets `finished`
//   collect_picks  fetches down matrices once it has started, then waits for its results and copies them
//   expert_mlp     kDown, on plan.down()
//
// A picked expert is computed in one of three ways. With a `whole` address, all by the device. With a `down` address,
// its gated matmul by the host while the device fetches its down matrix to a staging slot. With neither, all by the
// host. Where that would leave the link idle, one expert with a `down` address is also divided(): the device computes
// the first strips of its gated matmul from host memory, beside its own experts.
//
// promote_miss is only for steps whose misses keep host memory busy. A miss that is hot enough to be promoted then
// crosses the link once, to its slot, where it is also computed.
//
// The host serves one lane at a time. A fetch that did not wait for its lane's turn would slow the one being served.
// A lane that is alone need not wait, and may fetch from receive_plan on.
//
// A wait that times out sets `timed_out`. From then on nothing waits, plans are empty, and results are meaningless.

#include <cstdint>

#include "ops/expert_mlp.h"

namespace sluice::ops {

inline constexpr int kStagingSlots = 4;

// A view of one array of addresses.
struct ExpertPlan {
  const std::byte** words = nullptr;
  int experts = 0;

  static constexpr int size(int experts) { return 2 * experts + kStagingSlots + 4; }
  constexpr const std::byte** whole() const { return words; }
  constexpr const std::byte** down() const { return words + experts; }
  // The down matrix in pinned memory to fetch to each staging slot, or null.
  constexpr const std::byte** fetched() const { return down() + experts; }
  // The expert in pinned memory that promote_miss fetches, or null, and then its slot.
  constexpr const std::byte** promoted() const { return fetched() + kStagingSlots; }
  SLUICE_HOST_DEVICE DividedExpert* divided() const { return reinterpret_cast<DividedExpert*>(promoted() + 2); }
};
static_assert(sizeof(DividedExpert) == 2 * sizeof(std::byte*));

// Posts are numbered from 1. The host answers one by setting a counter to its number.
struct MissSignals {
  alignas(128) uint32_t posted = 0;
  int32_t layer = 0;
  int32_t rows = 0;
  Swiglu swiglu;
  bool adapted = false;  // HostMissBuffers::update is this post's, and the device wants every `inner` of the host's
  uint32_t timed_out = 0;
  uint32_t whole_done = 0;  // by the device, once it has computed plan.whole()
  alignas(128) uint32_t planned = 0;
  alignas(128) uint32_t started = 0;
  alignas(128) uint32_t finished = 0;
};

// In staging memory.
struct HostMissBuffers {
  MissSignals* signals = nullptr;
  int32_t* picks = nullptr;  // [rows][picks_per_row]
  Bf16* input = nullptr;     // [rows][hidden width]
  ExpertPlan plan;
  Bf16* inner = nullptr;   // [rows][picks_per_row][inner width]
  Bf16* out = nullptr;     // [rows][picks_per_row][hidden width]
  Bf16* update = nullptr;  // these two as in ExpertMlpArgs
  float* sums = nullptr;
  View<int32_t> hits;  // a row for each layer: a count, which the host clears, and then so many picks
};

// The device's own counters, which start as zeros.
struct MissState {
  uint32_t posts;
  uint32_t asked;    // whether the latest layer was posted
  uint32_t planned;  // the last post whose plan has come
  uint32_t started;  // the last post whose fetch may begin
  uint32_t timed_out;
};

// In the device's memory.
struct DeviceMissBuffers {
  MissState* state = nullptr;
  ExpertPlan plan;
  Bf16* inner = nullptr;
  std::byte* staging_slots = nullptr;  // kStagingSlots down matrices, end to end
};

struct MissReportArgs {
  int layer = 0;
  ExpertMlpArgs work;   // its slots are the device's table for the layer
  int own_experts = 0;  // later ones are other ranks', and are never missed
  HostMissBuffers host;
  DeviceMissBuffers device;
  uint64_t timeout_ns = 0;
  bool alone = false;  // the step has no other lane
};

}  // namespace sluice::ops
