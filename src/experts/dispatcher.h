#pragma once

#include <thread>

#include "base/stopwatch.h"
#include "experts/miss_split.h"
#include "experts/shelves.h"
#include "experts/tally.h"
#include "ops/backend.h"

namespace sluice {

// The host's side of ops/expert_mail.h: a thread that answers each layer of a reply step, and leads the CPU's work on
// its misses. It never calls the device's driver, which may be blocked for as long as a kernel waits for the answer.
// It spins during a step and sleeps soon after.
class Dispatcher {
 public:
  static constexpr std::chrono::microseconds kSpin{5000};  // longer than the gap between two steps, drafting included

  Dispatcher(Shelves& shelves, Backend& cpu, const HostMail& mail, std::byte* landings, const MissRates& rates);
  ~Dispatcher();
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  void begin_step(float tokens_per_sequence);
  // Once the device has finished. Throws if the step's results cannot be trusted.
  void end_step();

 private:
  enum class State { kIdle, kInStep, kStopping };

  void run();
  void answer(uint32_t post);
  void plan(int layer);
  void compute(int layer, int rows, Swiglu swiglu);
  void stop_miss_watch(const Lock& lock);
  void release(const Lock& lock);

  Shelves& shelves_;
  Backend& cpu_;
  HostMail mail_;
  std::byte* landings_;
  MissRates rates_;
  Tally tally_;
  std::vector<Miss> misses_;
  std::vector<const std::byte*> places_;     // of the missed experts
  std::vector<const std::byte*> cpu_slots_;  // of those that one call computes

  // The shelves' mutex guards these.
  std::vector<ExpertId> held_on_device_;
  std::vector<ExpertId> held_on_host_;
  std::optional<Stopwatch> miss_watch_;

  std::atomic<float> step_tokens_ = 1;
  std::atomic<State> state_ = State::kIdle;
  std::thread thread_;
};

}  // namespace sluice
