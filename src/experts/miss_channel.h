#pragma once

// How a decode step gets a layer's picks to the host's MissHandler, and the plan and the CPU's results back.
//
// The polling channel keeps the step in one graph: kernels and a host thread poll buffers in pinned memory
// (ops/miss_report.h), so a layer costs no call of the driver. Only some GPUs may wait on the host like that; on
// Apple's it can lock the machine. The blocking channel works on any device. It splits the step at each MoE layer,
// where the engine's thread waits for the picks, plans, queues the device's share and computes the CPU's. The bits are
// the same.

#include <chrono>
#include <deque>

#include "experts/miss_handler.h"

namespace sluice::experts {

class MissChannel {
 public:
  virtual ~MissChannel() = default;

  virtual bool can_be_captured() const = 0;
  virtual void begin_step(int /*lanes*/) {}
  // `layer.work` has no slots. The first call follows the router, and the second at least one more operation.
  virtual void send_picks(const ops::MissReportArgs& layer) = 0;
  virtual void run_experts(const ops::MissReportArgs& layer) = 0;
  // Whether the queued step may yet have misses, and is moving.
  virtual bool is_serving() const { return false; }
  // Once the device has finished the step.
  virtual void end_step() {}
};

// Longer than the gap between two steps, drafting included. The threads that serve misses spin for so long.
inline constexpr std::chrono::microseconds kMissSpin{5000};

// With a handler for each lane.
std::unique_ptr<MissChannel> open_polling_channel(ops::Backend& backend, ExpertCache& cache,
                                                  std::deque<MissHandler>& handlers);
std::unique_ptr<MissChannel> open_blocking_channel(ops::Backend& backend, MissHandler& handler);

}  // namespace sluice::experts
