#pragma once

// A thread block's part of a GEMV, for decode. It is bound by reading the weights, which go from memory straight into
// MMA operands. Warp w of 8 sums tiles w, w + 8, ... of a strip, and the 8 sums add in order. More rows only fill more
// columns of the same MMA, so the batch changes no bit.

#include "ops/cuda/matmul/weight_tile.cuh"

namespace sluice::ops::cuda {

inline constexpr int kGemvWarps = 8;
inline constexpr int kRowsPerGroup = 8;  // the width of an MMA

// Streams every `kStride`-th tile of some neighbouring strips through registers, `kDepth` tiles ahead of their use.
// A warp waits for all its loads together, and counts on other warps to hide that.
template <WeightFormat kFormat, int kStrips, int kDepth, int kStride>
class TileStream {
 public:
  using Tiles = WeightTile<kFormat>[kStrips];

  // Starts the first loads.
  SLUICE_DEVICE TileStream(const Matrix& matrix, int first_strip, int first_tile, int bits = 0)
      : bits_(bits),
        strip_bytes_(strip_bytes<kFormat>(matrix.shape)),
        next_(matrix.data + first_strip * strip_bytes<kFormat>(matrix.shape) +
              first_tile * tile_bytes_of<kFormat>(bits)),
        first_tile_(first_tile),
        tiles_(matrix.shape.tiles_per_strip()) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) load(slot, first_tile + slot * kStride);
  }

  // Calls use(tiles, tile index, which of the kDepth slots held them) in ascending order.
  template <typename Use>
  SLUICE_DEVICE void for_each(Use use) {
#pragma unroll 1
    for (int first = first_tile_; first < tiles_; first += kDepth * kStride) {
      next_ += kDepth * kStride * tile_bytes_of<kFormat>(bits_);
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        const int tile = first + slot * kStride;
        if (tile >= tiles_) break;
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) unpack(ring_[slot][strip], strip, first, tile);
        use(ring_[slot], tile, slot);
        load(slot, tile + kDepth * kStride);
      }
    }
  }

 private:
  SLUICE_DEVICE void unpack(WeightTile<kFormat>& weights, int strip, int first, int tile) const {
    if constexpr (kFormat == WeightFormat::kSplitBf16) {
      const std::byte* start = next_ - (first + kDepth * kStride) * split::kTileBytes + strip * strip_bytes_;
      weights.join(start + split::upper_bits_offset(tiles_, tile), lane_index());
    } else {
      weights.unpack(lane_index(), bits_);
    }
  }

  SLUICE_DEVICE void load(int slot, int tile) {
    if (tile >= tiles_) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ring_[slot][strip].template load<Memory::kGlobal>(
          next_ + strip * strip_bytes_ + slot * kStride * tile_bytes_of<kFormat>(bits_), lane_index(), bits_);
    }
  }

  int bits_;
  uint32_t strip_bytes_;
  const std::byte* next_;  // the first strip's tile for slot 0
  int first_tile_;
  int tiles_;
  Tiles ring_[kDepth];
};

// A block takes kStrips strips and kGroups groups of rows, and loads kDepth tiles ahead. kBits, unless it is 0, is the
// width of a trellis's codes, which dequantize faster when it is known.
template <WeightFormat kFormatOfBlock, int kStripsOfBlock, int kGroupsOfBlock, int kDepthOfBlock, int kBitsOfBlock = 0>
struct GemvBlock {
  static constexpr WeightFormat kFormat = kFormatOfBlock;
  static constexpr int kStrips = kStripsOfBlock;
  static constexpr int kGroups = kGroupsOfBlock;
  static constexpr int kDepth = kDepthOfBlock;
  static constexpr int kBits = kBitsOfBlock;
  static constexpr size_t kSharedBytes = sizeof(float4) * kGemvWarps * kStrips * kGroups * kWarpSize;
};

// Calls `action` with a trellis's width as a compile-time constant, or with 0 for another format.
template <WeightFormat kFormat, int kBits = is_trellis(kFormat) ? kMaxTrellisBits : 0, typename Action>
void with_trellis_bits(const MatrixShape& shape, Action action) {
  if constexpr (kBits > 1) {
    if (shape.trellis_bits() < kBits) return with_trellis_bits<kFormat, kBits - 1>(shape, action);
  }
  action(std::integral_constant<int, kBits>{});
}

// `sums` are rows g and g + 8 of a strip, for one input row.
SLUICE_DEVICE void store_sums(const LinearArgs& args, int row, int strip, int g, float low, float high) {
  const size_t start = static_cast<size_t>(row) * args.out.stride;
  if (args.output == LinearOutput::kSwiglu) {
    static_cast<Bf16*>(args.out.data)[start + strip * kHalfStripRows + g] = to_bf16(args.swiglu(low, high));
  } else if (args.output == LinearOutput::kBf16) {
    Bf16* out = static_cast<Bf16*>(args.out.data) + start + strip * kStripRows + g;
    out[0] = to_bf16(low);
    out[kHalfStripRows] = to_bf16(high);
  } else {
    float* out = static_cast<float*>(args.out.data) + start + strip * kStripRows + g;
    out[0] = low;
    out[kHalfStripRows] = high;
  }
}

