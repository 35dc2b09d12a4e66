#include "ops/support/stored_ggml.h"

#include <bit>

#include "ops/ggml.h"

namespace sluice::ops {
namespace {

size_t ggml_block_start(WeightFormat format, int column) {
  return format == WeightFormat::kQ80 ? column / 32 * 34 : column / 256 * traits_of(format).ggml_bytes;
}

int ggml_d_offset(WeightFormat format) {
  using enum WeightFormat;
  return format == kQ2K ? 80 : format == kQ3K ? 108 : format == kQ6K ? 208 : 0;
}

// Element `index` of a row of the type's codebook.
int grid_value(WeightFormat format, int row, int index) {
  using enum WeightFormat;
  const auto place =
      static_cast<int>(ggml::codebooks()[ggml::codebook_start(ggml::type_of(format)) + row] >> (4 * index) & 15);
  if (format == kIq3S) return 2 * place + 1;
  if (format == kIq3Xxs) return place == 7 ? 62 : 4 + 8 * place;
  return format == kIq1M || format == kIq1S ? place - 1 : std::array{8, 25, 43}.at(place);
}

}  // namespace

GgmlWeight ggml_weight(WeightFormat format, std::span<const uint8_t> row, int column) {
  using enum WeightFormat;
  const std::span<const uint8_t> block = row.subspan(ggml_block_start(format, column));
  // `count` bits from bit `first` of the little-endian number at `byte`.
  const auto bits = [&](int byte, int first, int count) {
    int value = 0;
    for (int bit = 0; bit < count; ++bit) value |= (block[byte + (first + bit) / 8] >> (first + bit) % 8 & 1) << bit;
    return value;
  };
  const int i = column % 256;
  const int g = i / 8;
  const int h = i / 16;
  const int j = i / 32;
  const int t = i % 32;
  const auto byte = [&](int offset) { return bits(offset, 0, 8); };
  const auto two = [&](int offset) { return bits(offset + 32 * (i / 128) + t, 2 * (j % 4), 2); };
  const auto sign = [](int bit) { return 1 - 2 * bit; };
  const auto sign_of_seven = [&](int seven) {
    return sign((seven | (std::popcount(static_cast<unsigned>(seven)) & 1) << 7) >> (i % 8) & 1);
  };
  const int d_bits = format != kIq1M
                         ? bits(ggml_d_offset(format), 0, 16)
                         : bits(48, 12, 4) | bits(48, 28, 4) << 4 | bits(48, 44, 4) << 8 | bits(48, 60, 4) << 12;
  const auto times_d = [&](double factor) { return static_cast<float>(half_to_float(d_bits) * factor); };
  const auto times_m = [&](int factor) {
    return half_to_float(bits(ggml_d_offset(format) + 2, 0, 16)) * static_cast<float>(factor);
  };
  const auto odd = [](int value) { return 2.0 * value + 1; };
  const auto grid = [&](int index) {
    return grid_value(format, index, i % (format == kIq3S || format == kIq3Xxs ? 4 : 8));
  };

  switch (format) {
    case kQ80:
      return {static_cast<int8_t>(byte(2 + t)), times_d(1)};
    case kQ2K:
      return {two(16), times_d(bits(h, 0, 4)), times_m(bits(h, 4, 4))};
    case kQ3K:
      return {two(32) + 4 * bits(t, j, 1) - 4,
              times_d(bits(96 + h % 8, 4 * (h / 8), 4) + 16 * bits(104 + h % 4, 2 * (h / 4), 2) - 32)};
    case kQ4K:
    case kQ5K: {
      const int a = j < 4 ? bits(4 + j, 0, 6) : bits(8 + j, 0, 4) + 16 * bits(j, 6, 2);
      const int b = j < 4 ? bits(8 + j, 0, 6) : bits(8 + j, 4, 4) + 16 * bits(4 + j, 6, 2);
      const int low = bits((format == kQ4K ? 16 : 48) + 32 * (j / 2) + t, 4 * (j % 2), 4);
      return {format == kQ4K ? low : low + 16 * bits(16 + t, j, 1), times_d(a), times_m(b)};
    }
    case kQ6K:
      return {bits(64 * (i / 128) + i % 64, 4 * (i / 64 % 2), 4) + 16 * two(128) - 32,
              times_d(static_cast<int8_t>(byte(192 + h)))};
    case kIq4Xs: {
      constexpr std::array kValues{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
      return {kValues.at(bits(8 + 16 * j + i % 16, 4 * (h % 2), 4)),
              times_d(bits(4, 4 * j, 4) + 16 * bits(2, 2 * j, 2) - 32)};
    }
    case kIq3S:
      return {grid(byte(2 + i / 4) + 256 * bits(66, i / 4, 1)) * sign(bits(74, i, 1)),
              times_d(odd(bits(106, 4 * j, 4)))};
    case kIq3Xxs:
      return {grid(byte(2 + i / 4)) * sign_of_seven(bits(66, 32 * j + 7 * (g % 4), 7)),
              times_d(odd(bits(66, 32 * j + 28, 4)) / 4)};
    case kIq2S:
      return {grid(byte(2 + g) + 256 * bits(66, 2 * g, 2)) * sign(bits(34, i, 1)),
              times_d(odd(bits(74, 4 * h, 4)) / 8)};
    case kIq2Xs:
      return {grid(bits(2, 16 * g, 9)) * sign_of_seven(bits(2, 16 * g + 9, 7)), times_d(odd(bits(66, 4 * h, 4)) / 8)};
    case kIq2Xxs:
      return {grid(byte(2 + 8 * j + g % 4)) * sign_of_seven(bits(2 + 8 * j, 32 + 7 * (g % 4), 7)),
              times_d(odd(bits(2 + 8 * j, 60, 4)) / 8)};
    case kIq1M:
      return {8 * grid(byte(g) + 256 * bits(32, 4 * g, 3)) + sign(bits(32, 4 * g + 3, 1)),
              times_d(odd(bits(48, 16 * (h / 4) + 3 * (h % 4), 3)) / 8)};
    default:
      return {8 * grid(byte(2 + g) + 256 * bits(34, 16 * j + 3 * (g % 4), 3)) + sign(bits(34, 16 * j + 15, 1)),
              times_d(odd(bits(34, 16 * j + 12, 3)) / 8)};
  }
}

void set_ggml_scales(WeightFormat format, std::span<uint8_t> row, int column, uint16_t d, uint16_t m) {
  const std::span<uint8_t> block = row.subspan(ggml_block_start(format, column));
  if (format == WeightFormat::kIq1M) {
    for (int k = 0; k < 4; ++k) block[49 + 2 * k] = (block[49 + 2 * k] & 15) | (d >> (4 * k) & 15) << 4;
    return;
  }
  const std::array halves{d, m};
  std::memcpy(&block[ggml_d_offset(format)], halves.data(), mean_ggml_code(format) > 0 ? 4 : 2);
}

float mean_ggml_code(WeightFormat format) {
  using enum WeightFormat;
  return format == kQ2K ? 1.5F : format == kQ4K ? 7.5F : format == kQ5K ? 15.5F : 0;
}

}  // namespace sluice::ops
