// The device's side of ops/miss_report.h. With it the CPU can stand in for a GPU, which is how the expert store's races
// are tested.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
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

void fetch(const MissReportArgs& args, const Fetch& part) {
  if (part.bytes > 0 && await_host(args, args.host.signals->started)) std::copy_n(part.from, part.bytes, part.to);
}

}  // namespace

void post_picks(const MissReportArgs& args) {
  const ExpertMlpArgs& work = args.work;
  const std::span picks(work.picks, static_cast<size_t>(work.rows) * work.picks_per_row);
  const bool missed =
      std::ranges::any_of(picks, [&](int32_t expert) { return expert < args.own_experts && !work.slots[expert]; });
  args.device.state->asked = missed ? 1 : 0;
  if (!missed) {
    std::memset(static_cast<void*>(args.device.plan.words), 0, args.device.plan.bytes());
    std::copy_n(work.slots, work.experts, args.device.plan.whole());
    int32_t* hits = args.host.hits.row(args.layer);
    *hits = static_cast<int32_t>(picks.size());
    std::ranges::copy(picks, hits + 1);
    std::atomic_ref(args.host.signals->passed) = args.layer + 1;
  }
  if (!missed || args.device.state->timed_out != 0) return;
  std::copy_n(work.input, work.rows * work.shape.hidden_width(), args.host.input);
  args.host.signals->layer = args.layer;
  args.host.signals->rows = work.rows;
  args.host.signals->picks = static_cast<int32_t>(picks.size());
  args.host.signals->swiglu = work.swiglu;
  args.host.signals->adapted = work.is_adapted();
  const uint32_t post = std::atomic_ref(args.host.signals->posted) = ++args.device.state->posts;
  for (PostedPick* posted = args.host.posted_picks; const int32_t expert : picks)
    std::atomic_ref(*posted++) = {expert, post};
}

void receive_plan(const MissReportArgs& args) {
  const ExpertPlan plan = args.device.plan;
  if (args.device.state->asked == 0) return;
  std::memset(static_cast<void*>(plan.words), 0, plan.bytes());
  if (await_host(args, args.host.signals->planned))
    std::memcpy(static_cast<void*>(plan.words), static_cast<const void*>(args.host.plan.words), plan.bytes());
  fetch(args, *plan.promoted());
}

void collect_picks(const MissReportArgs& args) {
  const ExpertMlpArgs& work = args.work;
  const ExpertPlan plan = args.device.plan;
  for (const Fetch& matrix : std::span(plan.fetched(), kMostSharedMisses)) fetch(args, matrix);
  std::atomic_ref(args.host.signals->whole_done) = args.device.state->posts;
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
      const int width = work.shape.hidden_width();
      if (plan.divided()->expert == expert)
        std::copy_n(row_of(args.host.out, pick, width), plan.divided()->end_skipped, row_of(work.out, pick, width));
    } else {
      copy_row(args.host.out, work.out, work.shape.hidden_width());
    }
  }
}

}  // namespace sluice::ops::cpu
