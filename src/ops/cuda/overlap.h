#pragma once

// Works out, from the memory that operations name, where a kernel need not wait for the one before it (see PDL in
// launch.cuh). Callers state nothing but their arguments, and whatever is not proved safe here waits.
//
// Two cases pay in a decode step. A matmul may run beside the previous one if both read the same input: the shared
// expert's beside the router's, and the attention's beside the indexer's. Routing's short kernels may lie between them.
// And the experts may read their picks early, if the matmul just before them cannot have written any.

#include <algorithm>
#include <optional>
#include <vector>

#include "ops/arguments.h"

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

  void begin_post(const ExpertMlpArgs& args, uint64_t queued) {
    if (args.input != (follows(queued) ? running_->input.data : nullptr)) running_.reset();
    if (running_) routing_.push_back(picks_of(args));
  }

  // Returns whether the input, the picks and the slots are complete before the previous kernel is.
  bool begin_experts(const ExpertMlpArgs& args, uint64_t queued) {
    const bool settled =
        follows(queued) && routing_.empty() && args.part == ExpertPart::kWhole &&
        is_apart_from_running(View<const Bf16>{args.input, args.rows, args.shape.hidden_width()}.bytes()) &&
        is_apart_from_running(picks_of(args)) &&
        is_apart_from_running(View<const std::byte* const>{args.slots, 1, args.experts}.bytes());
    running_.reset();
    return settled;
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
    return running_.has_value();
  }

  bool is_apart_from_routing(const Region& region) const {
    return std::ranges::all_of(routing_, [&](const Region& other) { return are_apart(region, other); });
  }

  // The last decode matmul, if it waited for all before it and only routing has come since.
  std::optional<LinearArgs> running_;
  std::vector<Region> routing_;  // what that routing touches, apart from the matmul's input
  uint64_t queued_ = 0;
};

}  // namespace sluice::ops::cuda
