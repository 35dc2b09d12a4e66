#pragma once

#include <cuda_runtime_api.h>
#include <deque>

#include <array>

#include "device/device.h"
#include "ops/cuda/status.h"
#include "ops/cuda/vendor.h"

namespace sluice::ops::cuda {

class CudaStream final : public device::Queue {
 public:
  explicit CudaStream(int gpu);
  ~CudaStream() override;
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  void copy(void* to, const void* from, uint64_t bytes) override;
  void signal(device::Event& event) override;
  void await(device::Event& event) override;
  void synchronize() override;

  // For queueing one piece of work. It also makes the stream's GPU the thread's current one.
  cudaStream_t use();
  // How many times use() has been called.
  uint64_t uses() const { return uses_; }
  int gpu() const { return gpu_; }

 private:
  int gpu_;
  cudaStream_t stream_ = nullptr;
  uint64_t uses_ = 0;
};

// GPU number `gpu`, modulo the number that are visible. The constructor throws an Error that says why there is none.
class CudaDevice final : public device::Device {
 public:
  CudaDevice(int gpu, bool graphs);

  const device::DeviceInfo& info() const override { return traits_.info; }
  uint64_t free_bytes() const override;
  device::Buffer allocate(uint64_t bytes) override;
  device::Buffer allocate_staging(uint64_t bytes) override;
  device::Pinning pin(std::span<std::byte> memory) override;
  std::unique_ptr<device::Queue> open_queue() override { return std::make_unique<CudaStream>(index_); }
  std::unique_ptr<device::Event> create_event() override;
  void copy(void* to, const void* from, uint64_t bytes) override { stream().copy(to, from, bytes); }
  void copy_staged(void* to, const void* from, uint64_t bytes) override;
  void signal(device::Event& event) override { stream().signal(event); }
  void await(device::Event& event) override { stream().await(event); }
  void synchronize() override { stream().synchronize(); }
  void copy_now(void* to, const void* from, uint64_t bytes) override;
  device::Graph capture(std::function<void()> work) override;
  std::unique_ptr<device::Collectives> connect(const device::RankPlace& place) override;  // in nccl.cpp

  // The device's own queue, which is that of the lane in use.
  CudaStream& stream() { return streams_[lane_]; }
  void use_lane(int lane) { lane_ = lane; }
  const GpuTraits& traits() const { return traits_; }

 private:
  int index_;
  bool graphs_;
  std::deque<CudaStream> streams_;  // by lane
  int lane_ = 0;
  GpuTraits traits_;
};

}  // namespace sluice::ops::cuda
