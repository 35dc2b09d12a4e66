// The linear operation for decode, and the embedding's look-up, in ggml's types.
//
// A weight does not fit a bf16, but its code does. So the MMAs take codes, and a cell's scale multiplies their sum. The
// four lanes of a weight row hold cells of different scales, which an MMA would add up. Its eight columns keep them
// apart: each has one input row's values for the cells of one scale, and zeros for the others. A lane then gets the
// sums of its own scale, for two input rows. More rows only take more MMAs, so the batch changes no bit.

#include <bit>

#include "ops/cuda/ggml/stream.cuh"
#include "ops/cuda/matmul/gemv_block.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kGatherThreads = 128;
// A matrix of few strips needs more warps in a block to fill the GPU. That sets the order of its sums.
constexpr int kFewWarps = 4;
constexpr int kManyWarps = 8;
constexpr int kMostStripsOfManyWarps = 384;

// A byte as a bf16 that is `kUnit` times its code, plus kOffset.
template <int kType>
struct ByteOperand {
  static constexpr int kBias = ggml::code_bias(kType);
  static constexpr bool kFitsMantissa = kBias < 128;  // of 128, where the last place is 1
  static constexpr float kUnit = kFitsMantissa ? 1 : 0x1p-6F;
  static constexpr float kOffset = kFitsMantissa ? 128 + kBias : kBias * kUnit;

  static SLUICE_DEVICE uint32_t pair(uint32_t quad, int index) {
    const uint32_t bytes = permute_bytes(quad, kFitsMantissa ? 0x43 : 0, index == 0 ? 0x4140 : 0x4342);
    // A byte alone stands for its value times 2^-133.
    return kFitsMantissa ? bytes : multiply_bf16(bytes, power_of_two_pair(127));
  }
};

template <int kType>
constexpr int kCellsPerScale = ggml::cells_per_scale(kType);
template <int kType>
constexpr int kRowsPerMma = 2 * kCellsPerScale<kType>;

// Adds a tile's products with one MMA's worth of rows, of which a lane has 16 `values`. Unless `real`, it adds zeros.
template <int kType>
SLUICE_DEVICE void multiply_cells(const GgmlCell<kType> (&cells)[2], const uint4 (&values)[2], bool real,
                                  float (&sums)[4]) {
  using Operand = ByteOperand<kType>;
  constexpr uint32_t kLessOffset = (std::bit_cast<uint32_t>(-Operand::kOffset) >> 16) * 0x00010001U;
  const auto multiply = [&](float (&to)[4], auto operand_of) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4& words = values[step / 2];
      mma(to, operand_of(step), word_of(words, step % 2 * 2), word_of(words, step % 2 * 2 + 1));
    }
  };
  // The inputs' total takes the offset out of the dot product, and meets the minimum too.
  float offsets[4] = {};
  multiply(offsets, [](int) { return MmaLeft{kLessOffset, kLessOffset, kLessOffset, kLessOffset}; });
  float dots[4] = {offsets[0], offsets[1], offsets[2], offsets[3]};
  multiply(dots, [&](int step) {
    return operand_from([&](int half, int pair) { return Operand::pair(cells[half].quads[step], pair); });
  });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    GgmlCell<kType> cell = cells[i / 2];
    cell.d *= 1 / Operand::kUnit;
    cell.m *= 1 / Operand::kOffset;
    if (!real) cell.d = cell.m = 0;
    sums[i] = __fmaf_rn(cell.scale(), dots[i], sums[i]);
    if (ggml::has_minimum(kType)) sums[i] = __fmaf_rn(cell.minimum(), offsets[i], sums[i]);
  }
}

constexpr int kInputBytes = kSuperblockColumns * sizeof(Bf16);  // of a row in a superblock
constexpr int kZerosBytes = kInputBytes + 2 * sizeof(uint4);    // read from byte 16, in other banks than a row

