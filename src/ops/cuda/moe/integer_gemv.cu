// The routed experts' GEMV, for decode. It follows the five steps of ops/expert_mlp.h, and so gives the CPU's bits. A
// thread block computes two strips for one pick, and for up to three later picks of the same expert, whose own blocks
// exit. Lane 4g + t of warp w holds accumulator 4w + t of its four weight rows.

#include "ops/cuda/matmul/gemv_block.cuh"
#include "ops/cuda/moe/block_terms.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kStrips = 2;
constexpr int kTileBlocks = kTileColumns / kNvfp4Block;
static_assert(kRowsPerExpertRead == kWarps, "one warp finishes each pick");
static_assert(kWarps * kTileBlocks == kExpertAccumulators, "each accumulator is in one lane");
static_assert(kStrips * kHalfStripRows == kNvfp4Block, "a thread block makes one block of the down GEMV's input");
static_assert(kStrips * kHalfStripRows == kDividedColumns && kStrips * kStripRows == kDividedRows);

struct Scratch {
  Scratch(BumpAllocator& allocator, int rows, int picks_per_row, int hidden_width, int inner_width)
      : input(allocator.take<QuantizedBlock>(rows * hidden_width / kNvfp4Block)),
        inner(allocator.take<QuantizedBlock>(rows * picks_per_row * inner_width / kNvfp4Block)) {}

  QuantizedBlock* input;
  QuantizedBlock* inner;
};

// Step 1, called by the 16 `lanes` that hold a block's values. `factor` is the input_factor() of their matmul.
SLUICE_DEVICE void store_quantized(Bf16 value, int column, unsigned lanes, float factor, QuantizedBlock& block) {
  const BlockQuantizer quantizer(__reduce_max_sync(lanes, value.bits & 0x7FFFU));
  const int32_t integer = quantizer.integer(value);
  const int32_t sum = __reduce_add_sync(lanes, integer);
  block.inputs[input_place(column)] =
      factor == 0 ? integer : __float_as_int(static_cast<float>(integer) * factor) >> 16;
  if (column == 0) {
    block.start = __float_as_int(kRoundingShift) - kE2m1Offset * sum;
    block.step = quantizer.step();
    block.total = static_cast<float>(sum);
    block.padding = 0;
  }
}

__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_kernel(ExpertMlpArgs args, int count, bool settled, float factor, QuantizedBlock* out) {
  quantize_inputs(args, count, settled, [&](Bf16 value, int index, unsigned lanes) {
    store_quantized(value, index % kNvfp4Block, lanes, factor, out[index / kNvfp4Block]);
  });
}

// A warp's inputs for one slot of its TileStream, in shared memory. They are copied as far ahead as the weights, since
// plain loads would cost a trip to L2 for each tile and pick.
template <int kPicks>
using StagedInputs = QuantizedBlock[kPicks][kTileBlocks];

// Steps 2 and 3 for one tile of each strip.
template <WeightFormat kFormat, int kPicks>
SLUICE_DEVICE void accumulate_tile(const WeightTile<kFormat> (&tiles)[kStrips], const StagedInputs<kPicks>& blocks,
                                   int count, float (&sums)[kPicks][2 * kStrips]) {
  const BlockWeights<kFormat> weights[2 * kStrips] = {{tiles[0], 0}, {tiles[0], 1}, {tiles[1], 0}, {tiles[1], 1}};
  // Weights stay in registers from pick to pick, and as floats only one strip's fit.
  constexpr int kRowsHeld = code_bits(kFormat) > 4 && kPicks > 1 ? 2 : 2 * kStrips;
#pragma unroll
  for (int first = 0; first < 2 * kStrips; first += kRowsHeld) {
#pragma unroll
    for (int member = 0; member < kPicks; ++member) {
      if (member >= count) break;
      const BlockInputs inputs(blocks[member][lane_index() % kTileBlocks]);
#pragma unroll
      for (int row = first; row < first + kRowsHeld; ++row) sums[member][row] += weights[row].term(inputs);
    }
  }
}

