// Hopper's GEMM for ggml's types, with the blocks and the roles of hopper/gemm.cu.
//
// A code times its cell's integer scale fits an fp16 exactly, or two of them. So wgmma sums a whole superblock of a
// strip, and only then does `d` multiply the result. One more wgmma meets the integer minimums with the totals of the
// cells' inputs, and `m` multiplies that. A first kernel makes the inputs fp16: it scales each row by a power of two,
// which keeps exactly every value within 2^26 of the row's largest.

#include <algorithm>
#include <bit>

#include "ops/cuda/ggml/tile.cuh"
#include "ops/cuda/hopper/ptx.cuh"
#include "ops/cuda/matmul/gemm_block.cuh"
#include "ops/cuda/reduce.cuh"

namespace sluice::ops::cuda {
namespace {

using ggml::kSuperblockTiles;

constexpr int kConsumerThreads = kGemmWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + kWarpgroupWarps * kWarpSize;
constexpr int kProducerRegisters = 24;
constexpr int kConsumerRegisters = 240;
constexpr int kBlockStrips = kGemmWarps * kStripsPerWarp;
constexpr int kInputBytes = kGemmRows * kRowBytes;  // of a tile
constexpr int kTotalsRowBytes = 32;                 // the 16 fp16s of one wgmma
constexpr int kMostTotalsSteps = 2;
constexpr int kSharedBytes = 224 * 1024;
constexpr int kPrepareWarps = 4;
constexpr int kLargestInputExponent = 9;  // a total of 32 inputs then fits an fp16
constexpr int kOperandExponent = -16;     // of the weights' fp16s, where their integers are 1
static_assert(registers_fit(kGemmWarps, kConsumerRegisters, kProducerRegisters), "an SM has too few registers");

// A total is two fp16s that add up to it. The two lanes of a pair of cells take one each, and a lone cell takes two
// steps.
constexpr int totals_steps(int type) { return ggml::has_minimum(type) ? 2 / ggml::cells_per_scale(type) : 0; }

// The inputs in scratch. Each block has room for only as many rows as it has, and its rows are swizzled.
struct Prepared {
  std::byte* inputs;  // [block][tile][row][kRowBytes]
  std::byte* totals;  // [block][superblock][step][row][kTotalsRowBytes]
  float* factors;     // [row]: what undoes its scaling
  int totals_steps;
  int lane_pairs;  // neighbouring pairs of columns that a lane of the weights holds

  SLUICE_DEVICE std::byte* inputs_of(const GemmBlock& block, int tile) const {
    const size_t tiles = block.matrix.shape.tiles_per_strip();
    return inputs + (block.first * tiles + tile * block.count) * kRowBytes;
  }
  SLUICE_DEVICE std::byte* totals_of(const GemmBlock& block, int superblock, int step) const {
    const size_t steps = block.matrix.shape.columns / kSuperblockColumns * totals_steps;
    return totals + (block.first * steps + (superblock * totals_steps + step) * block.count) * kTotalsRowBytes;
  }
};

constexpr uint32_t f16_power_of_two_pair(int exponent) { return (15 + exponent) * 0x04000400U; }
constexpr uint32_t kNegated = 0x80008000;

// Lane 8 * tile + c has pair c of each of the tile's cells. In the totals' wgmma, the weights' lane t holds places 2t
// and 2t + 1 of each half, for the four tiles.
SLUICE_DEVICE void store_totals(const Prepared& prepared, const GemmBlock& block, int superblock, float (&totals)[4]) {
  const int row = blockIdx.x;
  const int tile = lane_index() / 8;
  const int t = lane_index() % 4;
  const int step = lane_index() / 4 % 2;
#pragma unroll
  for (float& total : totals) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) total += __shfl_xor_sync(kWholeWarp, total, distance);
  }
  const float even = t < 2 ? totals[0] : totals[2];
  const float odd = t < 2 ? totals[1] : totals[3];
  const bool paired = prepared.totals_steps == 1;
  const float total = paired ? even + odd : t % 2 == 0 ? even : odd;
  const __half leading = __float2half_rn(total);
  if (step >= prepared.totals_steps) return;
  std::byte* half = prepared.totals_of(block, superblock, step) + row * kTotalsRowBytes + (tile / 2 ^ row / 4 % 2) * 16;
  reinterpret_cast<__half*>(half)[2 * t + tile % 2] =
      (paired ? t % 2 : step) == 0 ? leading : __float2half_rn(total - __half2float(leading));
}

