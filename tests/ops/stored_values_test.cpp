// Stored weights on the host: the values of codes, and the search for those that cannot be decoded.

#include <fmt/format.h>

#include "base/numeric.h"
#include "ops/pack.h"
#include "ops/support/checks.h"
#include "ops/support/weight_formulas.h"
#include "ops/support/weight_shapes.h"
#include "support/labels.h"

namespace sluice::ops {
namespace {

using enum WeightFormat;

TEST(TrellisReference, GivesThePublishedValues) {
  EXPECT_EQ(codebook_value(0), -3.453125);
  EXPECT_EQ(codebook_value(1), 0.64111328125);
  EXPECT_EQ(codebook_value(0x1234), -0.5771484375);
  EXPECT_EQ(codebook_value(0xFFFF), -0.6513671875);
}

TEST(Halves, ComeBackAndRoundToTheNearestEven) {
  EXPECT_EQ(half_to_float(0x1EEE), 0.00676727294921875F);
  EXPECT_EQ(half_to_float(0x8001), -0x1p-24F);
  EXPECT_EQ(float_to_half(65520), 0x7C00);
  EXPECT_TRUE(none_wrong(0x7BFF, [](int bits) -> std::string {
    const float middle = (half_to_float(bits) + half_to_float(bits + 1)) / 2;
    if (float_to_half(-half_to_float(bits)) != (bits | 0x8000)) return "does not come back";
    if (float_to_half(middle) != bits + bits % 2) return "rounds a tie wrongly";
    return float_to_half(std::nextafter(middle, 0.0F)) == bits &&
                   float_to_half(std::nextafter(middle, 1e9F)) == bits + 1
               ? ""
               : "rounds wrongly";
  }));
}

TEST(StoredValues, GgmlScalesThatAreNotFiniteAreFoundInAnyBlock) {
  for (const WeightFormat format : kGgmlFormats) {
    const auto is_bad = [&](uint16_t d, uint16_t m) {
      StoredMatrix stored(format, 1, 768);
      set_ggml_scales(format, stored.codes[0], 767, d, m);
      return find_bad_code(format, std::as_bytes(std::span(stored.codes.values))).has_value();
    };
    EXPECT_FALSE(is_bad(0xFBFF, 0x7BFF)) << name_of(format);
    EXPECT_TRUE(is_bad(0xFC00, 0)) << name_of(format);
    EXPECT_EQ(is_bad(0, 0x7E00), mean_ggml_code(format) > 0) << name_of(format);
  }
}

TEST(StoredValues, WideScalesAreRefusedFromTheirLimitOn) {
  const auto is_bad = [](WeightFormat format, auto value) {
    const std::array<decltype(value), 3> values{0, value, 0};
    return find_bad_scale(format, std::as_bytes(std::span(values))).has_value();
  };
  EXPECT_TRUE(none_wrong(1 << 16, [&](int bits) -> std::string {
    const auto word = static_cast<uint16_t>(bits);
    const float value = to_float(Bf16{word});
    if (is_bad(kAffine3, word) == (std::abs(value) < 128)) return "as an affine scale";
    if (is_bad(kFp8, value) == std::isfinite(value)) return "as a row's scale";
    return is_bad(kTrellis, word) == std::isfinite(half_to_float(word)) ? "as a factor" : "";
  }));
}

TEST(StoredValues, ExactlyTheUndecodableOnesAreFoundWhereverTheyAre) {
  for (const WeightFormat format : {kBf16, kMxfp8, kNvfp4, kMxfp4, kFp8}) {
    EXPECT_TRUE(none_wrong(256, [&](int value) -> std::string {
      const bool bad_code = (format == kMxfp8 || format == kFp8) && (value == 0x7F || value == 0xFF);
      const bool bad_scale =
          ((format == kMxfp8 || format == kMxfp4) && value > 127 + 7) || (format == kNvfp4 && value >= 0x7F);
      for (const int place : {0, 63, 64, 130}) {
        std::vector bytes(131, std::byte{0x38});
        bytes[place] = static_cast<std::byte>(value);
        if (find_bad_code(format, bytes).has_value() != bad_code) return fmt::format("as code {}", place);
        if (find_bad_scale(format, bytes).has_value() != bad_scale) return fmt::format("as scale {}", place);
      }
      return {};
    })) << describe({format});
  }
}

}  // namespace
}  // namespace sluice::ops
