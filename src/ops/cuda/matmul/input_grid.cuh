#pragma once

// Finds a row's InputGrid (ops/tensor_core.h), to which an NVFP4 expert's inputs are rounded in prefill.

#include "ops/cuda/reduce.cuh"
#include "ops/tensor_core.h"

namespace sluice::ops::cuda {

inline constexpr int kGridThreads = 128;

struct alignas(16) GridChunk {
  static constexpr int kValues = sizeof(uint4) / sizeof(Bf16);
  Bf16 values[kValues];
};

// Called by a whole block. It reads the row twice, and leaves it in L1 for the rounding.
SLUICE_DEVICE InputGrid fit_grid(const Bf16* row, int width) {
  const auto for_each_value = [&](auto use) {
#pragma unroll 3
    for (int index = threadIdx.x; index < width / GridChunk::kValues; index += kGridThreads) {
      const GridChunk chunk = reinterpret_cast<const GridChunk*>(row)[index];
      for (const Bf16 value : chunk.values) use(value);
    }
  };
  uint32_t largest = 0;
  for_each_value([&](Bf16 value) { largest = max(largest, value.bits & 0x7FFFU); });
  InputGrid grid(block_reduce(largest, Larger{}));
  uint64_t squares = 0;
  for_each_value([&](Bf16 value) { squares += static_cast<uint32_t>(grid.integer(value) * grid.integer(value)); });
  grid.fit(block_reduce(squares, Add{}), width);
  return grid;
}

}  // namespace sluice::ops::cuda