// A thread block takes a row, and a warp a superblock of it at a time. The row is read twice, and stays in L1
// meanwhile.
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize)
    prepare_kernel(LinearArgs args, GroupedRows grouped, Prepared prepared) {
  pdl_wait();
  const GemmBlock block(args, grouped, 0, blockIdx.y);
  const int row = blockIdx.x;
  if (row >= block.count) return;
  const int columns = args.weights.shape.columns;
  const Bf16* from = args.input.row(block.input_row(row));

  uint32_t magnitudes = 0;
#pragma unroll 4
  for (int chunk = threadIdx.x; chunk < columns / 8; chunk += kPrepareWarps * kWarpSize) {
    const uint4 words = reinterpret_cast<const uint4*>(from)[chunk];
#pragma unroll
    for (int i = 0; i < 4; ++i) magnitudes = __vmaxu2(magnitudes, word_of(words, i) & 0x7FFF7FFF);
  }
  const int largest = block_reduce(max(magnitudes >> 16, magnitudes & 0xFFFF), Larger{}) >> 7;
  const int shift = min(127 + kLargestInputExponent - largest, 126);
  const float scale = __int_as_float((127 + shift) << 23);
  if (threadIdx.x == 0) prepared.factors[block.first + row] = __int_as_float((127 - shift) << 23);

  // Chunk c of a tile has the c-th pair that each of the weights' lanes holds.
  const int tile = lane_index() / 8;
  const int chunk = lane_index() % 8;
#pragma unroll 2
  for (int superblock = warp_index(); superblock < columns / kSuperblockColumns; superblock += kPrepareWarps) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(from + superblock * kSuperblockColumns + tile * kTileColumns);
    alignas(16) __half2 halves[4];
    float totals[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
      const uint32_t pair = pairs[chunk + (t + chunk / prepared.lane_pairs * 3) * prepared.lane_pairs];
      halves[t] = __floats2half2_rn(low_bf16(pair) * scale, high_bf16(pair) * scale);
      totals[t] = __low2float(halves[t]) + __high2float(halves[t]);
    }
    std::byte* to = prepared.inputs_of(block, superblock * kSuperblockTiles + tile) + row * kRowBytes;
    reinterpret_cast<uint4*>(to)[chunk ^ row % 8] = *reinterpret_cast<const uint4*>(halves);
    if (prepared.totals_steps > 0) store_totals(prepared, block, superblock, totals);
  }
}

// Stages in shared memory. Their users count them from the kernel's start, so a count says where a stage is, and its
// barriers' phase. An arrival orders only its own thread's reads, so all of a warp's lanes release a stage that they
// read themselves. One that only wgmma reads needs one lane, which is a tenth quicker.
template <int kStages, int kStageBytes, int kOffset, int kReleasingLanes>
struct Ring {
  SLUICE_DEVICE void init(int producers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(kGemmWarps * kReleasingLanes);
    }
  }
  static SLUICE_DEVICE int offset(uint32_t count) { return kOffset + count % kStages * kStageBytes; }
  SLUICE_DEVICE void fill(uint32_t count, std::byte* shared, const std::byte* from, int bytes) {
    empty[count % kStages].await(count / kStages % 2 ^ 1);
    full[count % kStages].arrive_expecting(bytes);
    full[count % kStages].start_bulk_copy(shared + offset(count), from, bytes);
  }
  SLUICE_DEVICE void await(uint32_t count) { full[count % kStages].await(count / kStages % 2); }
  SLUICE_DEVICE void release(uint32_t count) {
    if (lane_index() < kReleasingLanes) empty[count % kStages].arrive();
  }

  PhaseBarrier full[kStages];
  PhaseBarrier empty[kStages];
};

