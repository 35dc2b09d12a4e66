#pragma once

// IEEE binary16, held as its bits.

#include "base/numeric.h"

namespace sluice {

SLUICE_HOST_DEVICE float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t bits = magnitude >= 0x7C00  ? magnitude << 13 | 0x7F800000
                        : magnitude >= 0x400 ? (magnitude << 13) + (112U << 23)
                                             : float_bits(static_cast<float>(magnitude) * 0x1p-24F);
  return float_from_bits(bits | (half & 0x8000U) << 16);
}

// Rounds to nearest, ties to even. Every NaN becomes 0x7FFF, as it does in CUDA's own conversion.
SLUICE_HOST_DEVICE uint16_t float_to_half(float value) {
  const uint32_t bits = float_bits(value) & 0x7FFFFFFF;
  if (bits > 0x7F800000) return 0x7FFF;
  uint32_t magnitude = 0x7C00;
  if (bits < 113U << 23) {  // a subnormal: adding a half rounds it to a multiple of 2^-24
    magnitude = float_bits(float_from_bits(bits) + 0.5F) - float_bits(0.5F);
  } else if (bits < 143U << 23) {
    magnitude = (bits - (112U << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  }
  return static_cast<uint16_t>(magnitude | (float_bits(value) >> 16 & 0x8000));
}

}  // namespace sluice
