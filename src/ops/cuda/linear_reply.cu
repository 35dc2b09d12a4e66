// The linear operation for reply rows: bound by reading the weights once, straight into tensor-core operands.
//
// Warp w of 8 sums tiles w, w + 8, ... of a strip, and the 8 sums add in order. More rows only fill more columns of the
// same instruction, so how many strips and rows a block takes changes no bit.

#include "ops/cuda/weight_tile.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kRowsPerGroup = 8;  // the width of a tensor-core product

// `sums` are rows g and g + 8 of a strip, for one input row.
__device__ __forceinline__ void store_sums(const LinearArgs& args, int row, int strip, int g, float low, float high) {
  const size_t start = static_cast<size_t>(row) * args.out_stride;
  if (args.output == LinearOutput::kSwiglu) {
    static_cast<Bf16*>(args.out)[start + strip * kHalfStripRows + g] = to_bf16(args.swiglu(low, high));
  } else if (args.output == LinearOutput::kBf16) {
    Bf16* out = static_cast<Bf16*>(args.out) + start + strip * kStripRows + g;
    out[0] = to_bf16(low);
    out[kHalfStripRows] = to_bf16(high);
  } else {
    float* out = static_cast<float*>(args.out) + start + strip * kStripRows + g;
    out[0] = low;
    out[kHalfStripRows] = high;
  }
}

template <WeightFormat kFormat, int kStrips, int kGroups, int kDepth, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm) linear_reply_kernel(LinearArgs args) {
  extern __shared__ float4 warp_sums[];  // [kWarps][kStrips][kGroups][kWarpSize]
  const int lane = lane_index();
  const int first_strip = blockIdx.y * kStrips;
  const int first_row = blockIdx.x * kGroups * kRowsPerGroup;

  TileStream<kFormat, kStrips, kDepth, kWarps> stream(args.weights, first_strip, warp_index());
  const uint4* inputs[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int row = min(first_row + group * kRowsPerGroup + lane / 4, args.rows - 1);
    inputs[group] = reinterpret_cast<const uint4*>(args.input + row * args.weights.shape.columns) + lane % 4 * 2;
  }
  await_inputs();

  float sums[kStrips][kGroups][4] = {};
  stream.for_each([&](const auto& tiles, int tile) {
    uint4 values[kGroups][2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      values[group][0] = inputs[group][tile * 8];
      values[group][1] = inputs[group][tile * 8 + 1];
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const MmaLeft weights = tiles[strip].operand(step);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4& words = values[group][step / 2];
          mma(sums[strip][group], weights, word_of(words, step % 2 * 2), word_of(words, step % 2 * 2 + 1));
        }
      }
    }
  });

  constexpr int kParts = kStrips * kGroups;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const float (&own)[4] = sums[part / kGroups][part % kGroups];
    warp_sums[(warp_index() * kParts + part) * kWarpSize + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();

  for (int part = warp_index(); part < kParts; part += kWarps) {
    float4 total = warp_sums[part * kWarpSize + lane];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 next = warp_sums[(warp * kParts + part) * kWarpSize + lane];
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    const int strip = first_strip + part / kGroups;
    const int row = first_row + part % kGroups * kRowsPerGroup + lane % 4 * 2;
    const float low = sum_factor<kFormat>(args.weights, strip, 0);
    const float high = sum_factor<kFormat>(args.weights, strip, 1);
    if (row < args.rows) store_sums(args, row, strip, lane / 4, total.x * low, total.z * high);
    if (row + 1 < args.rows) store_sums(args, row + 1, strip, lane / 4, total.y * low, total.w * high);
  }
}

template <WeightFormat kFormat, int kStrips, int kGroups, int kDepth, int kBlocksPerSm>
void launch_shape(const Context& context, const LinearArgs& args) {
  const dim3 blocks(ceil_div(args.rows, kGroups * kRowsPerGroup), args.weights.shape.strips() / kStrips);
  launch(context, linear_reply_kernel<kFormat, kStrips, kGroups, kDepth, kBlocksPerSm>,
         {blocks, kWarps * kWarpSize, sizeof(float4) * kWarps * kStrips * kGroups * kWarpSize}, args);
}

}  // namespace

void linear_reply(const Context& context, const LinearArgs& args) {
  with_format(args.weights.shape.format, [&](auto format) {
    constexpr WeightFormat kFormat = decltype(format)::value;
    constexpr bool kWide = kFormat == WeightFormat::kBf16;
    // A matrix with too few strips to fill the GPU, the router's, makes up for it with more loads in flight.
    if (kWide && args.weights.shape.strips() * ceil_div(args.rows, kRowsPerGroup) <= context.multiprocessors) {
      return launch_shape<WeightFormat::kBf16, 1, 1, 6, 1>(context, args);
    }
    // With many rows a block takes more strips, or it would read more activations than weights.
    if (args.rows <= kRowsPerGroup) return launch_shape<kFormat, 1, 1, kWide ? 2 : 3, 4>(context, args);
    if (args.rows <= 2 * kRowsPerGroup) return launch_shape<kFormat, 2, 2, 2, 2>(context, args);
    launch_shape<kFormat, 2, 4, kWide ? 1 : 2, 2>(context, args);
  });
}

}  // namespace sluice::cuda
