// Weighted sums of partial results, and copies. A thread takes 16 bytes of one row, or one word.

#include "ops/cuda/chunk.cuh"
#include "ops/cuda/launch.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kThreads = 256;

struct ChunkPlace {
  SLUICE_DEVICE explicit ChunkPlace(unsigned chunks_per_row) {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    row = index / chunks_per_row;
    chunk = index % chunks_per_row;
  }

  size_t row;
  size_t chunk;
};

LaunchShape shape_for(int rows, size_t chunks_per_row) {
  return {dim3(static_cast<unsigned>(ceil_div<size_t>(rows * chunks_per_row, kThreads))), kThreads};
}

__global__ void __launch_bounds__(kThreads) add_parts_kernel(AddPartsArgs args) {
  const ChunkPlace place(args.out.width / 8);
  pdl_wait();
  if (place.row >= args.out.rows) return;
  Chunk sums{};
#pragma unroll 4
  for (int i = 0; i < args.count; ++i) {
    const size_t part = place.row * args.count + i;
    const float weight = args.weights == nullptr ? 1.0F : args.weights[part];
    if (weight == 0) continue;
    const Chunk values = Chunk::from_bf16(reinterpret_cast<const uint4*>(args.parts.row(part))[place.chunk]);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums.values[j] += weight * values.values[j];
  }
  if (args.last.data != nullptr) {
    sums = sums + Chunk::from_bf16(reinterpret_cast<const uint4*>(args.last.row(place.row))[place.chunk]);
  }
  reinterpret_cast<uint4*>(args.out.row(place.row))[place.chunk] = sums.round();
}

__global__ void __launch_bounds__(kThreads) copy_rows_kernel(CopyRowsArgs args) {
  const ChunkPlace place(args.to.width / sizeof(uint4));
  pdl_wait();
  if (place.row >= args.to.rows) return;
  uint4 words{};
  if (args.from.data != nullptr) words = reinterpret_cast<const uint4*>(args.from.row(place.row))[place.chunk];
  reinterpret_cast<uint4*>(args.to.row(place.row))[place.chunk] = words;
}

__global__ void __launch_bounds__(kThreads) copy_words_kernel(uint32_t* to, const volatile uint32_t* from, int count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) to[index] = from[index];
  __threadfence();  // the next kernel may read these before it waits
}

}  // namespace

void copy_words(CudaStream& stream, uint32_t* to, const uint32_t* from, int count) {
  launch({.stream = &stream}, copy_words_kernel, shape_for(1, count), to, from, count);
}

void add_parts(const Context& context, const AddPartsArgs& args) {
  launch(context, add_parts_kernel, shape_for(args.out.rows, args.out.width / 8), args);
}

void copy_rows(const Context& context, const CopyRowsArgs& args) {
  launch(context, copy_rows_kernel, shape_for(args.to.rows, args.to.width / sizeof(uint4)), args);
}

}  // namespace sluice::ops::cuda
