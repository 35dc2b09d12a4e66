#pragma once

// ggml's blocks as a GGUF file stores them, read a weight at a time by their published layouts.

#include <array>
#include <cstdint>
#include <span>

#include "types/weight_format.h"

namespace sluice::ops {

inline constexpr auto kGgmlFormats = [] {
  using enum WeightFormat;
  return std::array{kQ80, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Xs, kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs, kIq1M, kIq1S};
}();

struct GgmlWeight {
  int code = 0;
  float scale = 0;
  float minimum = 0;

  float value() const { return static_cast<float>(code) * scale - minimum; }
};

GgmlWeight ggml_weight(WeightFormat format, std::span<const uint8_t> row, int column);

// Sets the fp16 `d`, and `m` if there is one, of the block that has that column.
void set_ggml_scales(WeightFormat format, std::span<uint8_t> row, int column, uint16_t d, uint16_t m);

// The mean of the codes, in a type with minimums.
float mean_ggml_code(WeightFormat format);

}  // namespace sluice::ops
