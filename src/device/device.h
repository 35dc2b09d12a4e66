#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace sluice {

// Owned memory, aligned to 256 bytes and not initialised.
using Buffer = std::unique_ptr<std::byte, void (*)(std::byte*)>;

inline Buffer no_buffer() { return {nullptr, nullptr}; }

// Recorded work. Calling it queues that work again, on the same addresses.
using Replay = std::function<void()>;

// A queue of copies that runs beside its device's work, between any two kinds of memory. It belongs to one thread at a
// time, which need not be the device's.
class CopyLane {
 public:
  virtual ~CopyLane() = default;
  virtual void start(void* to, const void* from, uint64_t bytes) = 0;
  // Waits for every copy that was started, and throws if one failed.
  virtual void wait() = 0;
};

// A processor with its memory and one queue of work, which runs in order. The CPU's work is done as it is queued.
// One thread at a time may use a device, except where noted.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual bool is_gpu() const = 0;
  virtual uint64_t free_bytes() const = 0;

  virtual Buffer allocate(uint64_t bytes) = 0;
  // Host memory that queued copies and operations can use.
  virtual Buffer allocate_staging(uint64_t bytes) = 0;
  // Makes ordinary host memory into staging memory for as long as the result lives. Throws if the system refuses.
  virtual Buffer pin(std::span<std::byte> memory) = 0;
  virtual std::unique_ptr<CopyLane> open_lane() = 0;

  // Queues a copy between device memory and device or staging memory.
  virtual void copy(void* to, const void* from, uint64_t bytes) = 0;
  // Copies between any two kinds of memory, beside the queue and without waiting for it. Any thread may call this.
  virtual void copy_now(void* to, const void* from, uint64_t bytes) = 0;
  // Waits for the queue, and throws if any of its work failed.
  virtual void synchronize() = 0;

  // Records, without running it, what `work` queues. It may neither allocate nor wait, and must stay callable.
  virtual Replay record(std::function<void()> work) = 0;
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

// An array in a device's memory and its twin in staging memory, for values that cross at every step.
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
    device_.copy(static_cast<void*>(to), static_cast<const void*>(from), count * sizeof(T));
  }

  Device& device_;
  DeviceArray<T> remote_;
  Buffer staging_;
};

std::unique_ptr<Device> open_cpu_device();

}  // namespace sluice
