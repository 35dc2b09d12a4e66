#pragma once

// The Vulkan back end, for any GPU that has a driver, and through MoltenVK for Apple's.
//
// gpu.h chooses the GPU, memory.h gives its memory the look of CUDA's pointers, and stream.h makes in-order queues and
// graphs of command buffers. device.h is the Device on top of those. The kernels are the GLSL in shaders/, which the
// build compiles and embeds, and launch.h starts them.
//
// The baseline shaders use no subgroup operations, no fp64, no 16-bit arithmetic and at most 32 KiB of shared memory,
// so they run on Metal and at any subgroup size. Where the GPU has cooperative matrices, shaders that use them take
// over prefill's matmuls and attention. No kernel waits on the host.

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ops/vulkan/api.h"

namespace sluice::ops::vulkan {

// The sizes of a cooperative product of fp16 matrices with fp32 sums.
struct MatrixSizes {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int subgroup_size = 0;
  int shared_bytes = 0;  // that a workgroup has for them
};

struct GpuTraits {
  vk::PhysicalDevice handle;
  vk::PhysicalDeviceProperties properties;
  std::string driver;
  std::string uuid;
  std::string missing;  // the first thing that the kernels need and it lacks
  uint64_t largest_allocation = 0;
  uint64_t import_alignment = 0;  // of host memory; 0 if it cannot be imported
  bool has_budget = false;
  bool is_portability_subset = false;
  std::optional<MatrixSizes> matrices;

  std::string name() const { return properties.deviceName; }
  bool is_software() const { return properties.deviceType == vk::PhysicalDeviceType::eCpu; }
  bool is_integrated() const { return properties.deviceType == vk::PhysicalDeviceType::eIntegratedGpu; }
};

struct HardwareQueue {
  vk::Queue handle;
  uint32_t family = 0;
  bool computes = false;
  std::mutex mutex;  // for submissions
};

// A process has one GPU, which stays open until it ends, as CUDA's context does. A Buffer's deleter has nothing but a
// pointer to go by, and needs that.
class Gpu {
 public:
  // `index` counts the usable GPUs of the best kind, modulo their number. Throws "no Vulkan device: ...".
  static Gpu& open(int index, bool allow_software);
  // After open() has succeeded.
  static Gpu& current();

  const GpuTraits& traits() const { return traits_; }
  vk::Instance instance() const { return instance_; }
  vk::Device device() const { return device_; }

  HardwareQueue& compute_queue() { return queues_.front(); }
  // A copy engine's, where there is one.
  HardwareQueue& copy_queue() { return queues_[families_.size() - 1]; }
  const std::vector<uint32_t>& families() const { return families_; }

 private:
  Gpu(vk::Instance instance, GpuTraits traits);

  vk::Instance instance_;
  GpuTraits traits_;
  std::vector<uint32_t> families_;
  vk::Device device_;
  std::array<HardwareQueue, 2> queues_;
};

}  // namespace sluice::ops::vulkan
