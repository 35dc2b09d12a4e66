#pragma once

// A back end's hardware, apart from arithmetic: memory, queues (CUDA's streams), events and graphs. The KV cache and
// the expert cache move memory through this alone, so a new back end gets both without changing them.
//
// Work is queued and runs in order. Two queues run side by side, and an event orders one behind a point of the other.
// The CPU does each piece of work as it is queued, so its events and waits do nothing. It is a Device all the same, so
// that one model runs everywhere and needs no GPU to be tested.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "device/collectives.h"

namespace sluice::device {

// The queues on which the parts of a decode step may run side by side (experts/expert_store.h).
inline constexpr int kMostLanes = 4;

// Owned memory, aligned to 256 bytes and not initialised.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

inline Buffer no_buffer() { return {nullptr, nullptr}; }

// Ordinary host memory that stays pinned for as long as this lives.
struct Pinning {
  Buffer owner = no_buffer();
  const std::byte* on_device = nullptr;  // where kernels see it, which under WSL2 is not the host's address
};

// Captured work, such as a CUDA graph. Calling it queues that work again, on the same addresses.
using Graph = std::function<void()>;

struct DeviceInfo {
  std::string name;
  std::string identity;  // the same in every process that has this GPU
  bool is_gpu = false;
  bool unified_memory = false;  // the GPU's memory is the host's, as on a DGX Spark
  bool has_watchdog = false;    // its driver ends a kernel that runs for seconds, as one that drives a display does
  bool is_tried = false;        // Sluice's tests have passed on this kind of GPU, so start-up need not check it
  uint64_t total_bytes = 0;
  uint64_t largest_allocation = UINT64_MAX;
  uint64_t largest_pinning = UINT64_MAX;
};

// A point in a queue's work.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks the calling thread until the work before the latest signal has finished.
  virtual void wait() = 0;
};

// One thread at a time may use a queue.
class Queue {
 public:
  virtual ~Queue() = default;

  // Between any two kinds of memory. The copy is asynchronous only where the host's side is staging or pinned memory.
  virtual void copy(void* to, const void* from, uint64_t bytes) = 0;
  virtual void signal(Event& event) = 0;
  // Holds back this queue's later work, and not the host, until the event's latest signal.
  virtual void await(Event& event) = 0;
  // Waits for the queue, and throws if any of its work failed.
  virtual void synchronize() = 0;
};

// A processor and its memory. The device is also the queue on which its back end's operations run.
class Device : public Queue {
 public:
  virtual const DeviceInfo& info() const = 0;
  const std::string& name() const { return info().name; }
  bool is_gpu() const { return info().is_gpu; }
  virtual uint64_t free_bytes() const = 0;

  // At most info().largest_allocation bytes. An Arena holds more.
  virtual Buffer allocate(uint64_t bytes) = 0;
  // Host memory that queued copies can use.
  virtual Buffer allocate_staging(uint64_t bytes) = 0;
  // At most info().largest_pinning bytes. Throws if the system refuses.
  virtual Pinning pin(std::span<std::byte> memory) = 0;

  // A further queue, for copies. It may belong to another thread.
  virtual std::unique_ptr<Queue> open_queue() = 0;
  virtual std::unique_ptr<Event> create_event() = 0;
  // Copies between any two kinds of memory, beside every queue, and returns when that is done. Any thread may call it.
  virtual void copy_now(void* to, const void* from, uint64_t bytes) = 0;

  // As copy(), between the device's memory and staging memory, for the small arrays that a step waits for.
  virtual void copy_staged(void* to, const void* from, uint64_t bytes) { copy(to, from, bytes); }

  // Captures, without running it, what `work` queues. `work` may neither allocate nor wait, and must stay callable,
  // because a device without graphs simply calls it each time.
  virtual Graph capture(std::function<void()> work) { return work; }

  // Joins the GPUs of a job's ranks, and waits for them all to do the same. Null if this kind of device cannot.
  virtual std::unique_ptr<Collectives> connect(const RankPlace& /*place*/) { return nullptr; }
};

// A typed array in a device's memory.
template <typename T>
class DeviceArray {
 public:
  DeviceArray() = default;
  DeviceArray(Device& device, size_t count) : buffer_(device.allocate(count * sizeof(T))), count_(count) {}
  DeviceArray(Device& device, std::span<const T> values) : DeviceArray(device, values.size()) {
    device.copy_now(buffer_.get(), std::as_bytes(values).data(), values.size_bytes());
  }

  T* data() const { return reinterpret_cast<T*>(buffer_.get()); }
  size_t size() const { return count_; }

 private:
  Buffer buffer_ = no_buffer();
  size_t count_ = 0;
};

// An array in a device's memory and its copy in staging memory, for values that are uploaded or downloaded at every
// step.
template <typename T>
class MirroredArray {
 public:
  MirroredArray(Device& device, size_t count)
      : device_(device), remote_(device, count), staging_(device.allocate_staging(count * sizeof(T))) {}

  T* host() const { return reinterpret_cast<T*>(staging_.get()); }
  T* data() const { return remote_.data(); }

  // Both are queued: leave the host's side alone until the device has been waited for.
  void upload(size_t first, size_t count) { copy(data() + first, host() + first, count); }
  void download(size_t first, size_t count) { copy(host() + first, data() + first, count); }

 private:
  void copy(T* to, const T* from, size_t count) {
    device_.copy_staged(static_cast<void*>(to), static_cast<const void*>(from), count * sizeof(T));
  }

  Device& device_;
  DeviceArray<T> remote_;
  Buffer staging_;
};

std::unique_ptr<Device> open_cpu_device();

}  // namespace sluice::device