// Of the block's weight row that has this lane's number.
template <WeightFormat kFormat>
SLUICE_DEVICE float own_output_scale(const Matrix& matrix, int first_strip) {
  constexpr int kPerStrip = output_scales_per_strip(kFormat);
  const std::byte* scales = matrix.data + matrix.shape.strips() * strip_bytes<kFormat>(matrix.shape);
  const int index = (first_strip * kStripRows + lane_index()) * kPerStrip / kStripRows;
  return kPerStrip == 0 ? 1 : __ldcg(reinterpret_cast<const float*>(scales) + index);
}

// The tiles that a warp loads ahead, so that each format has about as many bytes in flight.
constexpr int depth_of(WeightFormat format) { return code_bits(format) <= 4 ? 3 : 16 / code_bits(format); }

// Without kAdapted there is no update. Only NVFP4 is worth such kernels of its own.
template <WeightFormat kFormat, bool kGated, int kPicks, bool kAdapted, int kBlocksPerSm = kPicks == 1 ? 6 : 4>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksPerSm)
    expert_gemv_kernel(ExpertMlpArgs args, Scratch scratch, size_t offset, float inner_factor, bool beside) {
  constexpr int kDepth = depth_of(kFormat);
  __shared__ union {
    StagedInputs<kPicks> inputs[kWarps][kDepth];
    Accumulators<kPicks> accumulators;
  } shared;
  const int lane = lane_index();
  if (beside) __threadfence();  // as in matmul/gemv.cu
  const PickGroup<kPicks> group = find_group<kPicks>(args, kGated);
  if (group.count == 0) {
    pdl_release();
    return pdl_wait_in_first_block();
  }
  const Matrix matrix{kGated ? args.shape.gate_up : args.shape.down, group.slot + offset};
  const int first_strip = blockIdx.x * kStrips;
  TileStream<kFormat, kStrips, kDepth, kWarps> stream(matrix, first_strip, warp_index());
  const float scale = own_output_scale<kFormat>(matrix, first_strip);

  // Lane 4m + t stages block t of each tile for the group's pick m.
  const int staged_pick = group.pick(lane / kTileBlocks);
  const int own_pick = group.pick(warp_index());
  const int input_row = kGated ? staged_pick / args.picks_per_row : staged_pick;
  const QuantizedBlock* blocks =
      (kGated ? scratch.input : scratch.inner) + input_row * (matrix.shape.columns / kNvfp4Block) + lane % kTileBlocks;
  if (!beside) pdl_wait_only();
  pdl_release();
  const bool adapted = kAdapted && args.update != nullptr;
  Bf16 update{};  // of this lane's weight row
  if (adapted) {
    const int block = (2 * own_pick + lane / kHalfStripRows % 2) * gridDim.x + blockIdx.x;
    update.bits =
        __ldcg(&args.update[block * kNvfp4Block + lane / kStripRows * kHalfStripRows + lane % kHalfStripRows].bits);
  }

  float sums[kPicks][2 * kStrips] = {};
  auto& staged = shared.inputs[warp_index()];
  const auto stage = [&](int tile, int slot) {
    if (lane < group.count * kTileBlocks && tile < matrix.shape.tiles_per_strip()) {
      const uint32_t to = shared_address(staged[slot]) + lane * sizeof(QuantizedBlock);
#pragma unroll
      for (int i = 0; i < sizeof(QuantizedBlock) / sizeof(uint4); ++i) {
        start_cached_copy(to + i * sizeof(uint4), reinterpret_cast<const uint4*>(blocks + tile * kTileBlocks) + i);
      }
    }
    commit_copies();
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) stage(warp_index() + slot * kWarps, slot);
  stream.for_each([&](const auto& tiles, int tile, int slot) {
    await_copies<kDepth - 1>();
    __syncwarp();
    accumulate_tile(tiles, staged[slot], group.count, sums);
    __syncwarp();
    stage(tile + kDepth * kWarps, slot);
  });
  __syncthreads();
  const float* own_accumulators = exchange_accumulators(sums, shared.accumulators);
  if (beside) pdl_wait_in_first_block();
  if (warp_index() >= group.count) return;

  // Steps 4 and 5, with a lane for each weight row.
  float sum = fold_accumulators(own_accumulators) * scale;
  if (adapted) sum += to_float(update);
  if constexpr (kGated) {
    constexpr unsigned kGateLanes = 0x00FF00FF;
    const float up = __shfl_down_sync(kWholeWarp, sum, kHalfStripRows);
    if (((kGateLanes >> lane) & 1) == 0) return;
    const Bf16 inner = to_bf16(args.swiglu(sum, up));
    const int column = lane / kStripRows * kHalfStripRows + lane % kHalfStripRows;
    const int block = own_pick * gridDim.x + blockIdx.x;
    if (args.part == ExpertPart::kGated || group.divided) {
      (group.divided ? args.inner : args.out)[block * kNvfp4Block + column] = inner;
    } else {
      store_quantized(inner, column, kGateLanes, inner_factor, scratch.inner[block]);
      if (adapted) args.inner[block * kNvfp4Block + column] = inner;
    }
  } else {
    args.out[own_pick * matrix.shape.rows + first_strip * kStripRows + lane] = to_bf16(sum);
  }
}

