// Chooses the GEMM or a GEMV for a matmul, and runs the two Hadamard rotations of ops/trellis.h around it where the
// format has them. In those a warp takes 128 values of a row.

#include <cuda_fp16.h>

#include "base/error.h"
#include "ops/cuda/ggml/kernels.h"
#include "ops/cuda/matmul/weight_tile.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneValues = kHadamardWidth / kWarpSize;
using LaneValues = float[kLaneValues];
static_assert(kLaneValues == 4, "a lane does two butterfly stages, and shuffles do the other five");

SLUICE_DEVICE void hadamard(LaneValues& values) {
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

SLUICE_DEVICE void load_factors(const std::byte* factors, int first, LaneValues& values) {
  const uint2 words = load_streaming<8>(factors + first * sizeof(uint16_t));
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    values[i] = __half2float(__ushort_as_half((i < 2 ? words.x : words.y) >> (i % 2 * 16)));
  }
}

// Null for a pick whose expert is not on this GPU.
SLUICE_DEVICE const std::byte* matrix_of_row(const LinearArgs& args, const GroupedRows& grouped, int row) {
  if (grouped.picks == nullptr) return args.weights.data;
  if (!grouped.picks_settled) pdl_wait();
  const std::byte* slot = read_slot(grouped.slots, __ldcg(grouped.picks + row));
  return slot == nullptr ? nullptr : slot + grouped.matrix_offset;
}

SLUICE_DEVICE int first_lane_column() {
  return (blockIdx.y * kWarps + warp_index()) * kHadamardWidth + lane_index() * kLaneValues;
}

// Multiplies four bf16 inputs by their factors, rotates them, and stores them as fp16.
SLUICE_DEVICE void store_rotated(LaneValues& factors, uint2 inputs, Bf16* row) {
  factors[0] *= low_bf16(inputs.x);
  factors[1] *= high_bf16(inputs.x);
  factors[2] *= low_bf16(inputs.y);
  factors[3] *= high_bf16(inputs.y);
  hadamard(factors);
#pragma unroll
  for (int i = 0; i < kLaneValues; i += 2) {
    *reinterpret_cast<__half2*>(row + rotated_place(first_lane_column() + i)) =
        __floats2half2_rn(factors[i], factors[i + 1]);
  }
}

template <typename Await>
SLUICE_DEVICE void rotate_inputs(const LinearArgs& args, const GroupedRows& grouped, const std::byte* factors,
                                 Bf16* rotated, Await await) {
  const size_t module = blockIdx.z;
  const int columns = args.weights.shape.columns;
  LaneValues values;
  load_factors(factors, module * columns + first_lane_column(), values);
  await();
  const size_t input_row = blockIdx.x / grouped.outputs_per_input;
  store_rotated(values, __ldcg(reinterpret_cast<const uint2*>(args.input.row(input_row) + first_lane_column())),
                rotated + (module * args.out.rows + blockIdx.x) * columns);
}

// With kEarly the inputs are two kernels old, so this overlaps the previous kernel, which must not read `rotated`.
template <bool kEarly>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_inputs_kernel(LinearArgs args, GroupedRows grouped, size_t factors_offset, Bf16* rotated) {
  const std::byte* matrix = matrix_of_row(args, grouped, blockIdx.x);
  if (matrix == nullptr || first_lane_column() >= args.weights.shape.columns) return pdl_wait();
  rotate_inputs(args, grouped, matrix + factors_offset, rotated, [] { kEarly ? void() : pdl_wait(); });
  if (kEarly) pdl_wait();
}

// Runs beside routing, and so does the GEMV after it.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_inputs_beside_kernel(LinearArgs args, GroupedRows grouped, size_t factors_offset, Bf16* rotated) {
  if (first_lane_column() < args.weights.shape.columns) {
    rotate_inputs(args, grouped, args.weights.data + factors_offset, rotated, [] {});
  }
  pdl_publish();
}

// A matmul's sums, and where its output factors are within its matrix.
struct Sums {
  View<const float> values;
  size_t factors_offset;
};

// Waits for the sums, and gives the lane's outputs.
template <int kSources>
SLUICE_DEVICE float4 rotate_sums(const LinearArgs& args, const std::byte* matrix, const Sums& sums) {
  const int width = args.weights.shape.rows / kSources;
  const int column = first_lane_column();
  LaneValues results[kSources];
#pragma unroll
  for (int source = 0; source < kSources; ++source) {
    load_factors(matrix + sums.factors_offset, source * width + column, results[source]);
  }
  pdl_wait();

  const float* row = sums.values.row(blockIdx.x);
#pragma unroll
  for (int source = 0; source < kSources; ++source) {
    const float4 own = *reinterpret_cast<const float4*>(row + source * width + column);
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
  return {out[0], out[1], out[2], out[3]};
}

SLUICE_DEVICE uint2 round_outputs(float4 out) { return {pack_bf16(out.x, out.y), pack_bf16(out.z, out.w)}; }

// The sums may be where the outputs go, if those are fp32.
template <int kSources>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_sums_kernel(LinearArgs args, GroupedRows grouped, Sums sums) {
  const std::byte* matrix = matrix_of_row(args, grouped, blockIdx.x);
  if (matrix == nullptr || first_lane_column() >= args.weights.shape.rows / kSources) return pdl_wait();
  const float4 out = rotate_sums<kSources>(args, matrix, sums);
  if (args.output == LinearOutput::kFloat) {
    *reinterpret_cast<float4*>(args.out.as<float>().row(blockIdx.x) + first_lane_column()) = out;
  } else {
    *reinterpret_cast<uint2*>(args.out.as<Bf16>().row(blockIdx.x) + first_lane_column()) = round_outputs(out);
  }
}

// Fuses the gated matmul's last rotation with the down matmul's first. `factors_offset` counts from the gated matrix.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    rotate_between_kernel(LinearArgs args, GroupedRows grouped, Sums sums, size_t factors_offset, Bf16* rotated) {
  const int width = args.weights.shape.rows / 2;
  const std::byte* matrix = matrix_of_row(args, grouped, blockIdx.x);
  if (matrix == nullptr || first_lane_column() >= width) return pdl_wait();
  LaneValues factors;
  load_factors(matrix + factors_offset, first_lane_column(), factors);
  store_rotated(factors, round_outputs(rotate_sums<2>(args, matrix, sums)), rotated + size_t{blockIdx.x} * width);
}

