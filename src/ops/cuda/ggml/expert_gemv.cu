// The routed experts' GEMV in ggml's types, for decode. It follows the integer steps of ops/expert_mlp.h, and so gives
// the CPU's bits. As in moe/integer_gemv.cu, a thread block computes two strips for up to four
// picks of one expert, and lane 4g + t of warp w holds accumulator 4w + t of its four weight rows.
//
// It is bound by decoding the weights, so int8 tensor cores in place of dp2a do not pay, and nor does repeating a
// codebook in shared memory against bank conflicts.

#include <algorithm>

#include "ops/cuda/ggml/stream.cuh"
#include "ops/cuda/moe/pick_group.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kWarps = kExpertAccumulators / 4;
constexpr int kStrips = 2;
static_assert(kStrips * kHalfStripRows == kDividedColumns && kStrips * kStripRows == kDividedRows);
constexpr int kHelperThreads = 256;
static_assert(kRowsPerExpertRead == kWarps, "one warp finishes each pick");
static_assert(kStrips * kHalfStripRows == ggml::kCellColumns, "a thread block makes one cell of the down GEMV's input");
static_assert(kStrips * kHalfStripRows == kDividedColumns);

struct alignas(16) QuantizedCell {
  int16_t integers[ggml::kCellColumns];
  int32_t total;
  float step;
  float float_total;
  float padding;  // which is written too, since whole cells are copied
};

constexpr int kSuperblockInputs = kSuperblockColumns / ggml::kCellColumns;
constexpr int kInputBytes = kSuperblockInputs * sizeof(QuantizedCell);

struct Scratch {
  Scratch(BumpAllocator& allocator, int rows, int picks_per_row, int hidden_width, int inner_width, int experts)
      : input(allocator.take<QuantizedCell>(rows * hidden_width / ggml::kCellColumns)),
        inner(allocator.take<QuantizedCell>(rows * picks_per_row * inner_width / ggml::kCellColumns)),
        inner_values(allocator.take<Bf16>(rows * picks_per_row * inner_width)),
        down_slots(allocator.take<const std::byte*>(experts)),
        rest(allocator.take<std::byte>(1)) {}

  QuantizedCell* input;
  QuantizedCell* inner;
  // These are for an expert whose other matrix is NVFP4.
  Bf16* inner_values;
  const std::byte** down_slots;
  std::byte* rest;
};

// One of an expert's two matmuls.
struct Stage {
  MatrixShape shape;
  size_t offset;  // within a slot
  bool gated;
  const QuantizedCell* inputs;
  Bf16* out;
  QuantizedCell* quantized_out;  // of a gated stage, which may have either or both
  bool beside = false;           // it need not wait for the previous kernel
};

// Step 1, called by the 16 `lanes` that hold a cell's values.
SLUICE_DEVICE void store_quantized(Bf16 value, int column, unsigned lanes, QuantizedCell& cell) {
  const BlockQuantizer quantizer = ggml_quantizer(__reduce_max_sync(lanes, value.bits & 0x7FFFU));
  const int32_t integer = quantizer.integer(value);
  const int32_t total = __reduce_add_sync(lanes, integer);
  cell.integers[column] = static_cast<int16_t>(integer);
  if (column != 0) return;
  cell.total = total;
  cell.float_total = static_cast<float>(total);
  cell.step = 2 * quantizer.step();
  cell.padding = 0;
}

__global__ void __launch_bounds__(kQuantizeThreads)
    quantize_kernel(ExpertMlpArgs args, int count, bool settled, QuantizedCell* out) {
  quantize_inputs(args, count, settled, [&](Bf16 value, int index, unsigned lanes) {
    store_quantized(value, index % ggml::kCellColumns, lanes, out[index / ggml::kCellColumns]);
  });
}

__global__ void __launch_bounds__(kHelperThreads)
    find_down_matrices_kernel(const std::byte* const* slots, int experts, size_t offset, const std::byte** out) {
  pdl_wait();
  for (int expert = threadIdx.x; expert < experts; expert += kHelperThreads) {
    const std::byte* slot = read_slot(slots, expert);
    out[expert] = slot == nullptr ? nullptr : slot + offset;
  }
}

