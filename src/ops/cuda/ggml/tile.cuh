#pragma once

// ggml's types on CUDA: how lane 4g + t loads and decodes its two cells of a tile (ops/ggml.h).

#include <cuda_fp16.h>

#include "ops/cuda/ggml/kernels.h"
#include "ops/cuda/matmul/weight_tile.cuh"
#include "ops/ggml.h"

namespace sluice::ops::cuda {
namespace cells {

using namespace ggml;
using Word = uint32_t;
using Codebook = const uint32_t*;

SLUICE_DEVICE Word codebook_row(Codebook book, Word row) { return book[row]; }

#define GGML_FUNCTION SLUICE_DEVICE
#include "ops/ggml_cell.inc"
#undef GGML_FUNCTION

static __device__ const uint32_t kCodebooks[kCodebookWords] = {
#include "generated/ggml_codebooks.inc"
};

}  // namespace cells

// The whole thread block calls it. Lanes look up rows at random, which shared memory serves faster than L1.
template <int kType>
SLUICE_DEVICE const uint32_t* share_codebook() {
  constexpr int kRows = ggml::codebook_rows(kType);
  if constexpr (kRows == 0) {
    return nullptr;
  } else {
    constexpr int kStart = ggml::codebook_start(kType);
    __shared__ uint32_t rows[kRows];
    for (int row = threadIdx.x; row < kRows; row += blockDim.x) rows[row] = cells::kCodebooks[kStart + row];
    __syncthreads();
    return rows;
  }
}

// Weight 4 * quad + i is (byte i of the quad - code_bias()) * scale - minimum.
struct GgmlCell {
  uint32_t quads[4];
  float scale;
  float minimum;
};

template <int kType>
class GgmlTile {
 public:
  // `tile` counts within the superblock.
  SLUICE_DEVICE void load(const std::byte* superblock, int tile, int lane) {
    load_planes(superblock, tile * ggml::kTileCells + 2 * lane, Planes());
  }

  SLUICE_DEVICE GgmlCell decode(int lane, int half, const uint32_t* codebook) const {
    constexpr float kScaleFactor = ggml::scale_factor(kType);
    const cells::CellFields fields = fields_of(lane, half, Planes());
    const cells::Cell cell = cells::decode_cell(kType, fields, lane & 1, codebook);
    GgmlCell out;
#pragma unroll
    for (int quad = 0; quad < 4; ++quad) {
      out.quads[quad] = kLevels == 0 ? cell.codes[quad] : look_up(cell.codes[quad / 2], quad % 2 * 16);
    }
    out.scale = from_half(fields.at[0]) * kScaleFactor * as_float(cell.scale);
    out.minimum = from_half(fields.at[0] >> 16) * as_float(cell.minimum);
    return out;
  }

 private:
  using Planes = std::make_integer_sequence<int, ggml::kMostPlanes>;
  static constexpr int kLevels = ggml::level_count(kType);
  template <int kWord>
  static constexpr uint32_t kLevelWord = ggml::level_word(kType, kWord);

  static SLUICE_DEVICE float from_half(uint32_t bits) { return __half2float(__ushort_as_half(bits & 0xFFFF)); }

  // A conversion instruction would issue at an eighth of the rate.
  static SLUICE_DEVICE float as_float(uint32_t small_integer) {
    return __uint_as_float(__float_as_uint(kRoundingShift) + small_integer) - kRoundingShift;
  }

  // The levels of four nibbles. For a nibble whose top bit is set, a look-up gives its byte's sign eight times, which
  // is zero in all but IQ4_XS.
  static SLUICE_DEVICE uint32_t look_up(uint32_t nibbles, int shift) {
    const uint32_t lower = permute_bytes(kLevelWord<0>, kLevelWord<1>, nibbles >> shift);
    if (kLevels == 8) return lower;
    const uint32_t upper = permute_bytes(kLevelWord<2>, kLevelWord<3>, (nibbles ^ 0x88888888) >> shift);
    if (kType != ggml::kIq4Xs) return lower | upper;
    return permute_bytes(lower, upper, ((nibbles >> 1 & 0x44444444) | 0x32103210) >> shift);
  }

