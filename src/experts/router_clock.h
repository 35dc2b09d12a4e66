#pragma once

#include <array>
#include <atomic>
#include <optional>

namespace sluice::experts {

// Predicts when a lone lane's next router will pick, which is the soonest that a miss can need the link. A promotion's
// piece that is under way cannot be stopped, so the prefetcher sizes each to end by then.
//
// Times are in seconds. One thread tells it what the lane does, and any may ask.
class RouterClock {
 public:
  void router_picked(double now) {
    if (usual_ != nullptr) {
      // Moving by a small step follows the median, which a stalled thread does not disturb.
      const double seconds = now - start_;
      *usual_ = *usual_ == 0 ? seconds : *usual_ * (seconds > *usual_ ? kStep : 1 / kStep);
    }
    usual_ = nullptr;
    due_ = kUnknown;
  }

  // The layer missed nothing, and its experts are yet to run, or else its misses have been served.
  void layer_left_link(double now, bool missed, bool last_of_step) {
    usual_ = &usual_seconds_[missed ? 1 : 0][last_of_step ? 1 : 0];
    start_ = now;
    due_ = *usual_ > 0 ? now + *usual_ : kUnknown;
  }

  // A router that is long overdue may never come.
  std::optional<double> due(double now) const {
    const double time = due_;
    return now > time + kGraceSeconds ? std::nullopt : std::optional(time);
  }

 private:
  static constexpr double kUnknown = -1;
  static constexpr double kStep = 1.01;
  static constexpr double kGraceSeconds = 50e-6;

  std::array<std::array<double, 2>, 2> usual_seconds_{};
  double* usual_ = nullptr;  // the one that is being timed
  double start_ = 0;
  std::atomic<double> due_ = kUnknown;
};

}  // namespace sluice::experts
