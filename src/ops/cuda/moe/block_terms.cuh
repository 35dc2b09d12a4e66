#pragma once

// Steps 1 to 3 of ops/expert_mlp.h, in each format but ggml's: what lane 4g + t adds to an accumulator for its block of
// a tile's row. Codes of up to four bits take integer dot products. Wider ones have the time for fp32.

#include "ops/cuda/matmul/weight_tile.cuh"
#include "ops/cuda/moe/pick_group.cuh"

namespace sluice::ops::cuda {

inline constexpr int kE2m1Offset = 12;  // added to twice an E2M1 value, to make it unsigned

// A byte's bits are moved into a float, where they stand for a tiny part of its value. The inputs make most of that up.
inline constexpr float kByteInputFactor = 0x1p110F;

// What a format's integers are multiplied by, to be kept as bf16s, which hold them exactly. With 0 they stay integers.
constexpr float input_factor(WeightFormat format) {
  return code_bits(format) <= 4 ? 0 : code_bits(format) == 8 ? kByteInputFactor : 1;
}

// Each 8 inputs are in the order of a word's nibbles.
constexpr int input_place(int column) { return column / 8 * 8 + column % 2 * 4 + column % 8 / 2; }

struct alignas(16) QuantizedBlock {
  uint16_t inputs[kNvfp4Block];
  // An E2M1 dot product starts here: it cancels the weights' offset, and leaves the bits of kRoundingShift + dot.
  int32_t start;
  float step;
  float total;    // of the integers
  float padding;  // which is written too, since whole blocks are copied
};

// A QuantizedBlock in registers.
struct BlockInputs {
  SLUICE_DEVICE explicit BlockInputs(const QuantizedBlock& block)
      : low(reinterpret_cast<const uint4*>(&block)[0]),
        high(reinterpret_cast<const uint4*>(&block)[1]),
        start(block.start),
        step(block.step),
        total(block.total) {}

  // With 16 unsigned bytes. Below 2^22, it comes out as a float with no conversion.
  SLUICE_DEVICE float shifted_dot(const uint32_t (&quads)[4], int32_t from) const {
    int32_t dot = dot_four(low.x, low.y, quads[0], from);
    dot = dot_four(low.z, low.w, quads[1], dot);
    dot = dot_four(high.x, high.y, quads[2], dot);
    return __int_as_float(dot_four(high.z, high.w, quads[3], dot));
  }

  SLUICE_DEVICE float operator[](int column) const {
    const int place = input_place(column);
    const uint32_t pair = word_of(place < 8 ? low : high, place / 2 % 4);
    return place % 2 == 0 ? low_bf16(pair) : high_bf16(pair);
  }

  uint4 low;
  uint4 high;
  int32_t start;
  float step;
  float total;
};

// Four E2M1 codes, in the selector's low half, as bytes of twice their value plus kE2m1Offset. A lookup gives zero
// for a nibble whose top bit is set, so one table serves the positive codes and one, with signs flipped, the negative.
SLUICE_DEVICE uint32_t offset_weights(uint32_t codes, uint32_t flipped) {
  return permute_bytes(0x0F0E0D0C, 0x18141210, codes) | permute_bytes(0x090A0B0C, 0x00040608, flipped);
}

// The 16 weights of one half of a tile.
template <WeightFormat kFormat>
class BlockWeights {
 public:
  SLUICE_DEVICE BlockWeights(const WeightTile<kFormat>& tile, int half) : tile_(tile), half_(half) {
    if constexpr (kBits <= 4) {
      spread_nibbles(0);
      spread_nibbles(1);
    }
  }

  SLUICE_DEVICE float term(const BlockInputs& inputs) const {
    if constexpr (kFormat == WeightFormat::kNvfp4) {
      return (inputs.shifted_dot(quads_, inputs.start) - kRoundingShift) * (tile_.scale(half_) * inputs.step);
    } else {
      return block_term(value(inputs), 2 * inputs.step);
    }
  }

  SLUICE_DEVICE uint32_t quad(int index) const { return quads_[index]; }

 private:
  static constexpr int kBits = code_bits(kFormat);

  SLUICE_DEVICE void spread_nibbles(int word) {
    if constexpr (is_affine(kFormat)) {
      constexpr uint32_t kMask = ((1 << kBits) - 1) * 0x01010101;
      const uint32_t codes = word_of(tile_.codes[0], 2 * half_ + word);
      quads_[2 * word] = permute_bytes(codes & kMask, codes >> 4 & kMask, 0x5140);
      quads_[2 * word + 1] = permute_bytes(codes & kMask, codes >> 4 & kMask, 0x7362);
    } else {
      const uint32_t codes = word_of(tile_.codes, 2 * half_ + word);
      const uint32_t flipped = codes ^ 0x88888888;
      quads_[2 * word] = offset_weights(codes, flipped);
      quads_[2 * word + 1] = offset_weights(codes >> 16, flipped >> 16);
    }
  }

  // An E4M3 code is 2^120 times this, and an affine one 2^133 times.
  SLUICE_DEVICE float wide_code(int column) const {
    if constexpr (is_affine(kFormat)) {
      return __uint_as_float(permute_bytes(word_of(tile_.codes[half_], column / 4), 0, 0x4044 | column % 4 << 8));
    } else if constexpr (kBits == 8) {
      return half_of(spread_e4m3(word_of(tile_.codes[half_], column / 4), column / 2 % 2), column % 2);
    } else {
      return half_of(word_of(tile_.codes[half_][column / 8], column / 2 % 4), column % 2);
    }
  }

  SLUICE_DEVICE float wide_dot(const BlockInputs& inputs) const {
    float dot = 0;
#pragma unroll
    for (int column = 0; column < kNvfp4Block; ++column) dot = fmaf(wide_code(column), inputs[column], dot);
    return dot;
  }

  SLUICE_DEVICE float value(const BlockInputs& inputs) const {
    if constexpr (is_affine(kFormat)) {
      float dot;
      if constexpr (kBits == 8) {
        dot = wide_dot(inputs) * 0x1p23F;
      } else {
        dot = inputs.shifted_dot(quads_, __float_as_int(kRoundingShift)) - kRoundingShift;
      }
      return dot * half_of(tile_.scales_and_biases.x, half_) + inputs.total * half_of(tile_.scales_and_biases.y, half_);
    } else if constexpr (kFormat == WeightFormat::kMxfp4) {
      return fmaf(inputs.shifted_dot(quads_, inputs.start), 0.25F, -0.25F * kRoundingShift) * mx_scale<1>();
    } else if constexpr (kFormat == WeightFormat::kMxfp8) {
      return wide_dot(inputs) * mx_scale<10>();
    } else {
      return kFormat == WeightFormat::kFp8 ? wide_dot(inputs) * 0x1p10F : wide_dot(inputs);
    }
  }

  // Times 2^kShift, which also makes the least scale a normal number.
  template <int kShift>
  SLUICE_DEVICE float mx_scale() const {
    return __uint_as_float(((tile_.scales >> 8 * half_ & 0xFF) + kShift) << 23);
  }

  static SLUICE_DEVICE float half_of(uint32_t pair, int half) { return half == 0 ? low_bf16(pair) : high_bf16(pair); }

  const WeightTile<kFormat>& tile_;
  int half_;
  uint32_t quads_[4];  // of nibbles, as bytes
};

}  // namespace sluice::ops::cuda