// A stage of the weights has a superblock of each strip, after the totals of that superblock's inputs.
template <int kType>
struct Rings {
  static constexpr int kTotalsSteps = totals_steps(kType);
  static constexpr int kTotalsBytes = kTotalsSteps * kGemmRows * kTotalsRowBytes;
  static constexpr int kWeightBytes = kTotalsBytes + kBlockStrips * kSuperblockBytes<kType>;
  static constexpr int kRoom = kSharedBytes - SharedCodebook<kType>::kBytes;
  static constexpr int kInputStages =
      kRoom - 2 * kWeightBytes >= 8 * kInputBytes ? 8 : (kRoom - 2 * kWeightBytes) / kInputBytes;
  static constexpr int kWeightStages = kRoom - kInputStages * kInputBytes >= 4 * kWeightBytes ? 4 : 2;
  static_assert(kWeightBytes % (8 * kTotalsRowBytes) == 0, "the totals start where their swizzle does");

  Ring<kInputStages, kInputBytes, 0, 1> inputs;
  Ring<kWeightStages, kWeightBytes, kInputStages * kInputBytes, kWarpSize> weights;
  static constexpr int kCodebookOffset = kInputStages * kInputBytes + kWeightStages * kWeightBytes;
  static_assert(kCodebookOffset <= kRoom, "the stages fit");
};

// As describe_swizzled_rows(), for rows of 32 bytes, whose two chunks are swapped in rows 4 to 7 of each eight.
SLUICE_DEVICE uint64_t describe_totals(const std::byte* rows) {
  return (shared_address(rows) & 0x3FFFF) >> 4 | uint64_t{1} << 16 | uint64_t{256 >> 4} << 32 | uint64_t{3} << 62;
}

// Two small signed integers, each 128 too large, as fp16s.
SLUICE_DEVICE uint32_t as_f16_pair(uint32_t biased) {
  return multiply_add_f16(biased + 0x64006400, f16_power_of_two_pair(0), 0xE480E480);  // 1024 + n, less 1152
}

// A byte, read as an fp16, stands for its value times 2^-24.
SLUICE_DEVICE uint32_t byte_pair(uint32_t quad, int index) {
  return permute_bytes(quad, 0, index == 0 ? 0x4140 : 0x4342);
}
constexpr uint32_t kByteFactor = f16_power_of_two_pair(24 + kOperandExponent);
constexpr float kOperandUnit = 1 << -kOperandExponent;

// The weights of a cell as fp16 operands.
template <int kType>
struct CellOperands {
  // The products of Q6_K and IQ4_XS have too many bits, so a term takes four bits of the scale.
  static constexpr int kTerms = kType == ggml::kQ6K || kType == ggml::kIq4Xs ? 2 : 1;

  SLUICE_DEVICE explicit CellOperands(const GgmlCell<kType>& cell) {
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) pin(quads[quad] = cell.quads[quad]);
    pin(biased_scale = cell.integer_scale + 128);
  }

  SLUICE_DEVICE uint32_t pair(int quad, int index, int term) const {
    constexpr unsigned kBias = ggml::code_bias(kType);
    constexpr uint32_t kLessBias = kNegated | f16_power_of_two_pair(std::countr_zero(kBias) + kOperandExponent);
    const uint32_t part = kTerms == 1 ? biased_scale : term == 0 ? biased_scale & 0xF0 : (biased_scale & 15) | 128;
    const uint32_t scale = as_f16_pair(part * 0x00010001);
    return multiply_add_f16(byte_pair(quads[quad], index), multiply_add_f16(scale, kByteFactor, kNegated),
                            kBias == 0 ? kNegated : multiply_add_f16(scale, kLessBias, kNegated));
  }

  uint32_t quads[4];
  uint32_t biased_scale;
};

using StripSums = float[kGemmRows / 8][4];

// Waits for the wgmmas, and moves their sums over with a factor for each half.
template <int kRows>
SLUICE_DEVICE void promote(StripSums& partial, float low, float high, StripSums& sums) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kRows / 2; ++i) {
    float& value = partial[i / 4][i % 4];
    pin(value);
    sums[i / 4][i % 4] = __fmaf_rn(value, i % 4 < 2 ? low : high, sums[i / 4][i % 4]);
  }
}

template <int kType>
SLUICE_DEVICE const std::byte* superblock_in(const std::byte* stage, int strip) {
  return stage + Rings<kType>::kTotalsBytes + (warp_index() * kStripsPerWarp + strip) * kSuperblockBytes<kType>;
}

