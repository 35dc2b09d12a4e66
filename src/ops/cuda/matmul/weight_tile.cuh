#pragma once

// The weight formats on CUDA: how a lane loads its part of a tile (ops/matrix.h) and dequantizes it, exactly, into MMA
// operands. This is all that the GEMM and the GEMV know of a format.
//
// A tile feeds four MMA steps. In step s, lane 4g + t supplies columns 16t + 4s .. 16t + 4s + 3, so the activations
// that meet them are that lane's 16 neighbouring values.

#include "ops/cuda/launch.cuh"
#include "ops/cuda/ptx.cuh"
#include "ops/split_bf16.h"
#include "ops/trellis.h"

namespace sluice::ops::cuda {

enum class Memory { kGlobal, kShared };

// A read of two bytes gives a whole word.
template <Memory kFrom, int kBytes>
SLUICE_DEVICE Words<kBytes> read_weights(const std::byte* from) {
  if constexpr (kFrom == Memory::kGlobal) {
    return load_streaming<kBytes>(from);
  } else {
    return *reinterpret_cast<const std::conditional_t<kBytes == 2, uint16_t, Words<kBytes>>*>(from);
  }
}

inline constexpr int kWarpLoadBytes = kWarpSize * sizeof(uint4);
static_assert(kStripRows == 16 && kTileColumns == 64, "a tile is the left operands of four m16n8k16 MMAs");

// A lane calls load() and unpack() with the whole warp, and then operand() for each MMA step and term. The terms add up
// to the weights divided by kSumFactor. `bits` is the width of a trellis's codes.
template <WeightFormat kFormat>
struct WeightTile;

// What a format does not say otherwise. The GEMV's constants are tuning, and change no bit: a depth is the number of
// tiles that a warp loads ahead, and the blocks for each SM bound a thread's registers.
struct TileDefaults {
  static constexpr int kTerms = 1;
  static constexpr float kSumFactor = 1;
  static constexpr int kDepth = 3;        // with up to 8 rows
  static constexpr int kBlocksPerSm = 4;  // likewise
  static constexpr int kBatchDepth = 2;   // with more than 16 rows
  static constexpr int kExpertDepth = 3;  // for a routed expert whose codes are wider than 4 bits
  static constexpr int kExpertBlocksPerSm = 4;
  static constexpr int kSmallMatrixDepth = 0;     // if not 0, for a matrix with too few strips to fill the GPU
  static constexpr bool kFitsFiveBlocks = false;  // with a depth of 2, which can save a second wave

  SLUICE_DEVICE void unpack(int /*lane*/, int /*bits*/) {}
};

constexpr uint32_t power_of_two_pair(int exponent) { return (127 + exponent) * 0x00800080U; }

SLUICE_DEVICE uint32_t half_in_both(uint32_t pair, int half) {
  return permute_bytes(pair, 0, half == 0 ? 0x1010 : 0x3232);
}

// The pair 2^(byte - 127 + kShift), from the E8M0 byte of a half.
template <int kShift>
SLUICE_DEVICE uint32_t dequantize_e8m0(uint32_t scales, int half) {
  return permute_bytes(scales, 0, half == 0 ? 0x4040 : 0x4141) * 128 + kShift * 0x00800080;
}

// The bits of two of a word's E4M3 codes, moved into bf16s, where they stand for their values times 2^-120.
SLUICE_DEVICE uint32_t spread_e4m3(uint32_t word, int pair) {
  return (permute_bytes(word, 0, pair == 0 ? 0x9180 : 0xB3A2) << 4) & 0x87F087F0;
}

// One multiply copies a nibble to the sign's place and to the exponent's, where it stands for its value times 2^-126.
SLUICE_DEVICE uint32_t spread_e2m1(const uint4& codes, int half, int step, int pair) {
  const uint32_t word = word_of(codes, half * 2 + step / 2) >> (step % 2 * 8);
  return (pair == 0 ? (word & 0x000F000F) * 0x1040 : (word & 0x00F000F0) * 0x0104) & 0x81C081C0;
}

// dequantize(half, pair) gives two neighbouring columns of a row.
template <typename Dequantize>
SLUICE_DEVICE MmaLeft operand_from(Dequantize dequantize) {
  return {dequantize(0, 0), dequantize(1, 0), dequantize(0, 1), dequantize(1, 1)};
}

template <>
struct WeightTile<WeightFormat::kBf16> : TileDefaults {
  static constexpr int kDepth = 2;
  static constexpr int kBatchDepth = 1;
  static constexpr int kExpertDepth = 2;
  static constexpr int kSmallMatrixDepth = 6;  // the router's

