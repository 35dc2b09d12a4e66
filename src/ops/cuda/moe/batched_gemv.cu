// The GEMV of NVFP4 experts for a step of many rows. It has the bits of integer_gemv.cu, whose instructions bound it
// once an expert has several picks. Here the tensor cores make the blocks' dot products, and the weights pass through
// shared memory, which keeps more of them in flight. A warp takes a strip, for up to four picks of one expert.

#include "ops/cuda/moe/block_terms.cuh"

namespace sluice::ops::cuda {
namespace {

// With fewer rows, integer_gemv.cu is quicker, since it starts beside the shared expert.
constexpr int kFewestRows = 8;
constexpr int kWarps = kWidthMultiple / kStripRows;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPicks = kRowsPerExpertRead;
constexpr int kTileBlocks = kTileColumns / kNvfp4Block;
constexpr int kStageTiles = kExpertAccumulators / kTileBlocks;  // so a tile's place in a stage names its accumulators
constexpr int kStages = 3;
constexpr int kTileBytes = tile_bytes(WeightFormat::kNvfp4);
constexpr int kChunkBytes = sizeof(uint4);

// A tile's worth of a row, after step 1. An integer is 256 times its second byte plus its first, both signed.
struct alignas(16) InputTile {
  int8_t bytes[kTileBlocks][2][kNvfp4Block];
  struct alignas(8) {
    int32_t start;  // as in a QuantizedBlock
    float step;
  } blocks[kTileBlocks];
};

struct Stage {
  std::byte weights[kWarps][kStageTiles * kTileBytes];
  InputTile inputs[kPicks][kStageTiles];
};

struct Scratch {
  Scratch(BumpAllocator& allocator, int rows, int picks_per_row, int hidden_width, int inner_width)
      : inner(allocator.take<Bf16>(rows * picks_per_row * inner_width)),
        tiles(allocator.take<InputTile>(rows * std::max(hidden_width, picks_per_row * inner_width) / kTileColumns)) {}

  Bf16* inner;
  InputTile* tiles;  // of either matmul's input
};

__global__ void __launch_bounds__(kQuantizeThreads) quantize_kernel(ExpertMlpArgs args, int count, InputTile* tiles) {
  quantize_inputs(args, count, /*settled=*/false, [&](Bf16 value, int index, unsigned lanes) {
    const BlockQuantizer quantizer(__reduce_max_sync(lanes, value.bits & 0x7FFFU));
    const int32_t integer = quantizer.integer(value);
    const int32_t sum = __reduce_add_sync(lanes, integer);
    InputTile& tile = tiles[index / kTileColumns];
    const int block = index / kNvfp4Block % kTileBlocks;
    const int place = input_place(index % kNvfp4Block);
    tile.bytes[block][0][place] = static_cast<int8_t>(integer);
    tile.bytes[block][1][place] = static_cast<int8_t>((integer + 128) >> 8);
    if (place == 0) tile.blocks[block] = {__float_as_int(kRoundingShift) - kE2m1Offset * sum, quantizer.step()};
  });
}

// sums[16 x 8] += left[16 x 32] * right[32 x 8], in unsigned and signed bytes. The lanes' places are mma()'s, with four
// values to a word.
SLUICE_DEVICE void mma_bytes(int32_t (&sums)[4], const MmaLeft& left, uint32_t right_low, uint32_t right_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right_low),
        "r"(right_high));
}

using Sums = float[kPicks][kStageTiles][2];  // the last index is the half of the strip

// Steps 2 and 3. Columns 2t and 2t + 1 of the right operand have the two bytes of block t, and zeros against the other
// blocks' weights. So lane 4g + t gets the dot products of the blocks whose scales it holds.
template <int kCount>
SLUICE_DEVICE void accumulate_stage(const Stage& stage, Sums& sums) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
#pragma unroll
  for (int tile = 0; tile < kStageTiles; ++tile) {
    WeightTile<WeightFormat::kNvfp4> codes;
    codes.load<Memory::kShared>(stage.weights[warp_index()] + tile * kTileBytes, lane_index(), 0);
    const BlockWeights<WeightFormat::kNvfp4> low(codes, 0);
    const BlockWeights<WeightFormat::kNvfp4> high(codes, 1);
#pragma unroll
    for (int member = 0; member < kCount; ++member) {
      const InputTile& input = stage.inputs[member][tile];
      uint4 right{};
      if (t == g / 2) right = *reinterpret_cast<const uint4*>(input.bytes[t][g % 2]);
      const auto [start, step] = input.blocks[t];
      int32_t dots[] = {start, 0, start, 0};
      mma_bytes(dots, {low.quad(0), high.quad(0), low.quad(1), high.quad(1)}, right.x, right.y);
      mma_bytes(dots, {low.quad(2), high.quad(2), low.quad(3), high.quad(3)}, right.z, right.w);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float dot = __int_as_float(dots[2 * half] + 256 * dots[2 * half + 1]) - kRoundingShift;
        sums[member][tile][half] += dot * (codes.scale(half) * step);
      }
    }
  }
}

// Step 4. All four lanes of a row get the result.
SLUICE_DEVICE float fold(const float (&sums)[kStageTiles][2], int half) {
  float sum = (sums[0][half] + sums[2][half]) + (sums[1][half] + sums[3][half]);
  sum += __shfl_xor_sync(kWholeWarp, sum, 2);
  return sum + __shfl_xor_sync(kWholeWarp, sum, 1);
}

