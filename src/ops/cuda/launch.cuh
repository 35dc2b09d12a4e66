#pragma once

// Launches kernels with PDL (programmatic dependent launch), so that each starts while the one before it runs.
//
// A decode step is some hundreds of short kernels, so every launch may overlap its predecessor. Every kernel must call
// pdl_wait() before it writes anything or reads what the previous kernel wrote. Until then it may read weights, and
// whatever was written two or more kernels ago: a kernel lets the next one start only once its own wait is over.
// Activations are never read through __restrict__ or __ldg, which would let the compiler move a load above the wait.
//
// Routing's short kernels are the exception. They let the next one start at once, so that the shared expert's matmul
// can run beside them. The kernel after one of those may read ahead only what was written before the router's matmul.
// The short kernels around the routed experts do likewise, and each says what it has made visible by then.
// overlap.h works out from the arguments where a kernel may skip or delay its wait.

#include <algorithm>
#include <string>
#include <type_traits>

#include "base/error.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/ptx.cuh"

#ifdef SLUICE_HIP
#include "ops/hip/modules.h"
#endif

namespace sluice::ops::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
// sm_90 allows a block 227 KiB of shared memory. A launch leaves 2 for its kernel's own arrays, but on AMD several need
// all 64, and have no such arrays.
inline constexpr size_t kOwnSharedBytes = 2 * 1024;
inline constexpr size_t kPortableSharedBytes = std::max<size_t>(kMostSharedBytes - kOwnSharedBytes, 64 * 1024);
inline constexpr size_t kHopperSharedBytes = 227 * 1024 - kOwnSharedBytes;

__device__ __forceinline__ void pdl_wait_only() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_wait() {
  pdl_wait_only();
  pdl_release();
}

__device__ __forceinline__ void pdl_release_then_wait() {
  pdl_release();
  pdl_wait_only();
}

// A kernel that skipped the wait ends with this, since the next waits for it alone.
__device__ __forceinline__ void pdl_wait_in_first_block() {
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) pdl_wait_only();
}

// Ends such a kernel where the next skips the wait too, and so is released only once every result is visible.
__device__ __forceinline__ void pdl_publish() {
  __threadfence();
  __syncthreads();
  pdl_release();
  pdl_wait_in_first_block();
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// The shared memory that a launch asks for. Too much does not compile, though the GPU at hand might allow it.
class SharedBytes {
 public:
  SharedBytes() = default;
  consteval SharedBytes(size_t bytes, size_t most = kPortableSharedBytes) : count_(bytes) {
    if (bytes > most) throw "some GPUs could not launch this kernel";
  }

  // For an amount that grows with `setting` of the model's config.
  static SharedBytes checked(size_t bytes, const char* setting) {
    if (bytes > kMostSharedBytes - kOwnSharedBytes) {
      throw Error(std::string(setting) + " is too large for a GPU's shared memory");
    }
    SharedBytes shared;
    shared.count_ = bytes;
    return shared;
  }

  size_t count() const { return count_; }

 private:
  size_t count_ = 0;
};

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  SharedBytes shared_bytes;
  unsigned cluster_blocks = 1;  // along x; more are for Hopper's kernels
};

template <typename... Params>
void launch(const Context& context, void (*kernel)(Params...), const LaunchShape& shape,
            std::type_identity_t<Params>... arguments) {
#ifdef SLUICE_HIP
  void* addresses[] = {&arguments...};
  launch_kernel(*context.stream, reinterpret_cast<const void*>(kernel),
                {shape.blocks.x, shape.blocks.y, shape.blocks.z}, shape.threads, shape.shared_bytes.count(), addresses);
#else
  // Less fits beside the 48 KiB of arrays that the compiler allows.
  if (shape.shared_bytes.count() > 32 * 1024) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, kernel), "describe a kernel");
    if (attributes.sharedSizeBytes > kOwnSharedBytes) throw Error("a kernel's own arrays would not fit some GPUs");
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes.count()),
               "raise a kernel's shared memory");
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  if (context.overlap_launches) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster_blocks, 1, 1};
  }
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes.count();
  config.stream = use_stream(*context.stream);
  config.attrs = attributes;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
#endif
}

}  // namespace sluice::ops::cuda