// Steps 2 and 3 for one tile of each strip. `inputs` point at this lane's cell of the first pick's tile 0.
template <int kType, int kPicks>
SLUICE_DEVICE void accumulate_tile(const GgmlTile<kType> (&tiles)[kStrips], int tile, GgmlCodebook codebook,
                                   const QuantizedCell* inputs, int count, float (&sums)[kPicks][2 * kStrips]) {
  constexpr int kBias = ggml::code_bias(kType);
  constexpr bool kHasMinimum = ggml::has_minimum(kType);
  GgmlCell<kType> weights[2 * kStrips];
#pragma unroll
  for (int row = 0; row < 2 * kStrips; ++row) weights[row] = tiles[row / 2].decode(lane_index(), row % 2, codebook);
#pragma unroll
  for (int member = 0; member < kPicks; ++member) {
    if (member >= count) break;
    const auto* cell = reinterpret_cast<const uint4*>(inputs + member * kSuperblockInputs + tile * 4);
    const uint4 low = cell[0];
    const uint4 high = cell[1];
    const uint4 rest = cell[2];
    const float step = __uint_as_float(rest.y);
#pragma unroll
    for (int row = 0; row < 2 * kStrips; ++row) {
      int32_t dot = dot_four(low.x, low.y, weights[row].quads[0], -kBias * static_cast<int32_t>(rest.x));
      dot = dot_four(low.z, low.w, weights[row].quads[1], dot);
      dot = dot_four(high.x, high.y, weights[row].quads[2], dot);
      dot = dot_four(high.z, high.w, weights[row].quads[3], dot);
      sums[member][row] += __int2float_rn(dot) * (weights[row].scale() * step);
      if (kHasMinimum) sums[member][row] -= __uint_as_float(rest.z) * (weights[row].minimum() * step);
    }
  }
}

template <int kTypeOfBlock, int kPicksOfBlock>
struct ExpertBlock {
  static constexpr int kType = kTypeOfBlock;
  static constexpr int kPicks = kPicksOfBlock;
  // The types of fewer than four bits need more warps, and have the registers for them.
  static constexpr int kPerSm = kPicks == 1 && kSuperblockBytes<kType> < kStripRows * kSuperblockColumns / 2 ? 6 : 4;
  using Codebook = SharedCodebook<kType>;
  using Stream = SuperblockStream<kType, kStrips, kWarps, kPicks * kInputBytes, 2>;
  // The accumulators take the place of the others at the end.
  static constexpr size_t kSharedBytes =
      std::max<size_t>(Codebook::kBytes + Stream::kSharedBytes, sizeof(Accumulators<kPicks>));
};

template <typename Block>
__global__ void __launch_bounds__(kWarps* kWarpSize, Block::kPerSm)
    ggml_expert_kernel(ExpertMlpArgs args, Stage stage) {
  constexpr int kType = Block::kType;
  constexpr int kPicks = Block::kPicks;
  extern __shared__ __align__(16) std::byte shared[];
  const int lane = lane_index();
  if (stage.beside) __threadfence();  // as in matmul/gemv.cu
  const PickGroup<kPicks> group = find_group<kPicks>(args, stage.gated);
  if (group.count == 0) {
    pdl_release();
    return pdl_wait_in_first_block();
  }
  const Matrix matrix{stage.shape, group.slot + stage.offset};
  const int first_strip = blockIdx.x * kStrips;
  typename Block::Stream stream(matrix, first_strip, shared + Block::Codebook::kBytes);
  const float scale = ggml_output_scale<kType>(matrix, first_strip + lane / kStripRows, lane / kHalfStripRows % 2);
  const GgmlCodebook codebook = Block::Codebook::template fill<kWarps * kWarpSize>(shared);

  int first_cells[kPicks];
  const int own_pick = group.pick(warp_index());
#pragma unroll
  for (int member = 0; member < kPicks; ++member) {
    const int input_row = stage.gated ? group.picks[member] / args.picks_per_row : group.picks[member];
    first_cells[member] = input_row * (matrix.shape.columns / ggml::kCellColumns);
  }
  if (!stage.beside) pdl_wait_only();
  pdl_release();

  float sums[kPicks][2 * kStrips] = {};
  const auto copy_inputs = [&](uint32_t to, int superblock) {
#pragma unroll
    for (int member = 0; member < kPicks; ++member) {
      if (member >= group.count) break;
      const QuantizedCell* from = stage.inputs + (first_cells[member] + superblock * kSuperblockInputs);
      start_warp_copy<kInputBytes, true>(to + member * kInputBytes,
                                         reinterpret_cast<const std::byte*>(from) + lane * 16);
    }
  };
  stream.template for_each<1>(copy_inputs, [&](const auto& tiles, const std::byte* staged, int tile, bool /*real*/) {
    const auto* inputs = reinterpret_cast<const QuantizedCell*>(staged) + lane % 4;
    accumulate_tile<kType>(tiles, tile, codebook, inputs, group.count, sums);
  });
  __syncthreads();
  const float* accumulators = exchange_accumulators(sums, *reinterpret_cast<Accumulators<kPicks>*>(shared));
  if (stage.beside) pdl_wait_in_first_block();
  if (warp_index() >= group.count) return;

  // Steps 4 and 5, with a lane for each weight row.
  float sum = fold_accumulators(accumulators) * scale;
  if (!stage.gated) {
    stage.out[own_pick * matrix.shape.rows + first_strip * kStripRows + lane] = to_bf16(sum);
    return;
  }
  constexpr unsigned kGateLanes = 0x00FF00FF;
  const int column = lane / kStripRows * kHalfStripRows + lane % kHalfStripRows;
  if (args.update != nullptr) {
    const int updated_cell = (2 * own_pick + lane / kHalfStripRows % 2) * gridDim.x + blockIdx.x;
    sum += to_float(Bf16{__ldcg(&args.update[updated_cell * ggml::kCellColumns + column].bits)});
  }
  const float up = __shfl_down_sync(kWholeWarp, sum, kHalfStripRows);
  if (((kGateLanes >> lane) & 1) == 0) return;
  const Bf16 inner = to_bf16(args.swiglu(sum, up));
  const int cell = own_pick * gridDim.x + blockIdx.x;
  if (Bf16* out = group.divided ? args.inner : stage.out) out[cell * ggml::kCellColumns + column] = inner;
  if (stage.quantized_out != nullptr) store_quantized(inner, column, kGateLanes, stage.quantized_out[cell]);
}