void multiply_tiles(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  if (args.kind == RowKind::kPrefill) return context.gemm(context, args, grouped);
  if (is_ggml(args.weights.shape.format)) return ggml_gemv(context, args, grouped.beside);
  if (grouped.picks != nullptr) return picked_gemv(context, args, grouped);
  gemv(context, args, grouped.beside);
}

// The launches of one rotated matmul. All such matmuls use the same two arrays of scratch.
class RotatedMatmul {
 public:
  RotatedMatmul(const Context& context, const LinearArgs& args, const GroupedRows& grouped)
      : context_(context), args_(args), first_rows_(grouped), rows_(grouped) {
    const RotatedCounts counts = rotated_counts(args);
    const RotatedCounts room = most_rotated_counts(context.limits);
    if (counts.inputs > room.inputs || counts.sums > room.sums) {
      throw Error("a trellis matmul is larger than the limits that the CUDA back end reserved for");
    }
    BumpAllocator allocator(context.rotation_scratch);
    const RotatedArrays scratch(allocator, room);
    rotated_ = scratch.inputs;
    plain_ = trellis_matmul(args, scratch.inputs, scratch.sums);
    rows_.picks_settled = true;
    rows_.outputs_per_input = 1;
  }

  void rotate_inputs() const {
    auto* kernel = first_rows_.inputs_settled ? rotate_inputs_kernel<true> : rotate_inputs_kernel<false>;
    if (rows_.beside) kernel = rotate_inputs_beside_kernel;
    launch(context_, kernel, blocks(shape().columns, shape().module_count()), args_, first_rows_,
           shape().input_factors_offset(0), rotated_);
  }

  void multiply() const {
    for_each_trellis_part(plain_, args_.kind == RowKind::kDecode, [&](LinearArgs part, size_t offset) {
      GroupedRows moved = rows_;
      moved.matrix_offset += offset;
      if (rows_.picks == nullptr) part.weights.data += offset;
      multiply_tiles(context_, part, moved);
    });
  }

  void rotate_sums() const {
    const bool gated = args_.output == LinearOutput::kSwiglu;
    launch(context_, gated ? rotate_sums_kernel<2> : rotate_sums_kernel<1>, blocks(args_.out.width), args_, rows_,
           sums());
  }

  void rotate_into(const RotatedMatmul& next) const {
    launch(context_, rotate_between_kernel, blocks(shape().rows / 2), args_, rows_, sums(),
           next.rows_.matrix_offset - rows_.matrix_offset + next.shape().input_factors_offset(0), next.rotated_);
  }

 private:
  const MatrixShape& shape() const { return args_.weights.shape; }
  Sums sums() const { return {plain_.out.as<const float>(), shape().output_factors_offset()}; }
  LaunchShape blocks(int width, int modules = 1) const {
    return {dim3(args_.out.rows, ceil_div(width, kWarps * kHadamardWidth), modules), kWarps * kWarpSize};
  }

  const Context& context_;
  const LinearArgs& args_;
  const GroupedRows& first_rows_;
  GroupedRows rows_;  // after the first rotation
  LinearArgs plain_;
  Bf16* rotated_ = nullptr;
};

}  // namespace

size_t rotation_scratch(const OpLimits& limits) { return bytes_taken_by<RotatedArrays>(most_rotated_counts(limits)); }

void multiply(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  if (!is_rotated(args.weights.shape.format)) return multiply_tiles(context, args, grouped);
  const RotatedMatmul matmul(context, args, grouped);
  matmul.rotate_inputs();
  matmul.multiply();
  matmul.rotate_sums();
}

void multiply_expert(const Context& context, const LinearArgs& gated, const GroupedRows& gated_rows,
                     const LinearArgs& down, const GroupedRows& down_rows) {
  if (!is_rotated(gated.weights.shape.format) || !is_rotated(down.weights.shape.format)) {
    multiply(context, gated, gated_rows);
    return multiply(context, down, down_rows);
  }
  const RotatedMatmul first(context, gated, gated_rows);
  const RotatedMatmul second(context, down, down_rows);
  first.rotate_inputs();
  first.multiply();
  first.rotate_into(second);
  second.multiply();
  second.rotate_sums();
}

}  // namespace sluice::ops::cuda
