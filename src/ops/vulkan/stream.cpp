#include "ops/vulkan/stream.h"

#include <algorithm>
#include <set>

#include "base/fail.h"

namespace sluice::ops::vulkan {

class Timeline {
 public:
  Timeline() {
    const vk::SemaphoreTypeCreateInfo type{.semaphoreType = vk::SemaphoreType::eTimeline};
    semaphore_ = check(device_.createSemaphore({.pNext = &type}), "create a semaphore");
  }
  ~Timeline() { device_.destroy(semaphore_); }
  Timeline(const Timeline&) = delete;
  Timeline& operator=(const Timeline&) = delete;

  vk::Semaphore semaphore() const { return semaphore_; }
  uint64_t reached() const { return check(device_.getSemaphoreCounterValue(semaphore_), "finish its work"); }
  void wait_for(uint64_t value) const {
    check(device_.waitSemaphores({.semaphoreCount = 1, .pSemaphores = &semaphore_, .pValues = &value}, UINT64_MAX),
          "finish its work");
  }

 private:
  vk::Device device_ = Gpu::current().device();
  vk::Semaphore semaphore_;
};

class CommandPool {
 public:
  explicit CommandPool(uint32_t family)
      : pool_(check(device_.createCommandPool(
                        {.flags = vk::CommandPoolCreateFlagBits::eResetCommandBuffer, .queueFamilyIndex = family}),
                    "create a command pool")) {}
  ~CommandPool() { device_.destroy(pool_); }
  CommandPool(const CommandPool&) = delete;
  CommandPool& operator=(const CommandPool&) = delete;

  vk::CommandBuffer allocate() const {
    return check(device_.allocateCommandBuffers({.commandPool = pool_, .commandBufferCount = 1}), "record commands")[0];
  }

 private:
  vk::Device device_ = Gpu::current().device();
  vk::CommandPool pool_;
};

namespace {

// So that the GPU starts while the host goes on recording.
constexpr int kCommandsPerSubmission = 64;
constexpr size_t kMostInFlight = 256;

struct OpenStreams {
  std::mutex mutex;
  std::set<Stream*> all;
};

OpenStreams& open_streams() {
  static auto* const kStreams = new OpenStreams;
  return *kStreams;
}

class StreamEvent final : public device::Event {
 public:
  using Point = std::pair<std::shared_ptr<Timeline>, uint64_t>;

  static StreamEvent& of(device::Event& event) { return dynamic_cast<StreamEvent&>(event); }

  void wait() override {
    if (const auto [timeline, value] = point(); timeline) timeline->wait_for(value);
  }
  Point point() {
    const std::scoped_lock lock(mutex_);
    return point_;
  }
  void set(Point point) {
    const std::scoped_lock lock(mutex_);
    point_ = std::move(point);
  }

