// The linear operation for prompt rows, and for their experts: bound by the tensor cores.
//
// A block computes 256 weight rows for 128 input rows. Each warp has its own two strips, so weights go from memory
// straight to registers and are widened once for 16 products. Only the inputs pass through shared memory. An output is
// one chain of products from the first tile to the last, wherever its row falls.

#include "ops/cuda/gemm.cuh"
#include "ops/cuda/weight_tile.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStripsPerWarp = 2;
constexpr int kStages = 4;
constexpr int kRowBytes = kTileColumns * sizeof(Bf16);
constexpr int kStageBytes = kGemmRows * kRowBytes;
constexpr int kRowsPerQuarter = kGemmRows / 4;  // also what the block copies at once
constexpr int kPrefetchTiles = 6;
static_assert(kThreads * 16 == kRowsPerQuarter * kRowBytes);
static_assert(kStages * kStageBytes <= kPortableSharedBytes);

using Sums = float[kStripsPerWarp][kGemmRows / 8][4];

struct BlockRows {
  const int32_t* order;
  int first;
  int count;

  // Rows past the end repeat the last one.
  __device__ __forceinline__ int output_row(int index) const {
    const int place = first + min(index, count - 1);
    return order == nullptr ? place : order[place];
  }
};

// Adds one tile's products. In odd rows neighbouring 16-byte chunks are swapped, which avoids bank conflicts.
template <int kQuarters, typename Tiles>
__device__ __forceinline__ void multiply_tile(const Tiles& tiles, const std::byte* stage, Sums& sums) {
  const int g = lane_index() / 4;
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    const std::byte* inputs = stage + g * kRowBytes + ((lane_index() % 4 * 2 + chunk) ^ (g % 2)) * 16;
    MmaLeft weights[kStripsPerWarp][2];
#pragma unroll
    for (int strip = 0; strip < kStripsPerWarp; ++strip) {
      weights[strip][0] = tiles[strip].operand(chunk * 2);
      weights[strip][1] = tiles[strip].operand(chunk * 2 + 1);
    }
#pragma unroll
    for (int eight = 0; eight < kQuarters * kRowsPerQuarter / 8; ++eight) {
      const uint4 values = *reinterpret_cast<const uint4*>(inputs + eight * 8 * kRowBytes);
#pragma unroll
      for (int strip = 0; strip < kStripsPerWarp; ++strip)
        mma(sums[strip][eight], weights[strip][0], values.x, values.y);
#pragma unroll
      for (int strip = 0; strip < kStripsPerWarp; ++strip)
        mma(sums[strip][eight], weights[strip][1], values.z, values.w);
    }
  }
}

template <WeightFormat kFormat, int kQuarters>
__device__ __forceinline__ void multiply(const LinearArgs& args, const Matrix& matrix, int first_strip,
                                         const BlockRows& rows, int outputs_per_input, Sums& sums) {
  extern __shared__ __align__(16) std::byte stages[];
  const int tile_count = matrix.shape.tiles_per_strip();
  const int copied_row = threadIdx.x / 8;
  const int copied_chunk = threadIdx.x % 8;
  const uint32_t copy_target = shared_address(stages) + copied_row * kRowBytes + (copied_chunk ^ (copied_row % 2)) * 16;
  const Bf16* sources[kQuarters];
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const size_t row = rows.output_row(quarter * kRowsPerQuarter + copied_row) / outputs_per_input;
    sources[quarter] = args.input + row * matrix.shape.columns + copied_chunk * 8;
  }
  const auto copy_inputs = [&](int tile) {
    if (tile < tile_count) {
#pragma unroll
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        start_copy(copy_target + tile % kStages * kStageBytes + quarter * kRowsPerQuarter * kRowBytes,
                   sources[quarter] + tile * kTileColumns);
      }
    }
    commit_copies();
  };

  // Registers hold one tile ahead, which covers the latency of L2 but not that of memory.
  const int line_offset = lane_index() % 16 * 128;
  const std::byte* ahead = matrix.data + (first_strip + lane_index() / 16) * matrix.shape.strip_bytes() +
                           kPrefetchTiles * tile_bytes(kFormat) + line_offset;
  const int prefetched_tiles = line_offset < tile_bytes(kFormat) ? tile_count - kPrefetchTiles : 0;

  TileStream<kFormat, kStripsPerWarp, 2, 1> stream(matrix, first_strip, 0);