// Q8_0 has a `d` for each 32 columns, which two wgmmas sum. Lane 4g + t takes eight of them, half a cell.
template <int kRows>
SLUICE_DEVICE void multiply_q8_superblock(Rings<ggml::kQ80>& rings, const std::byte* shared, uint32_t count, int strip,
                                          StripSums& sums) {
  constexpr int kCodesOffset = ggml::plane_offset(ggml::kQ80, 1);
  constexpr int kPlaneBytes = ggml::plane_bytes(ggml::kCell32);
  constexpr uint32_t kLessBias = kNegated | f16_power_of_two_pair(7 + kOperandExponent);
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const std::byte* superblock = superblock_in<ggml::kQ80>(shared + rings.weights.offset(count), strip);
  const auto* scales = reinterpret_cast<const __half2*>(superblock) + 2 * g;
  const std::byte* codes = superblock + kCodesOffset + t % 2 * 2 * kPlaneBytes + (4 * g + t / 2) * sizeof(uint2);
  const auto operand_of = [&](int group, int step) {
    const uint2 quads =
        reinterpret_cast<const uint2*>(codes + step * kPlaneBytes)[group / 2 * kWarpSize + group % 2 * 2];
    MmaLeft operand = operand_from([&](int half, int pair) {
      return multiply_add_f16(byte_pair(half == 0 ? quads.x : quads.y, pair), kByteFactor, kLessBias);
    });
    for (uint32_t& pair : operand.pairs) pin(pair);
    return operand;
  };

  MmaLeft next[2] = {operand_of(0, 0), operand_of(0, 1)};
#pragma unroll
  for (int group = 0; group < 2 * kSuperblockTiles; ++group) {
    const uint32_t input_count = count * kSuperblockTiles + group / 2;
    if (strip == 0 && group % 2 == 0) rings.inputs.await(input_count);
    const uint64_t inputs = describe_swizzled_rows(shared + rings.inputs.offset(input_count)) + group % 2 * 4;
    StripSums partial;
    wgmma_fence();
    wgmma<kRows, true, false>(partial, next[0], inputs);
    wgmma<kRows, true>(partial, next[1], inputs + 2);
    wgmma_commit();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (group + 1 < 2 * kSuperblockTiles) next[step] = operand_of(group + 1, step);
    }
    const float2 d = __half22float2(scales[group / 2 * 2 * kHalfStripRows + group % 2]);
    promote<kRows>(partial, d.x * kOperandUnit, d.y * kOperandUnit, sums);
    if (strip == kStripsPerWarp - 1 && group % 2 == 1) rings.inputs.release(input_count);
  }
}