  uint4 codes[2][2];

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
#pragma unroll
    for (int part = 0; part < 4; ++part)
      codes[part / 2][part % 2] = read_weights<kFrom, 16>(tile + part * kWarpLoadBytes + lane * 16);
  }

  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    return operand_from([&](int half, int pair) { return word_of(codes[half][step / 2], step % 2 * 2 + pair); });
  }
};

// A lane calls join() in place of unpack().
template <>
struct WeightTile<WeightFormat::kSplitBf16> : TileDefaults {
  static constexpr int kDepth = 2;
  static constexpr int kBatchDepth = 1;

  uint4 low[2];
  uint4 nibbles;
  uint32_t bases;
  uint32_t high[2][4];  // for each half and step

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
    low[0] = read_weights<kFrom, 16>(tile + lane * 16);
    low[1] = read_weights<kFrom, 16>(tile + kWarpLoadBytes + lane * 16);
    nibbles = read_weights<kFrom, 16>(tile + split::kNibblesOffset + lane * 16);
    bases = read_weights<kFrom, 2>(tile + split::kBasesOffset + lane / 4 * 2);
  }

  SLUICE_DEVICE void join(const std::byte* upper_bits, int lane) {
    const auto of_step = [](const uint4& words, int i) { return word_of(words, i / 4 * 2 + i % 2) >> (i % 4 / 2 * 4); };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t base = permute_bytes(bases, 0, i / 4 * 0x1111) & 0x7F7F7F7F;
      high[i / 4][i % 4] = (of_step(nibbles, i) & 0x07070707) + base;
    }
    if ((bases & split::kHasUpperBits * 0x0101) != 0) {
      const uint4 upper = load_streaming<16>(upper_bits + lane * 16);
#pragma unroll
      for (int i = 0; i < 8; ++i) high[i / 4][i % 4] += (of_step(upper, i) & 0x0F0F0F0F) << 3;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      high[i / 4][i % 4] = (high[i / 4][i % 4] & 0x7F7F7F7F) | (of_step(nibbles, i) << 4 & 0x80808080);
    }
  }

  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    return operand_from([&](int half, int pair) {
      return permute_bytes(word_of(low[half], step), high[half][step], pair == 0 ? 0x5140 : 0x7362);
    });
  }
};

template <>
struct WeightTile<WeightFormat::kFp8> : TileDefaults {
  uint4 codes[2];

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
    codes[0] = read_weights<kFrom, 16>(tile + lane * 16);
    codes[1] = read_weights<kFrom, 16>(tile + kWarpLoadBytes + lane * 16);
  }

  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    return operand_from([&](int half, int pair) {
      return multiply_bf16(spread_e4m3(word_of(codes[half], step), pair), power_of_two_pair(120));
    });
  }
};

template <>
struct WeightTile<WeightFormat::kMxfp8> : TileDefaults {
  static constexpr bool kFitsFiveBlocks = true;  // for the attention's projections

  uint4 codes[2];
  uint32_t scales;

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
    codes[0] = read_weights<kFrom, 16>(tile + lane * 16);
    codes[1] = read_weights<kFrom, 16>(tile + kWarpLoadBytes + lane * 16);
    scales = read_weights<kFrom, 2>(tile + 2 * kWarpLoadBytes + lane / 2 * 2);
  }

  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    return operand_from([&](int half, int pair) {
      return multiply_bf16(spread_e4m3(word_of(codes[half], step), pair), dequantize_e8m0<120>(scales, half));
    });
  }
};

// NVFP4, and MXFP4, in which two lanes share a scale.
template <WeightFormat kFormat>
  requires(traits_of(kFormat).codes == CodeType::kE2m1)
struct WeightTile<kFormat> : TileDefaults {
  static constexpr bool kMx = traits_of(kFormat).scales == ScaleType::kE8m0;
  static constexpr float kSumFactor = kMx ? 64 : 256;  // because the largest scale times 2^126 would not fit a bf16
  static_assert(kMx || traits_of(kFormat).scales == ScaleType::kE4m3, "other block scales need their own tile");

