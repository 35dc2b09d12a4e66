// Chooses the kernel for a product, and surrounds a trellis matrix's with the two rotations of ops/trellis.h. In those
// a warp takes 128 values of a row, four to a lane.

#include <cuda_fp16.h>

#include "base/error.h"
#include "ops/cuda/weight_tile.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneValues = kHadamardWidth / kWarpSize;
using LaneValues = float[kLaneValues];

struct Scratch {
  Scratch(Cutter& cutter, const RotatedCounts& counts)
      : inputs(cutter.take<Bf16>(counts.inputs)), sums(cutter.take<float>(counts.sums)) {}

  Bf16* inputs;
  float* sums;
};

__device__ __forceinline__ void hadamard(LaneValues& values) {
  const float pairs[] = {values[0] + values[1], values[0] - values[1], values[2] + values[3], values[2] - values[3]};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    float value = i < 2 ? pairs[i] + pairs[i + 2] : pairs[i - 2] - pairs[i];
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float other = __shfl_xor_sync(kWholeWarp, value, distance);
      value = (lane_index() & distance) == 0 ? value + other : other - value;
    }
    values[i] = value * kHadamardScale;
  }
}

__device__ __forceinline__ void load_factors(const std::byte* factors, int first, LaneValues& values) {
  const uint2 words = load_streaming_two_words(factors + first * sizeof(uint16_t));
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    values[i] = __half2float(__ushort_as_half((i < 2 ? words.x : words.y) >> (i % 2 * 16)));
  }
}

// Null for a pick that is left alone.
__device__ __forceinline__ const std::byte* matrix_of_row(const LinearArgs& args, const GroupedRows& grouped, int row) {
  if (grouped.picks == nullptr) return args.weights.data;
  if (!grouped.picks_settled) await_inputs();
  const std::byte* slot = read_slot(grouped.slots, __ldcg(grouped.picks + row));
  return slot == nullptr ? nullptr : slot + grouped.matrix_offset;
}

__device__ __forceinline__ int first_lane_column() {
  return (blockIdx.y * kWarps + warp_index()) * kHadamardWidth + lane_index() * kLaneValues;
}

template <typename Await>
__device__ __forceinline__ void rotate_inputs(const LinearArgs& args, const GroupedRows& grouped,
                                              const std::byte* factors, Bf16* rotated, Await await) {
  const size_t row = blockIdx.x;
  const int module = blockIdx.z;
  const int columns = args.weights.shape.columns;
  const int column = first_lane_column();
  LaneValues values;
  load_factors(factors, module * columns + column, values);
  await();

  const size_t input_row = blockIdx.x / grouped.outputs_per_input;
  const uint2 inputs = *reinterpret_cast<const uint2*>(args.input + input_row * columns + column);
  values[0] *= low_bf16(inputs.x);
  values[1] *= high_bf16(inputs.x);
  values[2] *= low_bf16(inputs.y);
  values[3] *= high_bf16(inputs.y);
  hadamard(values);
  Bf16* out = rotated + (static_cast<size_t>(module) * args.rows + row) * columns;
#pragma unroll
  for (int i = 0; i < kLaneValues; i += 2) {
    *reinterpret_cast<__half2*>(out + rotated_place(column + i)) = __floats2half2_rn(values[i], values[i + 1]);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_inputs_kernel(LinearArgs args, GroupedRows grouped, size_t factors_offset, Bf16* rotated) {
  const std::byte* matrix = matrix_of_row(args, grouped, blockIdx.x);
  if (matrix == nullptr || first_lane_column() >= args.weights.shape.columns) return await_inputs();
  rotate_inputs(args, grouped, matrix + factors_offset, rotated, [] { await_inputs(); });
}

// The product after this one does not wait for it either, so it may start only once every value can be read.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_inputs_beside_kernel(LinearArgs args, GroupedRows grouped, size_t factors_offset, Bf16* rotated) {
  if (first_lane_column() < args.weights.shape.columns) {
    rotate_inputs(args, grouped, args.weights.data + factors_offset, rotated, [] { __threadfence(); });
  }
  __threadfence();
  __syncthreads();
  let_next_start();
  if (blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0) await_previous();
}

// The sums may be where the outputs go, if those are fp32.
template <int kSources>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_sums_kernel(LinearArgs args, GroupedRows grouped, size_t factors_offset, const float* sums,
                       int sums_stride) {
  const size_t row = blockIdx.x;
  const int width = args.weights.shape.rows / kSources;
  const int column = first_lane_column();
  const std::byte* matrix = matrix_of_row(args, grouped, blockIdx.x);
  if (matrix == nullptr || column >= width) return await_inputs();
  LaneValues results[kSources];
#pragma unroll
  for (int source = 0; source < kSources; ++source) {
    load_factors(matrix + factors_offset, source * width + column, results[source]);
  }
  await_inputs();

#pragma unroll
  for (int source = 0; source < kSources; ++source) {
    const float4 own = *reinterpret_cast<const float4*>(sums + row * sums_stride + source * width + column);
    LaneValues values = {own.x, own.y, own.z, own.w};
    hadamard(values);
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) results[source][i] *= values[i];
  }
  LaneValues& out = results[0];
  if constexpr (kSources == 2) {
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) out[i] = args.swiglu(out[i], results[1][i]);
  }
  const size_t place = row * args.out_stride + column;
  if (args.output == LinearOutput::kFloat) {
    *reinterpret_cast<float4*>(static_cast<float*>(args.out) + place) = {out[0], out[1], out[2], out[3]};
  } else {
    *reinterpret_cast<uint2*>(static_cast<Bf16*>(args.out) + place) = {pack_bf16(out[0], out[1]),
                                                                       pack_bf16(out[2], out[3])};
  }
}

