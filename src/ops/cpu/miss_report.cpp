// The device's side of ops/miss_report.h. With it the CPU can stand in for a GPU, which is how the expert store's races
// are tested.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <span>
#include <thread>

#include "ops/cpu/operations.h"

namespace sluice::ops::cpu {
namespace {

bool await_host(const MissReportArgs& args, uint32_t& counter) {
  MissState& state = *args.device.state;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::nanoseconds(args.timeout_ns);
  while (state.timed_out == 0 && std::atomic_ref(counter).load() != state.posts) {
    std::this_thread::yield();
    if (std::chrono::steady_clock::now() < deadline) continue;
    state.timed_out = 1;
    std::atomic_ref(args.host.signals->timed_out) = 1;
  }
  return state.timed_out == 0;
}

}  // namespace

void post_picks(const MissReportArgs& args) {
  const ExpertMlpArgs& work = args.work;
  const std::span picks(work.picks, static_cast<size_t>(work.rows) * work.picks_per_row);
  const bool missed =
      std::ranges::any_of(picks, [&](int32_t expert) { return expert < args.own_experts && !work.slots[expert]; });
  args.device.state->asked = missed ? 1 : 0;
  if (!missed) {
    std::fill_n(args.device.plan.words, ExpertPlan::size(work.experts), nullptr);
    std::copy_n(work.slots, work.experts, args.device.plan.whole());
    int32_t* hits = args.host.hits.row(args.layer);
    *hits = static_cast<int32_t>(picks.size());
    std::ranges::copy(picks, hits + 1);
  }
  if (!missed || args.device.state->timed_out != 0) return;
  std::copy_n(work.input, work.rows * work.shape.hidden_width(), args.host.input);
  std::ranges::copy(picks, args.host.picks);
  args.host.signals->layer = args.layer;
  args.host.signals->rows = work.rows;
  args.host.signals->swiglu = work.swiglu;
  args.host.signals->adapted = work.is_adapted();
  std::atomic_ref(args.host.signals->posted) = ++args.device.state->posts;
}

void receive_plan(const MissReportArgs& args) {
  if (args.device.state->asked == 0) return;
  const int size = ExpertPlan::size(args.work.experts);
  if (await_host(args, args.host.signals->planned)) {
    std::copy_n(args.host.plan.words, size, args.device.plan.words);
  } else {
    std::fill_n(args.device.plan.words, size, nullptr);
  }
}

void promote_miss(const MissReportArgs& args) {
  const std::byte* const* ends = args.device.plan.promoted();
  if (ends[0] == nullptr || !await_host(args, args.host.signals->started)) return;
  std::copy_n(ends[0], args.work.shape.bytes(), const_cast<std::byte*>(ends[1]));
}

void collect_picks(const MissReportArgs& args) {
  std::atomic_ref(args.host.signals->whole_done) = args.device.state->posts;
  const ExpertMlpArgs& work = args.work;
  const ExpertPlan plan = args.device.plan;
  const size_t down_bytes = work.shape.down.bytes();
  if (plan.fetched()[0] != nullptr && !await_host(args, args.host.signals->started)) return;
  for (int staging_slot = 0; staging_slot < kStagingSlots && plan.fetched()[staging_slot] != nullptr; ++staging_slot) {
    std::copy_n(plan.fetched()[staging_slot], down_bytes, args.device.staging_slots + staging_slot * down_bytes);
  }
  for (int pick = 0; pick < work.rows * work.picks_per_row; ++pick) {
    const auto copy_row = [pick](const Bf16* from, Bf16* to, int width, int first = 0) {
      std::copy_n(row_of(from, pick, width) + first, width - first, row_of(to, pick, width) + first);
    };
    const int expert = work.picks[pick];
    if (expert >= args.own_experts || plan.whole()[expert] != nullptr) continue;
    if (!await_host(args, args.host.signals->finished)) return;
    if (work.is_adapted()) copy_row(args.host.inner, work.inner, work.shape.inner_width());
    if (plan.down()[expert] != nullptr) {
      copy_row(args.host.inner, args.device.inner, work.shape.inner_width(), plan.divided()->columns_of(expert));
    } else {
      copy_row(args.host.out, work.out, work.shape.hidden_width());
    }
  }
}

}  // namespace sluice::ops::cpu