template <WeightFormat kFormat, bool kGated, bool kAdapted = kGated>
auto kernel_for(const ExpertMlpArgs& args) {
  if constexpr (kAdapted && kFormat == WeightFormat::kNvfp4) {
    if (!args.is_adapted()) return kernel_for<kFormat, kGated, false>(args);
  }
  // One row's 768 blocks must be one wave, or they take 60% longer. With six to an SM, Hopper has no room for them
  // beside a lane that waits for its misses. Seven spread less evenly, which costs 8%, and only NVFP4 fits them without
  // spilling.
  if constexpr (!kAdapted && kFormat == WeightFormat::kNvfp4) {
    if (args.rows == 1 && args.beside_lanes) return expert_gemv_kernel<kFormat, kGated, 1, false, 7>;
  }
  return args.rows == 1 ? expert_gemv_kernel<kFormat, kGated, 1, kAdapted>
                        : expert_gemv_kernel<kFormat, kGated, kRowsPerExpertRead, kAdapted>;
}

template <bool kGated>
void launch_gemv(const Context& context, const ExpertMlpArgs& args, const Scratch& scratch, bool beside) {
  const MatrixShape& shape = kGated ? args.shape.gate_up : args.shape.down;
  const size_t offset = !kGated && args.part == ExpertPart::kWhole ? args.shape.down_offset() : 0;  // within a slot
  with_format(shape.format, [&](auto format) {
    if constexpr (!is_rotated(decltype(format)::value)) {
      launch(context, kernel_for<decltype(format)::value, kGated>(args),
             {dim3(shape.strips() / kStrips, args.rows * args.picks_per_row), kWarps * kWarpSize}, args, scratch,
             offset, input_factor(args.shape.down.format), beside);
    }
  });
}

}  // namespace

size_t expert_gemv_scratch(const OpLimits& limits) {
  return bytes_taken_by<Scratch>(limits.decode_rows, limits.picks_per_row, limits.hidden_width, limits.expert_width);
}

void expert_gemv(const Context& context, const ExpertMlpArgs& args, bool settled) {
  BumpAllocator allocator(context.scratch);
  const Scratch scratch(allocator, args.rows, args.picks_per_row, args.shape.hidden_width(), args.shape.inner_width());
  const bool from_inner = args.part == ExpertPart::kDown;
  const int values =
      args.rows * (from_inner ? args.picks_per_row * args.shape.inner_width() : args.shape.hidden_width());
  launch(context, quantize_kernel, quantize_shape(values), args, values, settled,
         input_factor((from_inner ? args.shape.down : args.shape.gate_up).format),
         from_inner ? scratch.inner : scratch.input);
  if (!from_inner) launch_gemv<true>(context, args, scratch, settled);
  if (args.part != ExpertPart::kGated) launch_gemv<false>(context, args, scratch, false);
}

}  // namespace sluice::ops::cuda