void multiply_tiles(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  if (args.kind == RowKind::kPrompt) return context.gemm(context, args, grouped);
  if (grouped.picks != nullptr) return picked_reply(context, args, grouped);
  linear_reply(context, args);
}

void multiply_rotated(const Context& context, const LinearArgs& args, GroupedRows grouped) {
  constexpr int kBlockValues = kWarps * kHadamardWidth;
  const MatrixShape& shape = args.weights.shape;
  Cutter cutter(context.rotation_scratch);
  const Scratch scratch(cutter, rotated_counts(args));
  if (cutter.used() > context.rotation_scratch_bytes) {
    throw Error("a trellis product is larger than the limits that the CUDA back end reserved for");
  }
  const bool beside = args.kind == RowKind::kReply && args.beside_routing;
  launch(context, beside ? rotate_inputs_beside_kernel : rotate_inputs_kernel,
         {dim3(args.rows, ceil_div(shape.columns, kBlockValues), shape.module_count()), kWarps * kWarpSize}, args,
         grouped, shape.input_factors_offset(0), scratch.inputs);

  grouped.picks_settled = true;
  grouped.outputs_per_input = 1;
  const LinearArgs plain = trellis_product(args, scratch.inputs, scratch.sums);
  for_each_trellis_part(plain, args.kind == RowKind::kReply, [&](LinearArgs part, size_t offset) {
    GroupedRows moved = grouped;
    moved.matrix_offset += offset;
    if (grouped.picks == nullptr) part.weights.data += offset;
    multiply_tiles(context, part, moved);
  });

  const bool gated = args.output == LinearOutput::kSwiglu;
  launch(context, gated ? rotate_sums_kernel<2> : rotate_sums_kernel<1>,
         {dim3(args.rows, ceil_div(shape.rows / (gated ? 2 : 1), kBlockValues)), kWarps * kWarpSize}, args, grouped,
         shape.output_factors_offset(), static_cast<const float*>(plain.out), plain.out_stride);
}

}  // namespace

size_t rotation_scratch(const OpLimits& limits) {
  Cutter cutter;
  Scratch(cutter, most_rotated_counts(limits));
  return cutter.used();
}

void multiply(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  if (args.weights.shape.format == WeightFormat::kTrellis) return multiply_rotated(context, args, grouped);
  multiply_tiles(context, args, grouped);
}

}  // namespace sluice::cuda
