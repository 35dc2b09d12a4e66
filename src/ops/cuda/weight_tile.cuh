#pragma once

// A lane's share of one tile of weights (ops/matrix.h), and its exact widening to bf16. This is all that the linear
// kernels know of a format.
//
// A tile feeds four tensor-core steps. In step s, lane 4g + t supplies columns 16t + 4s .. 16t + 4s + 3, so the
// activations that meet them are simply that lane's 16 neighbouring values. A sum does not care which columns go first.

#include "ops/cuda/launch.cuh"
#include "ops/cuda/ptx.cuh"
#include "ops/matrix.h"

namespace sluice::cuda {

struct GlobalWeights {
  __device__ __forceinline__ static uint4 sixteen_bytes(const std::byte* from) { return load_streaming(from); }
  __device__ __forceinline__ static uint32_t two_bytes(const std::byte* from) { return load_streaming_pair(from); }
};

struct SharedWeights {
  __device__ __forceinline__ static uint4 sixteen_bytes(const std::byte* from) {
    return *reinterpret_cast<const uint4*>(from);
  }
  __device__ __forceinline__ static uint32_t two_bytes(const std::byte* from) {
    return *reinterpret_cast<const uint16_t*>(from);
  }
};

template <WeightFormat kFormat>
struct WeightTile;

template <>
struct WeightTile<WeightFormat::kBf16> {
  uint4 codes[2][2];

  template <typename Memory>
  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
#pragma unroll
    for (int part = 0; part < 4; ++part)
      codes[part / 2][part % 2] = Memory::sixteen_bytes(tile + part * 512 + lane * 16);
  }

  __device__ __forceinline__ MmaLeft operand(int step) const {
    const int word = step % 2 * 2;
    return {word_of(codes[0][step / 2], word), word_of(codes[1][step / 2], word), word_of(codes[0][step / 2], word + 1),
            word_of(codes[1][step / 2], word + 1)};
  }
};

template <>
struct WeightTile<WeightFormat::kMxfp8> {
  uint4 codes[2];
  uint32_t scales;

  template <typename Memory>
  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
    codes[0] = Memory::sixteen_bytes(tile + lane * 16);
    codes[1] = Memory::sixteen_bytes(tile + 512 + lane * 16);
    scales = Memory::two_bytes(tile + 1024 + lane / 2 * 2);
  }

  __device__ __forceinline__ MmaLeft operand(int step) const {
    return {widen(0, step, 0x9180), widen(1, step, 0x9180), widen(0, step, 0xB3A2), widen(1, step, 0xB3A2)};
  }

 private:
  // A code's bits, moved into a bf16, stand for its value times 2^-120. The scale's exponent makes that up.
  __device__ __forceinline__ uint32_t widen(int half, int step, uint32_t sign_extending_selector) const {
    const uint32_t scale = permute_bytes(scales, 0, half == 0 ? 0x4040 : 0x4141) * 128 + 0x3C003C00;
    const uint32_t extended = permute_bytes(word_of(codes[half], step), 0, sign_extending_selector);
    return multiply_bf16((extended << 4) & 0x87F087F0, scale);
  }
};

template <>
struct WeightTile<WeightFormat::kNvfp4> {
  // operand() gives the weights times 2^-8, because the largest scale times 2^126 would not fit a bf16.
  static constexpr float kSumFactor = 256.0F;

  uint4 codes;
  uint32_t scales;

  template <typename Memory>
  __device__ __forceinline__ void load(const std::byte* tile, int lane) {
    codes = Memory::sixteen_bytes(tile + lane * 16);
    scales = Memory::two_bytes(tile + 512 + lane * 2);
  }

  __device__ __forceinline__ MmaLeft operand(int step) const {
    return {widen(0, step, 0), widen(1, step, 0), widen(0, step, 1), widen(1, step, 1)};
  }

  __device__ __forceinline__ float scale(int half) const {
    return __uint_as_float((half == 0 ? scales << 20 : scales << 12) & 0x07F00000) * 0x1p120F;
  }

 private:
  // One multiply copies a nibble to the sign's place and to the exponent's, where it stands for its value times 2^-126.
  __device__ __forceinline__ uint32_t widen(int half, int step, int pair) const {
    const uint32_t word = word_of(codes, half * 2 + step / 2) >> (step % 2 * 8);
    const uint32_t spread = pair == 0 ? (word & 0x000F000F) * 0x1040 : (word & 0x00F000F0) * 0x0104;
    const uint32_t lifted = __float_as_uint(scale(half) * 0x1p118F);
    return multiply_bf16(spread & 0x81C081C0, permute_bytes(lifted, 0, 0x3232));
  }
};

__device__ __forceinline__ float output_scale(const Matrix& matrix, int strip, int half) {
  return __ldcg(reinterpret_cast<const float*>(matrix.data + matrix.shape.output_scales_offset()) + strip * 2 + half);
}

// What the tensor-core sums of half a strip must be multiplied by.
template <WeightFormat kFormat>
__device__ __forceinline__ float sum_factor(const Matrix& matrix, int strip, int half) {
  if constexpr (has_output_scales(kFormat)) {
    return output_scale(matrix, strip, half) * WeightTile<kFormat>::kSumFactor;
  } else {
    return 1.0F;
  }
}

// Calls `action` with the format as a compile-time constant.
template <typename Action>
void with_format(WeightFormat format, Action action) {
  switch (format) {
    case WeightFormat::kBf16:
      return action(std::integral_constant<WeightFormat, WeightFormat::kBf16>{});
    case WeightFormat::kMxfp8:
      return action(std::integral_constant<WeightFormat, WeightFormat::kMxfp8>{});
    case WeightFormat::kNvfp4:
      return action(std::integral_constant<WeightFormat, WeightFormat::kNvfp4>{});
  }
}

// Streams every `kStride`-th tile of some neighbouring strips through registers, `kDepth` tiles ahead of their use.
// A warp can only await all of its loads together, so it counts on other warps to cover the wait. A ring in shared
// memory avoids that, but made a whole step slower.
template <WeightFormat kFormat, int kStrips, int kDepth, int kStride>
class TileStream {
 public:
  using Tiles = WeightTile<kFormat>[kStrips];

  // Starts the first loads.
  __device__ __forceinline__ TileStream(const Matrix& matrix, int first_strip, int first_tile)
      : strip_bytes_(matrix.shape.strip_bytes()),
        strips_(matrix.data + first_strip * matrix.shape.strip_bytes()),
        first_tile_(first_tile),
        tiles_(matrix.shape.tiles_per_strip()) {
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) load(slot, first_tile + slot * kStride);
  }

  // Calls use(tiles, tile index) in ascending order.
  template <typename Use>
  __device__ __forceinline__ void for_each(Use use) {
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
  __device__ __forceinline__ void load(int slot, int tile) {
    if (tile >= tiles_) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      ring_[slot][strip].template load<GlobalWeights>(strips_ + (strip * strip_bytes_ + tile * tile_bytes(kFormat)),
                                                      lane_index());
    }
  }

  uint32_t strip_bytes_;
  const std::byte* strips_;
  int first_tile_;
  int tiles_;
  Tiles ring_[kDepth];
};

}  // namespace sluice::cuda