  uint4 codes;
  uint32_t scales;

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
    codes = read_weights<kFrom, 16>(tile + lane * 16);
    scales = read_weights<kFrom, 2>(tile + kWarpLoadBytes + (kMx ? lane / 2 : lane) * 2);
  }

  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    return operand_from([&](int half, int pair) {
      return multiply_bf16(
          spread_e2m1(codes, half, step, pair),
          kMx ? dequantize_e8m0<120>(scales, half) : half_in_both(__float_as_uint(scale(half) * 0x1p118F), 1));
    });
  }

  SLUICE_DEVICE float scale(int half) const {  // of NVFP4
    return __uint_as_float((half == 0 ? scales << 20 : scales << 12) & 0x07F00000) * 0x1p120F;
  }
};

// code * scale + bias does not fit a bf16. Its terms are the rounded product, what the rounding lost, and the bias. A
// byte, read as a bf16, stands for its value times 2^-133.
template <WeightFormat kFormat>
  requires(is_affine(kFormat))
struct WeightTile<kFormat> : TileDefaults {
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kTerms = 3;
  static constexpr float kSumFactor = 0x1p12F;
  static constexpr int kBatchDepth = 1;
  static constexpr int kExpertBlocksPerSm = kBits <= 4 ? 3 : 4;
  static_assert(kBits == 3 || kBits == 4 || kBits == 8, "codes are read as nibbles or as bytes");

  uint4 codes[kBits == 8 ? 2 : 1];
  uint2 scales_and_biases;

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int /*bits*/) {
    if constexpr (kBits == 3) {
      codes[0].x = read_weights<kFrom, 4>(tile + lane * 4);
      codes[0].y = read_weights<kFrom, 4>(tile + kTileBytesPerBit + lane * 4);
      codes[0].z = read_weights<kFrom, 4>(tile + 2 * kTileBytesPerBit + lane * 4);
    } else {
#pragma unroll
      for (int part = 0; part < kBits / 4; ++part)
        codes[part] = read_weights<kFrom, 16>(tile + part * kWarpLoadBytes + lane * 16);
    }
    scales_and_biases = read_weights<kFrom, 8>(tile + kBits * kTileBytesPerBit + lane / 4 * 8);
  }

  SLUICE_DEVICE void unpack(int /*lane*/, int /*bits*/) {
    uint4& words = codes[0];
    if (kBits == 3) words.w = (words.x >> 3 & 0x11111111) | (words.y >> 2 & 0x22222222) | (words.z >> 1 & 0x44444444);
  }

  SLUICE_DEVICE MmaLeft operand(int step, int term) const {
    return operand_from([&](int half, int pair) {
      if (term == 2) return multiply_bf16(half_in_both(scales_and_biases.y, half), power_of_two_pair(-12));
      uint32_t integers;
      int shift = 0;  // an upper nibble is used where it stands
      if constexpr (kBits == 8) {
        integers = permute_bytes(word_of(codes[half], step), 0, pair == 0 ? 0x4140 : 0x4342);
      } else {
        shift = 4 * pair;
        integers = word_of(codes[0], half * 2 + step / 2) >> (step % 2 * 8) & ((1 << kBits) - 1) * 0x00010001 << shift;
      }
      const uint32_t scale = multiply_bf16(half_in_both(scales_and_biases.x, half), power_of_two_pair(121 - shift));
      const uint32_t product = multiply_bf16(integers, scale);
      return term == 0 ? product : product_error_bf16(integers, scale, product);
    });
  }
};

// Its operands are fp16. Where `bits` is a constant, what it does not need folds away.
template <>
struct WeightTile<WeightFormat::kTrellis> : TileDefaults {
  static constexpr int kDepth = 2;
  static constexpr int kBlocksPerSm = 5;
  static constexpr int kBatchDepth = 1;

  uint32_t planes[kTrellisPlanes];
  int width;

  template <Memory kFrom>
  SLUICE_DEVICE void load(const std::byte* tile, int lane, int bits) {
    const std::byte* own = tile + static_cast<uint32_t>(lane * 4);
#pragma unroll
    for (int plane = 0; plane < kTrellisPlanes; ++plane) {
      planes[plane] =
          plane < kMaxTrellisBits && plane < bits ? read_weights<kFrom, 4>(own + plane * kTileBytesPerBit) : 0;
    }
  }