 private:
  std::mutex mutex_;
  Point point_;
};

vk::PipelineStageFlags every_stage(const HardwareQueue& queue) {
  using enum vk::PipelineStageFlagBits;
  return queue.computes ? eTransfer | eComputeShader : eTransfer;
}

// Barriers form a chain, so each need name only the stages on its two sides.
void add_barrier(vk::CommandBuffer commands, vk::PipelineStageFlags before, vk::PipelineStageFlags after) {
  using enum vk::AccessFlagBits;
  using Stage = vk::PipelineStageFlagBits;
  vk::MemoryBarrier barrier;
  if (before & Stage::eTransfer) barrier.srcAccessMask |= eTransferWrite;
  if (before & Stage::eComputeShader) barrier.srcAccessMask |= eShaderWrite;
  if (after & Stage::eTransfer) barrier.dstAccessMask |= eTransferRead | eTransferWrite;
  if (after & Stage::eComputeShader) barrier.dstAccessMask |= eShaderRead | eShaderWrite;
  if (after & Stage::eHost) barrier.dstAccessMask |= eHostRead;
  commands.pipelineBarrier(before, after, {}, barrier, {}, {});
}

}  // namespace

bool Footprint::conflicts_with(const Footprint& other) const {
  const auto meet = [](std::span<const Region> some, std::span<const Region> others) {
    return std::ranges::any_of(some, [&](const Region& one) {
      return std::ranges::any_of(others, [&](const Region& another) { return !are_apart(one, another); });
    });
  };
  return meet(writes_, other.writes_) || meet(writes_, other.reads_) || meet(reads_, other.writes_);
}

void Footprint::add(const Footprint& other) {
  reads_.insert(reads_.end(), other.reads_.begin(), other.reads_.end());
  writes_.insert(writes_.end(), other.writes_.begin(), other.writes_.end());
}

std::unique_ptr<device::Event> create_stream_event() { return std::make_unique<StreamEvent>(); }

Stream::Stream(HardwareQueue& queue)
    : queue_(queue), timeline_(std::make_shared<Timeline>()), pool_(std::make_unique<CommandPool>(queue.family)) {
  const std::scoped_lock lock(open_streams().mutex);
  open_streams().all.insert(this);
}

Stream::~Stream() {
  drain_all();
  const std::scoped_lock lock(open_streams().mutex);
  open_streams().all.erase(this);
}

void Stream::record(vk::PipelineStageFlags stage, double cost, const std::optional<Footprint>& footprint,
                    const Command& command) {
  const std::scoped_lock lock(mutex_);
  Recording& recording = capture_ ? capture_->recording : recording_;
  if (recording.cost + cost > kSubmissionCost) capture_ ? finish_captured() : flush();
  if (!recording.commands) {
    if (capture_ || spare_.empty()) {
      recording.commands = capture_ ? capture_->pool->allocate() : pool_->allocate();
    } else {
      recording.commands = spare_.back();
      spare_.pop_back();
    }
    using enum vk::CommandBufferUsageFlagBits;
    check(recording.commands.begin({.flags = capture_ ? eSimultaneousUse : eOneTimeSubmit}), "record commands");
    recording.last_stage = every_stage(queue_);
  }
  if (footprint && recording.running && !recording.running->conflicts_with(*footprint)) {
    recording.running->add(*footprint);
  } else {
    add_barrier(recording.commands, std::exchange(recording.last_stage, stage), stage);
    recording.running = footprint;
  }
  command(recording.commands);
  recording.cost += cost;
  if (++recording.count >= kCommandsPerSubmission && !capture_) flush();
}

void Stream::dispatch(double cost, const std::optional<Footprint>& footprint, const Command& command) {
  record(vk::PipelineStageFlagBits::eComputeShader, cost, footprint, command);
}

void Stream::copy(const Place& to, const Place& from, uint64_t bytes) {
  record(vk::PipelineStageFlagBits::eTransfer, kCostOfByte * static_cast<double>(bytes), std::nullopt,
         [&](vk::CommandBuffer commands) {
           commands.copyBuffer(from.buffer, to.buffer, vk::BufferCopy{from.offset, to.offset, bytes});
         });
}

void Stream::start() {
  const std::scoped_lock lock(mutex_);
  flush();
}

void Stream::signal(device::Event& event) {
  const std::scoped_lock lock(mutex_);
  flush();
  if (!awaited_.empty()) submit({}, {});
  StreamEvent::of(event).set({timeline_, submitted_});
}

// An event's signal has always been submitted, so a wait cannot block the hardware queue that would end it.
void Stream::await(device::Event& event) {
  StreamEvent::Point point = StreamEvent::of(event).point();
  if (!point.first || point.first == timeline_) return;
  const std::scoped_lock lock(mutex_);
  flush();
  awaited_.push_back(std::move(point));
}

void Stream::synchronize() {
  if (capture_) fail("work that is being captured may not wait for the GPU");
  StreamEvent end;
  signal(end);
  end.wait();
}

device::Graph Stream::capture(const std::function<void()>& work) {
  capture_ = Capture{std::make_shared<CommandPool>(queue_.family)};
  try {
    work();
    finish_captured();
  } catch (...) {
    capture_.reset();
    throw;
  }
  return [this, graph = *std::exchange(capture_, std::nullopt)] {
    const std::scoped_lock lock(mutex_);
    flush();
    for (const vk::CommandBuffer commands : graph.finished) submit(commands, {.kept = {graph.pool}});
  };
}

void Stream::drain_all() noexcept {
  const std::scoped_lock lock(open_streams().mutex);
  for (Stream* stream : open_streams().all) {
    try {
      StreamEvent end;
      stream->signal(end);
      end.wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the stream's own next call reports it
    }
  }
}

void Stream::finish(vk::CommandBuffer commands) const {
  add_barrier(commands, every_stage(queue_), vk::PipelineStageFlagBits::eHost);
  check(commands.end(), "record commands");
}

void Stream::finish_captured() {
  if (const vk::CommandBuffer commands = std::exchange(capture_->recording, {}).commands) {
    finish(commands);
    capture_->finished.push_back(commands);
  }
}

void Stream::flush() {
  if (const vk::CommandBuffer commands = std::exchange(recording_, {}).commands) {
    finish(commands);
    submit(commands, {.own_commands = commands});
  }
}

void Stream::submit(vk::CommandBuffer commands, InFlight needs) {
  retire();
  std::vector<vk::Semaphore> semaphores;
  std::vector<uint64_t> values;
  for (auto& [timeline, value] : std::exchange(awaited_, {})) {
    semaphores.push_back(timeline->semaphore());
    values.push_back(value);
    needs.kept.push_back(std::move(timeline));
  }
  const std::vector<vk::PipelineStageFlags> stages(semaphores.size(), vk::PipelineStageFlagBits::eAllCommands);
  const auto waits = static_cast<uint32_t>(semaphores.size());
  const vk::Semaphore own = timeline_->semaphore();
  needs.number = submitted_ + 1;
  const vk::TimelineSemaphoreSubmitInfo numbers{.waitSemaphoreValueCount = waits,
                                                .pWaitSemaphoreValues = values.data(),
                                                .signalSemaphoreValueCount = 1,
                                                .pSignalSemaphoreValues = &needs.number};
  const vk::SubmitInfo submission{.pNext = &numbers,
                                  .waitSemaphoreCount = waits,
                                  .pWaitSemaphores = semaphores.data(),
                                  .pWaitDstStageMask = stages.data(),
                                  .commandBufferCount = commands ? 1U : 0U,
                                  .pCommandBuffers = &commands,
                                  .signalSemaphoreCount = 1,
                                  .pSignalSemaphores = &own};
  const std::scoped_lock lock(queue_.mutex);
  check(queue_.handle.submit(submission), "submit work");
  ++submitted_;
  in_flight_.push_back(std::move(needs));
}

void Stream::retire() {
  if (in_flight_.size() >= kMostInFlight) timeline_->wait_for(in_flight_.front().number);
  for (const uint64_t reached = timeline_->reached(); !in_flight_.empty() && in_flight_.front().number <= reached;) {
    if (const vk::CommandBuffer commands = in_flight_.front().own_commands) spare_.push_back(commands);
    in_flight_.pop_front();
  }
}

}  // namespace sluice::ops::vulkan