// A block takes one strip and one row or up to kRowsPerGroup.
template <int kTypeOfBlock, int kRowsOfBlock, int kWarpsOfBlock>
struct GgmlGemvBlock {
  static constexpr int kType = kTypeOfBlock;
  static constexpr int kRows = kRowsOfBlock;
  static constexpr int kWarps = kWarpsOfBlock;
  static constexpr int kPerSm = kRows > 1 ? 16 / kWarps : kWarps == kFewWarps ? 5 : 3;
  static constexpr int kMmas = ceil_div(kRows, kRowsPerMma<kType>);
  static constexpr int kInputStride = kInputBytes + (kRows > 1 ? sizeof(uint4) : 0);  // which avoids bank conflicts
  using Stream = SuperblockStream<kType, 1, kWarps, kRows * kInputStride, kRows == 1 ? 2 : 1>;
  static constexpr size_t kZerosOffset = SharedCodebook<kType>::kBytes;
  static constexpr size_t kStreamOffset = kZerosOffset + kZerosBytes;
  static constexpr size_t kSumsOffset = kStreamOffset + Stream::kSharedBytes;
  static constexpr size_t kSharedBytes = kSumsOffset + kWarps * kWarpSize * sizeof(float4);
};

template <typename Block>
__global__ void __launch_bounds__(Block::kWarps* kWarpSize, Block::kPerSm)
    ggml_gemv_kernel(LinearArgs args, bool beside) {
  constexpr int kType = Block::kType;
  constexpr int kMmas = Block::kMmas;
  extern __shared__ __align__(16) std::byte shared[];
  if (beside) __threadfence();  // as in matmul/gemv.cu
  const int lane = lane_index();
  const int own_scale = lane % 4 / kCellsPerScale<kType>;
  const int given_row = lane / 4 % kRowsPerMma<kType>;
  const bool gives_inputs = lane / 4 / kRowsPerMma<kType> == own_scale && given_row < Block::kRows;
  const NeighbouringRows rows{static_cast<int>(blockIdx.x) * Block::kRows, args.out.rows - 1};

  // 1. Start loading weights, which need not wait for the previous kernel.
  typename Block::Stream stream(args.weights, blockIdx.y, shared + Block::kStreamOffset);
  const float factors[] = {ggml_output_scale<kType>(args.weights, blockIdx.y, 0),
                           ggml_output_scale<kType>(args.weights, blockIdx.y, 1)};
  const GgmlCodebook codebook = SharedCodebook<kType>::template fill<Block::kWarps * kWarpSize>(shared);
  auto* zeros = reinterpret_cast<uint4*>(shared + Block::kZerosOffset);
  if (threadIdx.x < kZerosBytes / sizeof(uint4)) zeros[threadIdx.x] = {};
  __syncthreads();
  if (!beside) pdl_wait_only();
  pdl_release();

  // 2. Multiply this warp's superblocks.
  const auto copy_inputs = [&](uint32_t to, int superblock) {
#pragma unroll
    for (int row = 0; row < Block::kRows; ++row) {
      const auto* from = reinterpret_cast<const std::byte*>(args.input.row(rows.input(row)));
      start_warp_copy<kInputBytes, true>(to + row * Block::kInputStride, from + (superblock * kInputBytes + lane * 16));
    }
  };
  float sums[kMmas][4] = {};
  // On some GPUs two warps share their MMAs.
  stream.template for_each<2>(copy_inputs, [&](const auto& tiles, const std::byte* inputs, int tile, bool real) {
    const GgmlCell<kType> cells[2] = {tiles[0].decode(lane, 0, codebook), tiles[0].decode(lane, 1, codebook)};
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const std::byte* row = inputs + (i * kRowsPerMma<kType> + given_row) * Block::kInputStride;
      const uint4* values = gives_inputs && real ? reinterpret_cast<const uint4*>(row) + lane % 4 * 2 : zeros + 1;
      multiply_cells<kType>(cells, {values[tile * 8], values[tile * 8 + 1]}, real, sums[i]);
    }
  });

  // 3. Add the sums of a row's scales, which leaves them as one plain MMA would, and then the warps'.
  float whole[1][1][4] = {};  // with one row, the odd sums are not computed
