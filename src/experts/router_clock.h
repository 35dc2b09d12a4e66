#pragma once

#include <array>
#include <atomic>
#include <limits>
#include <optional>

namespace sluice::experts {

// Predicts when a lone lane's next router will pick, which is the soonest that a miss can need the link. A promotion's
// piece that is under way cannot be stopped, so the prefetcher sizes each to end by then.
//
// Times are in seconds. One thread tells it what the lane does, and any may ask.
class RouterClock {
 public:
  // A router has picked, and the layer missed something, or nothing.
  void picked(double now, bool missed) {
    if (start_) {
      // Moving by a small step follows the median, which a stalled thread does not disturb.
      double& usual = usual_seconds_[start_->after_misses ? 1 : 0];
      const double seconds = now - start_->time;
      usual = usual == 0 ? seconds : usual * (seconds > usual ? kStep : 1 / kStep);
    }
    missed ? stop() : start({now, false});
  }
  void misses_ended(double now) { start({now, true}); }
  // Nothing is known of the next router, as after a step's last.
  void stop() {
    start_.reset();
    due_ = kUnknown;
  }

  std::optional<double> due() const {
    const double time = due_;
    return time == kUnknown ? std::nullopt : std::optional(time);
  }

 private:
  static constexpr double kUnknown = std::numeric_limits<double>::infinity();
  static constexpr double kStep = 1.01;

  struct Start {
    double time = 0;
    bool after_misses = false;  // the layer's experts are then done, so the next router is nearer
  };

  void start(const Start& from) {
    start_ = from;
    const double usual = usual_seconds_[from.after_misses ? 1 : 0];
    due_ = usual > 0 ? from.time + usual : kUnknown;
  }

  std::optional<Start> start_;
  std::array<double, 2> usual_seconds_{};
  std::atomic<double> due_ = kUnknown;
};

}  // namespace sluice::experts