// `count` is that of the superblock. The last strip hands the inputs' stages back.
template <int kType, int kRows>
SLUICE_DEVICE void multiply_superblock(Rings<kType>& rings, const std::byte* shared, GgmlCodebook codebook,
                                       uint32_t count, int strip, StripSums& sums) {
  using Operands = CellOperands<kType>;
  const std::byte* stage = shared + rings.weights.offset(count);
  const std::byte* superblock = superblock_in<kType>(stage, strip);
  const auto cell_of = [&](int tile, int half) {
    GgmlTile<kType> packed;
    packed.template load<Memory::kShared>(superblock, tile, lane_index());
    return packed.decode(lane_index(), half, codebook);
  };
  const bool is_last = strip == kStripsPerWarp - 1;

  // 1. Multiply the codes. Each tile is decoded while the MMAs of the one before it run.
  StripSums partial;
#pragma unroll
  for (int tile = 0; tile < kSuperblockTiles; ++tile) {
    const uint32_t input_count = count * kSuperblockTiles + tile;
    if (kType == ggml::kIq1M) wgmma_wait<0>();  // its decoding needs the operands' registers
    const Operands cells[2] = {Operands(cell_of(tile, 0)), Operands(cell_of(tile, 1))};
    if (strip == 0) rings.inputs.await(input_count);
    const uint64_t inputs = describe_swizzled_rows(shared + rings.inputs.offset(input_count));
#pragma unroll
    for (int term = 0; term < Operands::kTerms; ++term) {
      if (tile + term > 0) wgmma_wait<0>();  // there are registers for one tile's operands
      if (is_last && tile > 0 && term == 0) rings.inputs.release(input_count - 1);
      MmaLeft weights[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        weights[step] = operand_from([&](int half, int pair) { return cells[half].pair(step, pair, term); });
        for (uint32_t& pair : weights[step].pairs) pin(pair);
      }
      wgmma_fence();
      tile + term == 0 ? wgmma<kRows, true, false>(partial, weights[0], inputs)
                       : wgmma<kRows, true>(partial, weights[0], inputs);
#pragma unroll
      for (int step = 1; step < 4; ++step) wgmma<kRows, true>(partial, weights[step], inputs + step * 2);
      wgmma_commit();
    }
  }
  MmaLeft minimums = operand_from([&](int half, int pair) {
    return as_f16_pair((cell_of(2 * pair, half).integer_minimum | cell_of(2 * pair + 1, half).integer_minimum << 16) +
                       0x00800080);
  });
  if constexpr (ggml::has_minimum(kType)) {
    for (uint32_t& pair : minimums.pairs) pin(pair);
  }
  promote<kRows>(partial, cell_of(0, 0).d * kOperandUnit, cell_of(0, 1).d * kOperandUnit, sums);
  if (is_last) rings.inputs.release(count * kSuperblockTiles + kSuperblockTiles - 1);

  // 2. Take away the minimums.
  if constexpr (ggml::has_minimum(kType)) {
    wgmma_fence();
    wgmma<kRows, true, false>(partial, minimums, describe_totals(stage));
    if (rings.kTotalsSteps == 2) {
      wgmma<kRows, true>(partial, minimums, describe_totals(stage + kGemmRows * kTotalsRowBytes));
    }
    wgmma_commit();
    promote<kRows>(partial, -cell_of(0, 0).m, -cell_of(0, 1).m, sums);
  }
}

// The sums are then stored as those of a format with no output scale.
template <int kType>
SLUICE_DEVICE void scale_sums(const GemmBlock& block, const float* row_factors, Sums& sums) {
  float scales[2 * kStripsPerWarp];
#pragma unroll
  for (int i = 0; i < 2 * kStripsPerWarp; ++i) {
    scales[i] = ggml_output_scale<kType>(block.matrix, block.first_strip(warp_index()) + i / 2, i % 2);
  }
#pragma unroll
  for (int value = 0; value < kGemmRows / 4; ++value) {
    const float factor =
        row_factors[block.first + min(value / 2 * 8 + lane_index() % 4 * 2 + value % 2, block.count - 1)];
#pragma unroll
    for (int i = 0; i < 2 * kStripsPerWarp; ++i) {
      float& sum = sums[i / 2][value / 2][i % 2 * 2 + value % 2];
      sum = sum * scales[i] * factor;
    }
  }
}

