#pragma once

#include <deque>
#include <memory>

#include "device/device.h"
#include "ops/view.h"
#include "ops/vulkan/gpu.h"
#include "ops/vulkan/memory.h"

namespace sluice::ops::vulkan {

// A display driver resets a GPU whose submission runs for about two seconds. This many multiply-adds, or bytes copied,
// take a small integrated GPU well under one, and a large GPU long enough to hide what submitting costs.
inline constexpr double kSubmissionCost = 0x1p35;
inline constexpr double kCostOfByte = 8;

// The memory that a dispatch reads and writes, apart from what only a copy could have written, such as weights.
class Footprint {
 public:
  using Region = View<const std::byte>;

  Footprint(std::initializer_list<Region> reads, std::initializer_list<Region> writes)
      : reads_(reads), writes_(writes) {}

  bool conflicts_with(const Footprint& other) const;
  void add(const Footprint& other);

 private:
  std::vector<Region> reads_;
  std::vector<Region> writes_;
};

class Timeline;
class CommandPool;

std::unique_ptr<device::Event> create_stream_event();

// Commands that run in order, as in a CUDA stream. They are recorded into a command buffer with a barrier between each
// two that may conflict. It is submitted when it is full or is waited for. Several streams may share a hardware queue.
class Stream {
 public:
  using Command = std::function<void(vk::CommandBuffer)>;

  explicit Stream(HardwareQueue& queue);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // `cost` is in the units of kSubmissionCost, and should be no more than that.
  // Without a footprint, a dispatch conflicts with every other.
  void dispatch(double cost, const std::optional<Footprint>& footprint, const Command& command);
  // Both places have buffers.
  void copy(const Place& to, const Place& from, uint64_t bytes);
  // Submits what has been recorded.
  void start();

  // As device::Queue's and device::Device's.
  void signal(device::Event& event);
  void await(device::Event& event);
  void synchronize();
  device::Graph capture(const std::function<void()>& work);

  // How many submissions there have been.
  uint64_t submissions() const { return submitted_; }

  // Waits for every stream's work so far. A lost GPU has none.
  static void drain_all() noexcept;

 private:
  struct Recording {
    vk::CommandBuffer commands;  // null until the first
    int count = 0;
    double cost = 0;
    vk::PipelineStageFlags last_stage;
    std::optional<Footprint> running;  // of all the commands since the last barrier
  };

  // What a submission needs until it has run.
  struct InFlight {
    uint64_t number = 0;
    vk::CommandBuffer own_commands;
    std::vector<std::shared_ptr<void>> kept;
  };

  struct Capture {
    std::shared_ptr<CommandPool> pool;
    std::vector<vk::CommandBuffer> finished;
    Recording recording;
  };

  void record(vk::PipelineStageFlags stage, double cost, const std::optional<Footprint>& footprint,
              const Command& command);
  void finish(vk::CommandBuffer commands) const;
  void finish_captured();
  void flush();
  void submit(vk::CommandBuffer commands, InFlight needs);
  void retire();

  HardwareQueue& queue_;
  std::shared_ptr<Timeline> timeline_;  // counts the submissions that have run
  std::unique_ptr<CommandPool> pool_;

  std::mutex mutex_;  // since drain_all() may come from any thread
  Recording recording_;
  std::optional<Capture> capture_;
  std::vector<std::pair<std::shared_ptr<Timeline>, uint64_t>> awaited_;  // by the next submission
  uint64_t submitted_ = 0;
  std::deque<InFlight> in_flight_;
  std::vector<vk::CommandBuffer> spare_;
};

}  // namespace sluice::ops::vulkan
