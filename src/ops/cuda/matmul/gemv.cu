// The linear operation for decode. Weights go straight from memory to registers. On Hopper, prefetching them to L2, at
// once or a few tiles ahead, or passing them through shared memory makes a step 2 to 9% longer. Loading the inputs into
// L1 first is slower too, and so is staging them as the experts' GEMV does, or starting on the weights while attention
// runs.

#include "ops/cuda/matmul/gemv_block.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kLineBytes = 128;

template <typename Block, int kBlocksPerSm>
__global__ void __launch_bounds__(kGemvWarps* kWarpSize, kBlocksPerSm) gemv_kernel(LinearArgs args, bool beside) {
  // The input is complete even so, but this multiprocessor may have cached an older one. Later, the fence would wait
  // for the first weights.
  if (beside) __threadfence();
  // One multiprocessor cannot keep a whole strip in flight, and would queue for memory behind the matmul beside it.
  if (kBlocksPerSm == 1 && blockIdx.x == 0) {
    const size_t bytes = strip_bytes<Block::kFormat>(args.weights.shape);
    for (size_t line = threadIdx.x * kLineBytes; line < bytes; line += blockDim.x * kLineBytes) {
      prefetch_to_l2(args.weights.data + blockIdx.y * bytes + line);
    }
  }
  const NeighbouringRows rows{static_cast<int>(blockIdx.x) * Block::kGroups * kRowsPerGroup, args.out.rows - 1};
  multiply_gemv_block<Block>(args, args.weights, blockIdx.y * Block::kStrips, rows, [&] {
    if (!beside) pdl_wait_only();
    pdl_release();
  });
  if (beside) pdl_wait_in_first_block();
}

template <typename Block, int kBlocksPerSm>
void launch_blocks(const Context& context, const LinearArgs& args, bool beside) {
  const dim3 blocks(ceil_div(args.out.rows, Block::kGroups * kRowsPerGroup),
                    args.weights.shape.strips() / Block::kStrips);
  launch(context, gemv_kernel<Block, kBlocksPerSm>, {blocks, kGemvWarps * kWarpSize, Block::kSharedBytes}, args,
         beside);
}

template <WeightFormat kFormat>
void launch_format(const Context& context, const LinearArgs& args, bool beside) {
  using Tuning = WeightTile<kFormat>;
  // A matrix with too few strips to fill the GPU makes up for it with more loads in flight.
  if constexpr (Tuning::kSmallMatrixDepth > 0) {
    if (args.weights.shape.strips() * ceil_div(args.out.rows, kRowsPerGroup) <= context.multiprocessors) {
      return launch_blocks<GemvBlock<kFormat, 1, 1, Tuning::kSmallMatrixDepth>, 1>(context, args, beside);
    }
  }
  if (args.out.rows <= kRowsPerGroup) {
    // With four blocks on a multiprocessor, the attention's projections would leave a few for a slow second wave.
    if constexpr (Tuning::kFitsFiveBlocks) {
      if (ceil_div(args.weights.shape.strips(), context.multiprocessors) == 5) {
        return launch_blocks<GemvBlock<kFormat, 1, 1, 2>, 5>(context, args, beside);
      }
    }
    return with_trellis_bits<kFormat>(args.weights.shape, [&](auto bits) {
      launch_blocks<GemvBlock<kFormat, 1, 1, Tuning::kDepth, decltype(bits)::value>, Tuning::kBlocksPerSm>(
          context, args, beside);
    });
  }
  // With many rows a block takes more strips, or it would read more activations than weights.
  if (args.out.rows <= 2 * kRowsPerGroup) return launch_blocks<GemvBlock<kFormat, 2, 2, 2>, 2>(context, args, beside);
  launch_blocks<GemvBlock<kFormat, 2, 4, Tuning::kBatchDepth>, 2>(context, args, beside);
}

}  // namespace

void gemv(const Context& context, const LinearArgs& args, bool beside) {
  with_gemv_format(args.weights.shape.format,
                   [&](auto format) { launch_format<decltype(format)::value>(context, args, beside); });
}

}  // namespace sluice::ops::cuda