template <int kType>
__global__ void __launch_bounds__(kThreads, 1)
    ggml_gemm_kernel(LinearArgs args, GroupedRows grouped, dim3 blocks, Prepared prepared) {
  // 1. Lay out shared memory.
  extern __shared__ __align__(kSwizzleAlignmentBytes) std::byte shared[];
  __shared__ Rings<kType> rings;
  constexpr int kWeightProducers = kBlockStrips + Rings<kType>::kTotalsSteps;
  if (threadIdx.x == 0) {
    rings.inputs.init(1);
    rings.weights.init(kWeightProducers);
  }
  const GgmlCodebook codebook = SharedCodebook<kType>::template fill<kThreads>(shared + rings.kCodebookOffset);
  __syncthreads();
  pdl_wait();

  // 2. All roles walk the same blocks of the output. Rows past a block's last stay stale, and their sums are dropped.
  const int superblocks = args.weights.shape.columns / kSuperblockColumns;
  uint32_t count = 0;
  const auto for_each_block = [&](auto use) __attribute__((always_inline)) {
    for (int index = blockIdx.x; index < blocks.x * blocks.y; index += gridDim.x) {
      const GemmBlock block(args, grouped, index % blocks.x, index / blocks.x);
      if (block.count == 0) break;  // the groups in use come first
      use(block);
    }
  };
  if (warp_index() >= kGemmWarps) {
    give_up_registers<kProducerRegisters>();
    const int lane = lane_index();
    if (warp_index() == kGemmWarps && lane == 0) {
      for_each_block([&](const GemmBlock& block) {
        const std::byte* from = prepared.inputs_of(block, 0);
        const int bytes = block.count * kRowBytes;
#pragma unroll 1
        for (int tile = 0; tile < superblocks * kSuperblockTiles; ++tile, from += bytes) {
          rings.inputs.fill(count++, shared, from, bytes);
        }
      });
    } else if (warp_index() == kGemmWarps + 1 && lane < kWeightProducers) {
      // A lane copies one strip's superblocks, or one step's totals.
      const int step = lane - kBlockStrips;
      std::byte* to = shared + (step < 0 ? rings.kTotalsBytes + lane * kSuperblockBytes<kType>
                                         : step * kGemmRows * kTotalsRowBytes);
      for_each_block([&](const GemmBlock& block) {
        const int strip = block.first_strip(lane / kStripsPerWarp) + lane % kStripsPerWarp;
        const std::byte* from = step < 0 ? block.matrix.data + strip * ggml_strip_bytes<kType>(block.matrix.shape)
                                         : prepared.totals_of(block, 0, step);
        const int bytes = step < 0 ? kSuperblockBytes<kType> : block.count * kTotalsRowBytes;
#pragma unroll 1
        for (int i = 0; i < superblocks; ++i, from += step < 0 ? bytes : bytes * rings.kTotalsSteps) {
          rings.weights.fill(count++, to, from, bytes);
        }
      });
    }
  } else {
    claim_registers<kConsumerRegisters>();
    for_each_block([&](const GemmBlock& block) __attribute__((always_inline)) {
      Sums sums = {};
      with_quarters(block, [&](auto quarters) __attribute__((always_inline)) {
        constexpr int kRows = decltype(quarters)::value * kRowsPerQuarter;
#pragma unroll 1
        for (const uint32_t end = count + superblocks; count != end; ++count) {
          rings.weights.await(count);
#pragma unroll
          for (int strip = 0; strip < kStripsPerWarp; ++strip) {
            if constexpr (kType == ggml::kQ80) {
              multiply_q8_superblock<kRows>(rings, shared, count, strip, sums[strip]);
            } else {
              multiply_superblock<kType, kRows>(rings, shared, codebook, count, strip, sums[strip]);
            }
          }
          rings.weights.release(count);
        }
      });
      scale_sums<kType>(block, prepared.factors, sums);
      store_block<WeightFormat::kBf16>(args, block, warp_index(), sums);
    });
  }
}

struct Scratch {
  Scratch(BumpAllocator& allocator, size_t input_bytes)
      : prepared{allocator.take<std::byte>(input_bytes),
                 allocator.take<std::byte>(input_bytes / (kSuperblockTiles * kRowBytes) * kMostTotalsSteps *
                                           kTotalsRowBytes),
                 allocator.take<float>(input_bytes / (kSuperblockTiles * kRowBytes))} {}

  Prepared prepared;
};

}  // namespace

size_t hopper_ggml_gemm_scratch(const OpLimits& limits) { return bytes_taken_by<Scratch>(hopper_gemm_scratch(limits)); }

void hopper_ggml_gemm(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  ggml::with_type(args.weights.shape.format, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    BumpAllocator allocator(context.gemm_scratch);
    Prepared prepared = Scratch(allocator, hopper_gemm_scratch(context.limits)).prepared;
    prepared.totals_steps = totals_steps(kType);
    prepared.lane_pairs = kType == ggml::kQ80 ? 4 : 8;
    const dim3 blocks = gemm_blocks(args, grouped);
    launch(context, prepare_kernel, {dim3(kGemmRows, blocks.y), kPrepareWarps * kWarpSize}, args, grouped, prepared);
    const int resident = std::min<int>(blocks.x * blocks.y, context.multiprocessors);
    launch(context, ggml_gemm_kernel<kType>, {dim3(resident), kThreads, {kSharedBytes, kHopperSharedBytes}}, args,
           grouped, blocks, prepared);
  });
}

}  // namespace sluice::ops::cuda