template <typename Block>
void launch_blocks(const Context& context, const ExpertMlpArgs& args, const Stage& stage) {
  const dim3 blocks(stage.shape.strips() / kStrips, args.rows * args.picks_per_row);
  launch(context, ggml_expert_kernel<Block>, {blocks, kWarps * kWarpSize, Block::kSharedBytes}, args, stage);
}

void launch_stage(const Context& context, const ExpertMlpArgs& args, const Stage& stage) {
  ggml::with_type(stage.shape.format, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    if (args.rows == 1) return launch_blocks<ExpertBlock<kType, 1>>(context, args, stage);
    launch_blocks<ExpertBlock<kType, kRowsPerExpertRead>>(context, args, stage);
  });
}

void quantize(const Context& context, const ExpertMlpArgs& args, int count, bool settled, QuantizedCell* out) {
  launch(context, quantize_kernel, quantize_shape(count), args, count, settled, out);
}

// One matmul alone, from bf16 values to bf16 values.
void run_part(const Context& context, const ExpertMlpArgs& args, const Scratch& scratch, bool settled = false) {
  const bool gated = args.part == ExpertPart::kGated;
  const MatrixShape& shape = gated ? args.shape.gate_up : args.shape.down;
  if (!is_ggml(shape.format)) {
    Context rest = context;
    rest.scratch = scratch.rest;
    return expert_gemv(rest, args, settled);
  }
  QuantizedCell* inputs = gated ? scratch.input : scratch.inner;
  quantize(context, args, args.rows * (gated ? 1 : args.picks_per_row) * shape.columns, settled, inputs);
  launch_stage(context, args, {shape, 0, gated, inputs, args.out, nullptr});
}

}  // namespace

size_t ggml_expert_gemv_scratch(const OpLimits& limits) {
  return expert_gemv_scratch(limits) + bytes_taken_by<Scratch>(limits.decode_rows, limits.picks_per_row,
                                                               limits.hidden_width, limits.expert_width,
                                                               kMaxExperts + 1);
}

void ggml_expert_gemv(const Context& context, const ExpertMlpArgs& args, bool settled) {
  const ExpertShape& shape = args.shape;
  BumpAllocator allocator(context.scratch);
  const Scratch scratch(allocator, args.rows, args.picks_per_row, shape.hidden_width(), shape.inner_width(),
                        args.experts);
  if (args.part != ExpertPart::kWhole) return run_part(context, args, scratch, settled);
  Bf16* kept_inner = args.is_adapted() ? args.inner : nullptr;
  if (is_ggml(shape.gate_up.format) && is_ggml(shape.down.format)) {
    quantize(context, args, args.rows * shape.hidden_width(), settled, scratch.input);
    launch_stage(context, args, {shape.gate_up, 0, true, scratch.input, kept_inner, scratch.inner, settled});
    return launch_stage(context, args, {shape.down, shape.down_offset(), false, scratch.inner, args.out, nullptr});
  }
  launch(context, find_down_matrices_kernel, {1, kHelperThreads}, args.slots, args.experts, shape.down_offset(),
         scratch.down_slots);
  ExpertMlpArgs gated = args;
  gated.part = ExpertPart::kGated;
  gated.out = args.is_adapted() ? kept_inner : scratch.inner_values;
  run_part(context, gated, scratch);
  ExpertMlpArgs down = args;
  down.part = ExpertPart::kDown;
  down.input = gated.out;
  down.slots = scratch.down_slots;
  run_part(context, down, scratch);
}

}  // namespace sluice::ops::cuda
