#pragma once

// Launching kernels so that each starts while the one before it runs.
//
// A decode step is some hundreds of short kernels, so every launch may overlap its predecessor. Every kernel must call
// await_inputs() before it writes anything or reads what the previous kernel wrote. Until then it may read weights, and
// whatever was written two or more kernels ago: a kernel lets the next one start only once its own wait is over.
// Activations are never read through __restrict__ or __ldg, which would let the compiler move a load above the wait.
//
// Routing's short kernels are the exception. They let the next one start at once, so that the shared expert's product
// can run beside them. The kernel after one of those may read ahead only what was written before the router's product.

#include <type_traits>

#include "ops/cuda/kernels.h"

namespace sluice::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;
// What sm_86, sm_89 and sm_120 allow a block.
inline constexpr size_t kPortableSharedBytes = 99 * 1024;

__device__ __forceinline__ void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_inputs() {
  await_previous();
  let_next_start();
}

__device__ __forceinline__ void await_inputs_without_holding_up() {
  let_next_start();
  await_previous();
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  size_t shared_bytes = 0;
};

template <typename... Params>
void launch(const Context& context, void (*kernel)(Params...), const LaunchShape& shape,
            std::type_identity_t<Params>... arguments) {
  if (shape.shared_bytes > 32 * 1024) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
               "raise a kernel's shared memory");
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.blocks;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream;
  config.attrs = &overlap;
  config.numAttrs = context.overlap_launches ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace sluice::cuda