#pragma unroll
  for (int i = 0; i < 4 * kMmas; i += Block::kRows == 1 ? 2 : 1) {
    float sum = sums[i / 4][i % 4];
    sum += __shfl_xor_sync(kWholeWarp, sum, 2);
    if (kCellsPerScale<kType> == 1) sum += __shfl_xor_sync(kWholeWarp, sum, 1);
    if (i / 4 == own_scale) whole[0][0][i % 4] = sum;
  }
  store_warps_sums<Block::kWarps>(args, blockIdx.y, rows, whole, reinterpret_cast<float4*>(shared + Block::kSumsOffset),
                                  [&](int /*strip*/, int half) { return factors[half]; });
  if (beside) pdl_wait_in_first_block();
}

template <typename Block>
void launch_blocks(const Context& context, const LinearArgs& args, bool beside) {
  const dim3 blocks(ceil_div(args.out.rows, Block::kRows), args.weights.shape.strips());
  launch(context, ggml_gemv_kernel<Block>, {blocks, Block::kWarps * kWarpSize, Block::kSharedBytes}, args, beside);
}

template <int kType, int kWarps>
void launch_rows(const Context& context, const LinearArgs& args, bool beside) {
  if (args.out.rows == 1) return launch_blocks<GgmlGemvBlock<kType, 1, kWarps>>(context, args, beside);
  launch_blocks<GgmlGemvBlock<kType, kRowsPerGroup, kWarps>>(context, args, beside);
}

// A thread for each cell.
template <int kType>
__global__ void __launch_bounds__(kGatherThreads) ggml_gather_kernel(GatherArgs args) {
  constexpr int kBias = ggml::code_bias(kType);
  extern __shared__ __align__(16) std::byte shared[];
  const GgmlCodebook codebook = SharedCodebook<kType>::template fill<kGatherThreads>(shared);
  pdl_wait();
  const int index = blockIdx.y * kGatherThreads + threadIdx.x;
  if (index * ggml::kCellColumns >= args.out.width) return;
  const int row = args.indices[blockIdx.x];
  const int lane = row % kHalfStripRows * 4 + index % 4;
  const std::byte* strip = args.ggml.data + row / kStripRows * ggml_strip_bytes<kType>(args.ggml.shape);
  GgmlTile<kType> tile;
  tile.template load<Memory::kGlobal>(strip + index / 16 * kSuperblockBytes<kType>, index / 4 % ggml::kSuperblockTiles,
                                      lane);
  const GgmlCell<kType> cell = tile.decode(lane, row / kHalfStripRows % 2, codebook);
  const float scale = cell.d * static_cast<float>(static_cast<int32_t>(cell.integer_scale));  // keeps a zero's sign
  Bf16* out = args.out.row(blockIdx.x) + index * ggml::kCellColumns;
#pragma unroll
  for (int i = 0; i < ggml::kCellColumns; ++i) {
    const int code = static_cast<int>(cell.quads[i / 4] >> (i % 4 * 8) & 255) - kBias;
    out[i] = to_bf16(static_cast<float>(code) * scale - (ggml::has_minimum(kType) ? cell.minimum() : 0.0F));
  }
}

}  // namespace

void ggml_gemv(const Context& context, const LinearArgs& args, bool beside) {
  ggml::with_type(args.weights.shape.format, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    if constexpr (GgmlGemvBlock<kType, kRowsPerGroup, kManyWarps>::kSharedBytes <= kPortableSharedBytes) {
      if (args.weights.shape.strips() <= kMostStripsOfManyWarps)
        return launch_rows<kType, kManyWarps>(context, args, beside);
    }
    launch_rows<kType, kFewWarps>(context, args, beside);
  });
}

void ggml_gather(const Context& context, const GatherArgs& args) {
  const dim3 blocks(args.out.rows, ceil_div(args.out.width, kGatherThreads * ggml::kCellColumns));
  ggml::with_type(args.ggml.shape.format, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    launch(context, ggml_gather_kernel<kType>, {blocks, kGatherThreads, SharedCodebook<kType>::kBytes}, args);
  });
}

}  // namespace sluice::ops::cuda
