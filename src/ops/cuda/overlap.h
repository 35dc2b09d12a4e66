#pragma once

// Works out, from the memory that operations name, where a kernel need not wait for the one before it (see PDL in
// launch.cuh). Callers state nothing but their arguments, and whatever is not proved safe here waits.
//
// Two cases pay in a decode step. A matmul may run beside the previous one if both read the same input: the shared
// expert's beside the router's, and the attention's beside the indexer's. Routing's short kernels may lie between them.
// And the experts may start beside the matmul just before them, the shared expert's down, if neither writes what the
// other uses.

#include <algorithm>
#include <optional>
#include <vector>

#include "ops/arguments.h"
#include "ops/miss_report.h"

namespace sluice::ops::cuda {

// Each call takes `queued`, the count of all the work on the stream so far, and must be followed by end_at() with the
// count after its own kernels. Any other work in between, such as a copy, ends what is known.
class OverlapTracker {
 public:
  // Returns whether it may run beside the matmul before it.
  bool begin_linear(const LinearArgs& args, uint64_t queued) {
    const Region out = output_as_bytes(args);
    const bool beside = follows(queued) && args.kind == RowKind::kDecode && is_in_running_input(args.input) &&
                        !is_rotated(running_->weights.shape.format) &&  // rotations share their scratch
                        is_apart_from_running(out) && is_apart_from_routing(out) &&
                        is_apart_from_routing(args.input.bytes());
    running_ = beside || args.kind != RowKind::kDecode ? std::nullopt : std::optional(args);
    routing_.clear();
    return beside;
  }

  void begin_route(const RouteArgs& args, uint64_t queued) {
    if (!follows(queued)) return;
    routing_.insert(routing_.end(), {args.logit_terms.bytes(), args.picks.bytes(), args.pick_weights.bytes()});
  }

  // Returns whether the input is complete before the previous kernel is.
  bool begin_post(const ExpertMlpArgs& args, uint64_t queued) {
    if (args.input != (follows(queued) ? running_->input.data : nullptr)) running_.reset();
    if (running_) routing_.push_back(picks_of(args));
    return running_.has_value();
  }

  // The plan is whole before the next kernel starts, and no matmul touches it.
  void begin_receive(uint64_t queued) { follows(queued); }

  void begin_collect(const MissReportArgs& args) {
    running_.reset();
    collected_ = args.device.plan.down();
  }

  // Returns whether the picks and the slots are complete before the previous kernel is. For kWhole the input is too,
  // and the gated matmul may run beside that kernel.
  bool begin_experts(const ExpertMlpArgs& args, uint64_t queued) {
    const bool collected = queued == queued_ && args.part == ExpertPart::kDown && args.slots == collected_;
    const int picks = args.rows * args.picks_per_row;
    const Region inner =
        View<const Bf16>{args.inner, args.inner != nullptr ? picks : 0, args.shape.inner_width()}.bytes();
    const Region update = View<const Bf16>{args.update, args.is_adapted() ? picks : 0, args.shape.gate_up.rows}.bytes();
    const bool beside =
        follows(queued) && routing_.empty() && args.part == ExpertPart::kWhole &&
        is_apart_from_running(View<const Bf16>{args.input, args.rows, args.shape.hidden_width()}.bytes()) &&
        is_apart_from_running(picks_of(args)) &&
        is_apart_from_running(View<const std::byte* const>{args.slots, 1, args.experts}.bytes()) &&
        is_apart_from_running(update) && is_apart_from_running(inner) && are_apart(inner, running_->input.bytes());
    running_.reset();
    return beside || collected;
  }

  void end_at(uint64_t queued) { queued_ = queued; }

 private:
  using Region = View<const std::byte>;

  static Region picks_of(const ExpertMlpArgs& args) {
    return View<const int32_t>{args.picks, args.rows, args.picks_per_row}.bytes();
  }

  bool is_in_running_input(const View<const Bf16>& input) const {
    const View<const Bf16>& all = running_->input;
    return input.data == all.data && input.stride == all.stride && input.rows <= all.rows && input.width <= all.width;
  }

  bool is_apart_from_running(const Region& region) const { return are_apart(region, output_as_bytes(*running_)); }

  bool follows(uint64_t queued) {
    if (queued != queued_) running_.reset();
    collected_ = nullptr;
    return running_.has_value();
  }

  bool is_apart_from_routing(const Region& region) const {
    return std::ranges::all_of(routing_, [&](const Region& other) { return are_apart(region, other); });
  }

  // The last decode matmul, if it waited for all before it and only routing has come since.
  std::optional<LinearArgs> running_;
  std::vector<Region> routing_;                  // what that routing touches, apart from the matmul's input
  const std::byte* const* collected_ = nullptr;  // the slots of the plan that collect_picks has just followed
  uint64_t queued_ = 0;
};

}  // namespace sluice::ops::cuda
