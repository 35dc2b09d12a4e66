// The linear operation for decode, and the embedding's look-up, in ggml's types. The GEMV divides its work and orders
// its sums as matmul/gemv_block.cuh does.

#include "ops/cuda/ggml/operands.cuh"
#include "ops/cuda/matmul/gemv_block.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kGatherThreads = 128;

template <int kType, int kStrips, int kGroups>
__global__ void __launch_bounds__(kGemvWarps* kWarpSize, kGroups == 1 ? 4 : 2)
    ggml_gemv_kernel(LinearArgs args, bool beside) {
  using Operands = GgmlOperands<kType>;
  constexpr int kParts = kStrips * kGroups;
  __shared__ QuadExchange exchanges[kGemvWarps];
  extern __shared__ float4 warp_sums[];  // [kGemvWarps][kStrips][kGroups][kWarpSize]
  const int lane = lane_index();
  const int first_strip = blockIdx.y * kStrips;
  const int first_row = blockIdx.x * kGroups * kRowsPerGroup;

  // 1. Start loading weights, which need not wait for the previous kernel.
  GgmlStream<kType, kStrips, kGroups == 1 ? 2 : 1, kGemvWarps> stream(args.weights, first_strip, warp_index());
  const uint32_t* codebook = share_codebook<kType>();
  const uint2* inputs[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int row = min(first_row + group * kRowsPerGroup + lane / 4, args.out.rows - 1);
    inputs[group] = reinterpret_cast<const uint2*>(args.input.row(row)) + lane % 4;
  }
  // The input is complete even so, but this multiprocessor may have cached an older one.
  beside ? __threadfence() : pdl_wait_only();
  pdl_release();

  // 2. Multiply this warp's tiles.
  float sums[kStrips][kGroups][4] = {};
  stream.for_each([&](const auto& tiles, int tile) {
    uint2 values[kGroups][Operands::kScales][Operands::kCellsPerScale];
#pragma unroll
    for (int i = 0; i < kGroups * 4; ++i) {
      values[i / 4][i % 4 / Operands::kCellsPerScale][i % Operands::kCellsPerScale] =
          inputs[i / 4][tile * 16 + i % 4 * 4];
    }
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Operands operands;
      operands.decode(tiles[strip], codebook, exchanges[warp_index()]);
#pragma unroll
      for (int scale = 0; scale < Operands::kScales; ++scale) {
        const auto weights = operands.group(scale);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) weights.multiply(values[group][scale], sums[strip][group]);
      }
    }
  });

  // 3. Add the warps' sums in order, and store them.
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const float (&own)[4] = sums[part / kGroups][part % kGroups];
    warp_sums[(warp_index() * kParts + part) * kWarpSize + lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  for (int part = warp_index(); part < kParts; part += kGemvWarps) {
    float4 total = warp_sums[part * kWarpSize + lane];
#pragma unroll
    for (int warp = 1; warp < kGemvWarps; ++warp) {
      const float4 next = warp_sums[(warp * kParts + part) * kWarpSize + lane];
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    const int strip = first_strip + part / kGroups;
    const int row = first_row + part % kGroups * kRowsPerGroup + lane % 4 * 2;
    const float low = ggml_output_scale<kType>(args.weights, strip, 0);
    const float high = ggml_output_scale<kType>(args.weights, strip, 1);
    if (row < args.out.rows) store_sums(args, row, strip, lane / 4, total.x * low, total.z * high);
    if (row + 1 < args.out.rows) store_sums(args, row + 1, strip, lane / 4, total.y * low, total.w * high);
  }
  // The next kernel waits for this one alone.
  if (beside && blockIdx.x == 0 && blockIdx.y == 0) pdl_wait_only();
}

template <int kType, int kStrips, int kGroups>
void launch_blocks(const Context& context, const LinearArgs& args, bool beside) {
  const dim3 blocks(ceil_div(args.out.rows, kGroups * kRowsPerGroup), args.weights.shape.strips() / kStrips);
  launch(context, ggml_gemv_kernel<kType, kStrips, kGroups>,
         {blocks, kGemvWarps * kWarpSize, sizeof(float4) * kGemvWarps * kStrips * kGroups * kWarpSize}, args, beside);
}

// A thread for each cell.
template <int kType>
__global__ void __launch_bounds__(kGatherThreads) ggml_gather_kernel(GatherArgs args) {
  constexpr int kBias = ggml::code_bias(kType);
  constexpr int kCodebookStart = ggml::codebook_start(kType);
  pdl_wait();
  const int index = blockIdx.y * kGatherThreads + threadIdx.x;
  if (index * ggml::kCellColumns >= args.out.width) return;
  const int row = args.indices[blockIdx.x];
  const int lane = row % kHalfStripRows * 4 + index % 4;
  const std::byte* strip = args.ggml.data + row / kStripRows * ggml_strip_bytes<kType>(args.ggml.shape);
  GgmlTile<kType> tile;
  tile.load(strip + index / 16 * kSuperblockBytes<kType>, index / 4 % ggml::kSuperblockTiles, lane);
  const GgmlCell cell = tile.decode(lane, row / kHalfStripRows % 2, cells::kCodebooks + kCodebookStart);
  Bf16* out = args.out.row(blockIdx.x) + index * ggml::kCellColumns;
#pragma unroll
  for (int i = 0; i < ggml::kCellColumns; ++i) {
    const int code = static_cast<int>(cell.quads[i / 4] >> (i % 4 * 8) & 255) - kBias;
    out[i] = to_bf16(static_cast<float>(code) * cell.scale - (ggml::has_minimum(kType) ? cell.minimum : 0.0F));
  }
}

}  // namespace

void ggml_gemv(const Context& context, const LinearArgs& args, bool beside) {
  ggml::with_type(args.weights.shape.format, [&](auto type) {
    if (args.out.rows <= kRowsPerGroup) return launch_blocks<decltype(type)::value, 1, 1>(context, args, beside);
    launch_blocks<decltype(type)::value, 2, 2>(context, args, beside);
  });
}

void ggml_gather(const Context& context, const GatherArgs& args) {
  const dim3 blocks(args.out.rows, ceil_div(args.out.width, kGatherThreads * ggml::kCellColumns));
  ggml::with_type(args.ggml.shape.format, [&](auto type) {
    launch(context, ggml_gather_kernel<decltype(type)::value>, {blocks, kGatherThreads}, args);
  });
}

}  // namespace sluice::ops::cuda