  SLUICE_DEVICE void unpack(int lane, int bits) {
    width = bits;
    uint32_t borrowed[2];
#pragma unroll
    for (int extra = 0; extra < 2; ++extra) {
      const BorrowedPlane from = borrowed_plane(bits, extra);
      borrowed[extra] = __shfl_sync(kWholeWarp, from.plane == 0 ? planes[0] : planes[1],
                                    (lane + kTrellisLanes - from.lanes_back) % kTrellisLanes);
    }
    // No state reaches past the borrowed planes, so those above them may hold anything.
#pragma unroll
    for (int plane = 1; plane < kTrellisPlanes; ++plane) {
      planes[plane] = plane < bits ? planes[plane] : plane == bits ? borrowed[0] : borrowed[1];
    }
  }

  // kBits, unless it is 0, is the width. These instructions bound the GEMV, and a known width needs fewer.
  template <int kBits = 0>
  SLUICE_DEVICE MmaLeft operand(int step, int /*term*/) const {
    const uint32_t pairing = step < 2 ? 0x5140 : 0x7362;
    const auto paired = [&](int plane) { return permute_bytes(planes[plane], planes[plane + 1], pairing); };
    const uint32_t joining = step % 2 == 0 ? 0x5410 : 0x7632;
    const uint32_t low = permute_bytes(paired(0), paired(2), joining);
    const uint32_t middle = kBits > 0 && kBits <= 3 ? planes[4] >> (step * 8)
                            : kBits == 4            ? paired(4) >> (step % 2 * 16)
                                                    : permute_bytes(paired(4), paired(6), joining);
    const uint32_t high = paired(8) >> (step % 2 * 16);
    // Half 1 has the last four values, whose bits are the lowest.
    const uint32_t windows[2][2] = {
        {__funnelshift_rc(low, middle, 4 * width), __funnelshift_rc(middle, high, 4 * width)}, {low, middle}};
    return operand_from([&](int half, int pair) {
      const auto level = [&](int j) {
        const int shift = (7 - 4 * half - j) * kBits;
        const uint32_t bits = kBits == 0   ? __funnelshift_r(windows[half][0], windows[half][1], (3 - j) * width)
                              : shift < 32 ? __funnelshift_r(low, middle, shift)
                                           : __funnelshift_r(middle, high, shift - 32);
        // The fp16 of 1024 plus the bytes' sum.
        return __dp4a((bits & 0xFFFF) * kCodebookMultiplier, 0x01010101U, 0x6400U);
      };
      return multiply_add_f16(permute_bytes(level(2 * pair), level(2 * pair + 1), 0x5410), kCodebookStep * 0x00010001U,
                              kCodebookStart * 0x00010001U);
    });
  }
};

// streamed_tile_bytes() and MatrixShape::strip_bytes(), with the traits looked up at compile time.
template <WeightFormat kFormat>
SLUICE_DEVICE int tile_bytes_of(int bits) {
  constexpr int kBytes = is_trellis(kFormat) ? 0 : streamed_tile_bytes(kFormat);
  return kBytes > 0 ? kBytes : kTileBytesPerBit * bits;
}

template <WeightFormat kFormat>
SLUICE_DEVICE size_t strip_bytes(const MatrixShape& shape) {
  constexpr int kSeldomRead = tile_bytes(kFormat) - streamed_tile_bytes(kFormat);
  return static_cast<size_t>(shape.tiles_per_strip()) * (tile_bytes_of<kFormat>(shape.trellis_bits()) + kSeldomRead);
}

// Lane 4g + t gets the output scale of row g of half a strip.
template <WeightFormat kFormat>
SLUICE_DEVICE float output_scale(const Matrix& matrix, int strip, int half) {
  constexpr int kPerHalf = output_scales_per_strip(kFormat) / 2;
  const std::byte* scales = matrix.data + matrix.shape.strips() * strip_bytes<kFormat>(matrix.shape);
  return __ldcg(reinterpret_cast<const float*>(scales) + (strip * 2 + half) * kPerHalf + lane_index() / 4 % kPerHalf);
}

// What that row's MMA sums must be multiplied by.
template <WeightFormat kFormat>
SLUICE_DEVICE float sum_factor(const Matrix& matrix, int strip, int half) {
  if constexpr (output_scales_per_strip(kFormat) > 0) {
    return output_scale<kFormat>(matrix, strip, half) * WeightTile<kFormat>::kSumFactor;
  } else {
    return WeightTile<kFormat>::kSumFactor;
  }
}

// An expert's address. The table changes from step to step, so the load bypasses L1.
SLUICE_DEVICE const std::byte* read_slot(const std::byte* const* slots, int expert) {
  return reinterpret_cast<const std::byte*>(__ldcg(reinterpret_cast<const unsigned long long*>(slots) + expert));
}

}  // namespace sluice::ops::cuda
