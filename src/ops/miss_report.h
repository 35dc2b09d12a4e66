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
//   receive_plan   waits for the plan, and then     sets `started`
//                  fetches a promoted miss
//   expert_mlp     kWhole, on plan.whole()          computes its picks, and sets `finished`
//   collect_picks  fetches down matrices once it has started, then waits for its results and copies them
//   expert_mlp     kDown, on plan.down()
//
// A picked expert is computed in one of three ways. With a `whole` address, all by the device. With a `down` address,
// its gated matmul by the host while the device fetches its down matrix to a staging slot, or what that lacks of it.
// With neither, all by the host.
//
// Where one side would end last, one expert with a `down` address is also divided(). Either the device computes the
// first strips of its gated matmul from host memory, beside its own experts, or the host computes the first strips of
// its down matmul, which are then not fetched.
//
// Only steps whose misses keep host memory busy promote them. A miss that is hot enough then crosses the link once, to
// its slot, where it is also computed.
//
// The host serves one lane at a time. A fetch that did not wait for its lane's turn would slow the one being served.
// A lane that is alone need not wait, and may fetch from receive_plan on.
//
// A wait that times out sets `timed_out`. From then on nothing waits, plans are empty, and results are meaningless.

#include <cstdint>

#include "ops/expert_mlp.h"

namespace sluice::ops {

inline constexpr int kMostSharedMisses = 4;  // in one plan

// From pinned memory to the device's, or nothing if `bytes` is 0.
struct Fetch {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  uint64_t bytes = 0;
};

// A view of one array of addresses.
struct ExpertPlan {
  const std::byte** words = nullptr;
  int experts = 0;

  static constexpr int size(int experts) { return 2 * experts + 3 * (kMostSharedMisses + 2); }
  constexpr size_t bytes() const { return sizeof(*words) * size(experts); }
  constexpr const std::byte** whole() const { return words; }
  constexpr const std::byte** down() const { return words + experts; }
  // Up to kMostSharedMisses down matrices, each to a staging slot.
  SLUICE_HOST_DEVICE Fetch* fetched() const { return reinterpret_cast<Fetch*>(down() + experts); }
  // A whole expert, to its slot.
  SLUICE_HOST_DEVICE Fetch* promoted() const { return fetched() + kMostSharedMisses; }
  SLUICE_HOST_DEVICE DividedExpert* divided() const { return reinterpret_cast<DividedExpert*>(promoted() + 1); }
};
static_assert(sizeof(Fetch) == 3 * sizeof(std::byte*) && sizeof(DividedExpert) == sizeof(Fetch));
static_assert(ExpertPlan::size(0) % 2 == 0, "a plan is copied two words at a time");

// A pick says which post it is of, since it may reach the host after `posted` does. To keep the two in order would
// take the device a round trip over the link, while the misses wait.
struct alignas(8) PostedPick {
  int32_t expert = 0;
  uint32_t post = 0;
};

// Posts are numbered from 1. The host answers one by setting a counter to its number.
struct MissSignals {
  alignas(128) uint32_t posted = 0;
  int32_t layer = 0;
  int32_t rows = 0;
  int32_t picks = 0;
  Swiglu swiglu;
  bool adapted = false;  // HostMissBuffers::update is this post's, and the device wants every `inner` of the host's
  uint32_t timed_out = 0;
  uint32_t whole_done = 0;  // by the device, once it has computed plan.whole()
  uint32_t passed = 0;      // 1 + the latest layer that missed nothing, until the host clears it
  alignas(128) uint32_t planned = 0;
  alignas(128) uint32_t started = 0;
  alignas(128) uint32_t finished = 0;
};

// In staging memory.
struct HostMissBuffers {
  MissSignals* signals = nullptr;
  PostedPick* posted_picks = nullptr;  // [rows][picks_per_row]
  int32_t* picks = nullptr;            // the same, once the host has them all
  Bf16* input = nullptr;               // [rows][hidden width]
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