#pragma unroll
  for (int tile = 0; tile < kStages - 1; ++tile) copy_inputs(tile);
  stream.for_each([&](const auto& tiles, int tile) {
    await_copies<kStages - 2>();
    __syncthreads();
    copy_inputs(tile + kStages - 1);
    if (tile < prefetched_tiles) prefetch_to_l2(ahead + tile * tile_bytes(kFormat));
    multiply_tile<kQuarters>(tiles, stages + tile % kStages * kStageBytes, sums);
  });
}

// Stores one strip for eight rows. Sums of bf16 are transposed first, so that a lane holds neighbouring outputs.
__device__ __forceinline__ void store_eight(const LinearArgs& args, const BlockRows& rows, int first, int strip,
                                            const float (&sums)[4]) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  if (args.output == LinearOutput::kFloat) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = first + t * 2 + i % 2;
      const size_t start = static_cast<size_t>(rows.output_row(index)) * args.out_stride;
      if (index < rows.count) static_cast<float*>(args.out)[start + strip * kStripRows + i / 2 * 8 + g] = sums[i];
    }
    return;
  }
  const bool real = first + g < rows.count;
  Bf16* row = static_cast<Bf16*>(args.out) + static_cast<size_t>(rows.output_row(first + g)) * args.out_stride + t * 2;
  const auto store_pair = [&](int column, float even_row, float odd_row) {
    const uint32_t pair = transpose_matrix(pack_bf16(even_row, odd_row));
    if (real) *reinterpret_cast<uint32_t*>(row + column) = pair;
  };
  if (args.output == LinearOutput::kSwiglu) {
    store_pair(strip * kHalfStripRows, args.swiglu(sums[0], sums[2]), args.swiglu(sums[1], sums[3]));
  } else {
    store_pair(strip * kStripRows, sums[0], sums[1]);
    store_pair(strip * kStripRows + kHalfStripRows, sums[2], sums[3]);
  }
}

template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(LinearArgs args, GroupedRows grouped) {
  await_inputs();
  Matrix matrix = args.weights;
  BlockRows rows{grouped.order, static_cast<int>(blockIdx.y) * kGemmRows, 0};
  rows.count = min(kGemmRows, args.rows - rows.first);
  if (grouped.groups != nullptr) {
    const RowGroup group = grouped.groups[blockIdx.y];
    if (group.count == 0) return;
    matrix.data = group.expert + grouped.matrix_offset;
    rows.first = group.first;
    rows.count = group.count;
  }
  // Warps past the last strip repeat it, since the others need them for copies and barriers.
  const int own_strip = (blockIdx.x * kWarps + warp_index()) * kStripsPerWarp;
  const int first_strip = min(own_strip, matrix.shape.strips() - kStripsPerWarp);

  Sums sums = {};
  switch (ceil_div(rows.count, +kRowsPerQuarter)) {
    case 1:
      multiply<kFormat, 1>(args, matrix, first_strip, rows, grouped.outputs_per_input, sums);
      break;
    case 2:
      multiply<kFormat, 2>(args, matrix, first_strip, rows, grouped.outputs_per_input, sums);
      break;
    case 3:
      multiply<kFormat, 3>(args, matrix, first_strip, rows, grouped.outputs_per_input, sums);
      break;
    default:
      multiply<kFormat, 4>(args, matrix, first_strip, rows, grouped.outputs_per_input, sums);
  }
  if (own_strip != first_strip) return;

#pragma unroll
  for (int strip = 0; strip < kStripsPerWarp; ++strip) {
    const float low = sum_factor<kFormat>(matrix, first_strip + strip, 0);
    const float high = sum_factor<kFormat>(matrix, first_strip + strip, 1);
#pragma unroll
    for (int eight = 0; eight < kGemmRows / 8; ++eight) {
      if (eight * 8 >= rows.count) break;
      const float (&own)[4] = sums[strip][eight];
      store_eight(args, rows, eight * 8, first_strip + strip,
                  {own[0] * low, own[1] * low, own[2] * high, own[3] * high});
    }
  }
}

}  // namespace

void gemm(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  const dim3 blocks(ceil_div(args.weights.shape.strips(), kWarps * kStripsPerWarp),
                    grouped.groups != nullptr ? grouped.group_count : ceil_div(args.rows, kGemmRows));
  with_format(args.weights.shape.format, [&](auto format) {
    launch(context, gemm_kernel<decltype(format)::value>, {blocks, kThreads, kStages * kStageBytes}, args, grouped);
  });
}

void linear_prompt(const Context& context, const LinearArgs& args) { gemm(context, args, {}); }

}  // namespace sluice::cuda