  template <int kPlane>
  SLUICE_DEVICE void load_plane(const std::byte* superblock, int cell) {
    constexpr int kKind = ggml::plane_kind(kType, kPlane);
    constexpr int kBits = ggml::field_bits(kKind);
    constexpr int kOffset = ggml::plane_offset(kType, kPlane);
    const std::byte* from = superblock + (kOffset + static_cast<uint32_t>(ggml::field_first_bit(kKind, cell)) / 8);
    if constexpr (kBits == 32) {
      planes_[kPlane] = load_streaming<8>(from);
    } else if constexpr (kBits > 0) {
      planes_[kPlane].x = load_streaming<kBits <= 4 ? 1 : kBits / 4>(from);
    }
  }

  template <int... kPlanes>
  SLUICE_DEVICE void load_planes(const std::byte* superblock, int cell, std::integer_sequence<int, kPlanes...>) {
    (load_plane<kPlanes>(superblock, cell), ...);
  }

  template <int kPlane>
  SLUICE_DEVICE uint32_t field(int lane, int half) const {
    constexpr int kKind = ggml::plane_kind(kType, kPlane);
    constexpr int kBits = ggml::field_bits(kKind);
    if constexpr (kBits == 0) {
      return 0;
    } else if constexpr (kBits == 32) {
      return half == 0 ? planes_[kPlane].x : planes_[kPlane].y;
    } else {
      const int first_bit = kBits < 4 ? ggml::field_first_bit(kKind, 2 * lane) & 7 : 0;
      return planes_[kPlane].x >> (first_bit + half * kBits) & ((1U << kBits) - 1);
    }
  }

  template <int... kPlanes>
  SLUICE_DEVICE cells::CellFields fields_of(int lane, int half, std::integer_sequence<int, kPlanes...>) const {
    return {{field<kPlanes>(lane, half)...}};
  }

  uint2 planes_[ggml::kMostPlanes];  // both halves' fields; the words that no plane fills take no register
};

template <int kType>
inline constexpr uint32_t kSuperblockBytes = ggml::superblock_bytes(kType);

template <int kType>
SLUICE_DEVICE size_t ggml_strip_bytes(const MatrixShape& shape) {
  return static_cast<size_t>(shape.columns / kSuperblockColumns) * kSuperblockBytes<kType>;
}

template <int kType>
SLUICE_DEVICE float ggml_output_scale(const Matrix& matrix, int strip, int half) {
  const std::byte* scales = matrix.data + matrix.shape.strips() * ggml_strip_bytes<kType>(matrix.shape);
  return __ldcg(reinterpret_cast<const float*>(scales) + strip * 2 + half);
}

// As TileStream: every kStride-th tile of some neighbouring strips, kDepth tiles ahead of their use.
template <int kType, int kStrips, int kDepth, int kStride>
class GgmlStream {
 public:
  static_assert(kStride % ggml::kSuperblockTiles == 0, "a warp keeps its place in the superblocks");

  SLUICE_DEVICE GgmlStream(const Matrix& matrix, int first_strip, int first_tile)
      : strip_bytes_(ggml_strip_bytes<kType>(matrix.shape)),
        strips_(matrix.data + first_strip * ggml_strip_bytes<kType>(matrix.shape)),
        first_tile_(first_tile),
        tiles_(matrix.shape.tiles_per_strip()) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) load(slot, first_tile + slot * kStride);
  }

  // Calls use(tiles, tile index) in ascending order.
  template <typename Use>
  SLUICE_DEVICE void for_each(Use use) {
#pragma unroll 1
    for (int first = first_tile_; first < tiles_; first += kDepth * kStride) {
#pragma unroll
      for (int slot = 0; slot < kDepth; ++slot) {
        const int tile = first + slot * kStride;
        if (tile >= tiles_) break;
        use(ring_[slot], tile);
        load(slot, tile + kDepth * kStride);
      }
    }
  }

 private:
  SLUICE_DEVICE void load(int slot, int tile) {
    if (tile >= tiles_) return;
    const uint32_t offset = static_cast<uint32_t>(tile) / ggml::kSuperblockTiles * kSuperblockBytes<kType>;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ring_[slot][strip].load(strips_ + (strip * strip_bytes_ + offset), first_tile_ & (ggml::kSuperblockTiles - 1),
                              lane_index());
    }
  }

  uint32_t strip_bytes_;
  const std::byte* strips_;
  int first_tile_;
  int tiles_;
  GgmlTile<kType> ring_[kDepth][kStrips];
};

}  // namespace sluice::ops::cuda