// Adds the warps' MMA sums in order, multiplies them by factor_of(strip, half), and stores them. `warp_sums` is shared
// memory, [kWarps][kStrips][kGroups][kWarpSize].
template <int kWarps, int kStrips, int kGroups, typename Rows, typename FactorOf>
SLUICE_DEVICE void store_warps_sums(const LinearArgs& args, int first_strip, const Rows& rows,
                                    const float (&sums)[kStrips][kGroups][4], float4* warp_sums, FactorOf factor_of) {
  constexpr int kParts = kStrips * kGroups;
  const int lane = lane_index();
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
    const int even = rows.output(part % kGroups * kRowsPerGroup + lane % 4 * 2);
    const int odd = rows.output(part % kGroups * kRowsPerGroup + lane % 4 * 2 + 1);
    const float low = factor_of(strip, 0);
    const float high = factor_of(strip, 1);
    if (even < args.out.rows) store_sums(args, even, strip, lane / 4, total.x * low, total.z * high);
    if (odd < args.out.rows) store_sums(args, odd, strip, lane / 4, total.y * low, total.w * high);
  }
}

// The rows of a matmul that is not grouped.
struct NeighbouringRows {
  int first;
  int last;

  SLUICE_DEVICE int input(int index) const { return min(first + index, last); }
  SLUICE_DEVICE int output(int index) const { return first + index; }
};

// Each module of a trellis matrix has its own copy of the input.
template <WeightFormat kFormat>
SLUICE_DEVICE const Bf16* inputs_of_strip(const LinearArgs& args, int strip) {
  if constexpr (!is_rotated(kFormat)) return args.input.data;
  const MatrixShape& shape = args.weights.shape;
  const int past_first = strip * kStripRows - shape.modules[0].rows;
  const int module = (past_first >= 0) + (past_first >= shape.modules[1].rows);
  return args.input.data + module * args.out.rows * args.input.stride;
}

// The whole warp calls rows.input(i) and rows.output(i) for the block's i-th row. Past the last row, input() must give
// any readable row, and output() args.out.rows or more. `await` is the PDL wait.
template <typename Block, typename Rows, typename Await>
SLUICE_DEVICE void multiply_gemv_block(const LinearArgs& args, const Matrix& matrix, int first_strip, const Rows& rows,
                                       Await await) {
  constexpr WeightFormat kFormat = Block::kFormat;
  constexpr int kStrips = Block::kStrips;
  constexpr int kGroups = Block::kGroups;
  extern __shared__ float4 warp_sums[];  // [kGemvWarps][kStrips][kGroups][kWarpSize]
  const int lane = lane_index();

  // 1. Start loading weights, which need not wait for the previous kernel.
  TileStream<kFormat, kStrips, Block::kDepth, kGemvWarps> stream(
      matrix, first_strip, warp_index(), Block::kBits > 0 ? Block::kBits : matrix.shape.trellis_bits());
  const uint4* inputs[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    const int row = rows.input(group * kRowsPerGroup + lane / 4);
    inputs[group] =
        reinterpret_cast<const uint4*>(inputs_of_strip<kFormat>(args, first_strip) + row * args.input.stride) +
        lane % 4 * 2;
  }
  await();

  // 2. Multiply this warp's tiles.
  float sums[kStrips][kGroups][4] = {};
  stream.for_each([&](const auto& tiles, int tile, int /*slot*/) {
    uint4 values[kGroups][2];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      values[group][0] = inputs[group][tile * 8];
      values[group][1] = inputs[group][tile * 8 + 1];
    }
    constexpr int kTerms = WeightTile<kFormat>::kTerms;
#pragma unroll
    for (int pass = 0; pass < 4 * kTerms; ++pass) {
      const int step = pass / kTerms;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        MmaLeft weights;
        if constexpr (Block::kBits > 0) {
          weights = tiles[strip].template operand<Block::kBits>(step, 0);
        } else {
          weights = tiles[strip].operand(step, pass % kTerms);
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint4& words = values[group][step / 2];
          mma<is_rotated(kFormat)>(sums[strip][group], weights, word_of(words, step % 2 * 2),
                                   word_of(words, step % 2 * 2 + 1));
        }
      }
    }
  });

  // 3. Add the warps' sums in order, and store them.
  store_warps_sums<kGemvWarps>(args, first_strip, rows, sums, warp_sums,
                               [&](int strip, int half) { return sum_factor<kFormat>(matrix, strip, half); });
}

}  // namespace sluice::ops::cuda