__global__ void __launch_bounds__(kThreads, 3)
    batched_gemv_kernel(ExpertMlpArgs args, bool gated, const InputTile* tiles, Bf16* out) {
  extern __shared__ __align__(16) std::byte stage_memory[];
  Stage* stages = reinterpret_cast<Stage*>(stage_memory);
  const PickGroup<kPicks> group = find_picks<kPicks>(args);
  if (group.count == 0 || group.slot == nullptr) {
    pdl_release();
    return pdl_wait_in_first_block();
  }
  const Matrix matrix{gated ? args.shape.gate_up : args.shape.down,
                      group.slot + (gated ? 0 : args.shape.down_offset())};
  const int tile_count = matrix.shape.tiles_per_strip();
  const int strip = blockIdx.x * kWarps + warp_index();
  const float scales[] = {output_scale<WeightFormat::kNvfp4>(matrix, strip, 0),
                          output_scale<WeightFormat::kNvfp4>(matrix, strip, 1)};

  // Past the end of a strip the inputs are zeros, which add nothing whatever weights are left in the stage.
  const std::byte* weights = matrix.data + strip * strip_bytes<WeightFormat::kNvfp4>(matrix.shape);
  const auto start_weights = [&](int first, Stage& stage) {
    const int bytes = min(tile_count - first, kStageTiles) * kTileBytes;
#pragma unroll
    for (int done = 0; done < kStageTiles * kTileBytes; done += kWarpLoadBytes) {
      const int place = done + lane_index() * kChunkBytes;
      if (place >= bytes) continue;
      start_streaming_copy(shared_address(stage.weights[warp_index()]) + place, weights + first * kTileBytes + place);
    }
  };
  constexpr int kTileChunks = sizeof(InputTile) / kChunkBytes;
  const int staged_member = threadIdx.x / (kStageTiles * kTileChunks);
  const int chunk = threadIdx.x % (kStageTiles * kTileChunks);
  const InputTile* inputs = tiles + group.pick(staged_member) / (gated ? args.picks_per_row : 1) * tile_count;
  const auto start_inputs = [&](int first, Stage& stage) {
    const bool real = first + chunk / kTileChunks < tile_count;
    if (staged_member < group.count && first < tile_count) {
      start_copy(shared_address(stage.inputs) + threadIdx.x * kChunkBytes,
                 reinterpret_cast<const uint4*>(inputs + first) + (real ? chunk : 0), real);
    }
    commit_copies();
  };
#pragma unroll
  for (int ahead = 0; ahead < kStages - 1; ++ahead) start_weights(ahead * kStageTiles, stages[ahead]);
  pdl_wait();
#pragma unroll
  for (int ahead = 0; ahead < kStages - 1; ++ahead) start_inputs(ahead * kStageTiles, stages[ahead]);

  Sums sums = {};
  for (int first = 0, own = 0; first < tile_count; first += kStageTiles, own = own + 1 == kStages ? 0 : own + 1) {
    await_copies<kStages - 2>();
    __syncthreads();
    Stage& spent = stages[own == 0 ? kStages - 1 : own - 1];
    start_weights(first + (kStages - 1) * kStageTiles, spent);
    start_inputs(first + (kStages - 1) * kStageTiles, spent);
    if (group.count == 1) accumulate_stage<1>(stages[own], sums);
    if (group.count == 2) accumulate_stage<2>(stages[own], sums);
    if (group.count == 3) accumulate_stage<3>(stages[own], sums);
    if (group.count == 4) accumulate_stage<4>(stages[own], sums);
  }

#pragma unroll
  for (int member = 0; member < kPicks; ++member) {
    const float low = fold(sums[member], 0) * scales[0];
    const float high = fold(sums[member], 1) * scales[1];
    if (member >= group.count || lane_index() % 4 != member) continue;
    const size_t first_row = size_t{1} * group.picks[member] * matrix.shape.rows + strip * kStripRows;
    if (gated) {
      out[first_row / 2 + lane_index() / 4] = to_bf16(args.swiglu(low, high));
    } else {
      out[first_row + lane_index() / 4] = to_bf16(low);
      out[first_row + kHalfStripRows + lane_index() / 4] = to_bf16(high);
    }
  }
}

void multiply_picks(const Context& context, const ExpertMlpArgs& args, bool gated, InputTile* tiles, Bf16* out) {
  const MatrixShape& shape = gated ? args.shape.gate_up : args.shape.down;
  const int picks = args.rows * args.picks_per_row;
  const int values = (gated ? args.rows : picks) * shape.columns;
  launch(context, quantize_kernel, quantize_shape(values), args, values, tiles);
  launch(context, batched_gemv_kernel, {dim3(shape.strips() / kWarps, picks), kThreads, kStages * sizeof(Stage)}, args,
         gated, tiles, out);
}

}  // namespace

size_t batched_expert_gemv_scratch(const OpLimits& limits) {
  return bytes_taken_by<Scratch>(limits.decode_rows, limits.picks_per_row, limits.hidden_width, limits.expert_width);
}

bool suits_batched_expert_gemv(const ExpertMlpArgs& args) {
  return args.rows >= kFewestRows && args.shape.is_nvfp4() && args.part == ExpertPart::kWhole && !args.is_adapted() &&
         args.divided == nullptr;
}

void batched_expert_gemv(const Context& context, ExpertMlpArgs args) {
  BumpAllocator allocator(context.scratch);
  const Scratch scratch(allocator, args.rows, args.picks_per_row, args.shape.hidden_width(), args.shape.inner_width());
  multiply_picks(context, args, /*gated=*/true, scratch.tiles, scratch.inner);
  args.input = scratch.inner;
  multiply_picks(context, args, /*gated=*/false, scratch.tiles, args.out);
}

}  // namespace sluice::ops::cuda
