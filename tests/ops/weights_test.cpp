// Matmuls with weights: dequantization, the linear operation and the routed experts.

#include <fmt/format.h>

#include "base/numeric.h"
#include "ops/pack.h"
#include "ops/support/checks.h"
#include "ops/support/weight_formulas.h"
#include "support/labels.h"

namespace sluice::ops {
namespace {

using enum WeightFormat;
constexpr std::array kAffineFormats{kAffine3, kAffine4, kAffine8};

std::string describe(const MatrixShape& shape) {
  return fmt::format("{} [{}, {}] of {} bits", name_of(shape.format), shape.rows, shape.columns,
                     code_bits(shape.format, shape.trellis_bits()));
}

MatrixShape trellis_shape(int columns, const std::array<TrellisModule, kMaxTrellisModules>& modules) {
  return {kTrellis, modules[0].rows + modules[1].rows + modules[2].rows, columns, modules};
}

class Linear : public RowKindTest {
 protected:
  // Stops at the first row count that fails.
  void check(const MatrixShape& shape, LinearOutput output, std::span<const int> row_counts, int padding = 0) {
    constexpr std::array kOutputNames{"bf16", "float", "swiglu"};
    LinearProblem problem(backend(), row_counts.back(), shape, output);
    problem.padding = padding;
    const ReferenceMatmul matmul(problem.weights);
    std::vector<Estimates> sums(problem.rows());
    in_parallel(problem.rows(), [&](int row) { sums[row] = matmul(exactly(problem.input[row])); });
    const Formula formula = [&](int row, int column) {
      const Estimate sum = sums[row][column % sums[row].size()];
      return output == LinearOutput::kFloat ? sum : rounded_to_bf16(sum);
    };
    for (const int rows : row_counts) {
      SCOPED_TRACE(fmt::format("{} to {}, {} rows", describe(shape), kOutputNames[static_cast<int>(output)], rows));
      ASSERT_TRUE(matches(problem.run({kind(), counting(rows)}), formula));
    }
  }

  void check_small_shapes(WeightFormat format) {
    for (const auto& [rows, columns] : {std::pair{128, 128}, {384, 256}, {256, 384}, {640, 1152}}) {
      for (const LinearOutput output : {LinearOutput::kFloat, LinearOutput::kBf16, LinearOutput::kSwiglu}) {
        ASSERT_NO_FATAL_FAILURE(check({format, rows, columns}, output, kEdgeRowCounts, rows == 128 ? 0 : 24));
      }
    }
  }

  // Tall batches of the model's matrices take a CPU too long.
  std::vector<int> model_row_counts() {
    return is_fast() ? std::vector{1, 8, 9, 17, 33, 129, 300} : std::vector{1, 17};
  }

  void check_model_shapes(WeightFormat format) {
    const std::vector<int> counts = model_row_counts();
    check({format, 9856, 6144}, LinearOutput::kBf16, counts);
    check({format, 6144, 8192}, LinearOutput::kBf16, counts);
    check({format, 2 * 12288, 6144}, LinearOutput::kSwiglu, counts);
    check({format, 6144, 12288}, LinearOutput::kFloat, counts);
    check({format, 2 * 3072, 6144}, LinearOutput::kSwiglu, counts);
    check({format, 6144, 3072}, LinearOutput::kBf16, counts);
  }

  // Input row r is 1 in column r, so the output is the matrix, transposed.
  Table<float> run_on_identity(LinearProblem& problem) {
    problem.input = Table<Bf16>(problem.rows(), problem.rows());
    for (int row = 0; row < problem.rows(); ++row) problem.input[row][row] = to_bf16(1);
    return problem.run(problem.all_rows(kind()));
  }

  void check_decoding(const StoredMatrix& stored, double smallest_exact = kSmallestNormal) {
    const MatrixShape shape{stored.format, stored.codes.rows, stored.columns};
    LinearProblem problem(backend(), stored.columns, Weights{shape, stored}, LinearOutput::kFloat);
    EXPECT_TRUE(matches(run_on_identity(problem), [&](int input, int output) {
      const double weight = stored.weight(output, input);
      return Estimate{weight, weight != 0 && std::abs(weight) < smallest_exact ? smallest_exact : 0};
    })) << describe(shape);
  }
};

TEST_P(Linear, SmallBf16) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kBf16);
}
TEST_P(Linear, SmallMxfp8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kMxfp8);
}
TEST_P(Linear, SmallNvfp4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kNvfp4);
}
TEST_P(Linear, SmallMxfp4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kMxfp4);
}
TEST_P(Linear, SmallFp8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kFp8);
}
TEST_P(Linear, SmallAffine3) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine3);
}
TEST_P(Linear, SmallAffine4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine4);
}
TEST_P(Linear, SmallAffine8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine8);
}

TEST_P(Linear, TrellisOfEveryWidth) {
  SLOW_UNDER_SANITIZERS();
  for (int bits = 1; bits <= kMaxTrellisBits; ++bits) {
    check(trellis_shape(bits % 2 == 0 ? 128 : 1664, {{{128, bits}}}), LinearOutput::kFloat, std::array{1, 8, 9, 17},
          24);
  }
}

TEST_P(Linear, TrellisModulesHaveTheirOwnRotationsAndWidths) {
  SLOW_UNDER_SANITIZERS();
  check(trellis_shape(256, {{{384, 6}, {128, 6}, {128, 6}}}), LinearOutput::kBf16, kEdgeRowCounts, 24);
  check(trellis_shape(128, {{{128, 4}, {256, 7}, {128, 2}}}), LinearOutput::kFloat, std::array{1, 33});
  check(trellis_shape(384, {{{128, 5}, {128, 5}}}), LinearOutput::kSwiglu, std::array{1, 9, 130}, 24);
  check(trellis_shape(128, {{{640, 2}, {640, 3}}}), LinearOutput::kSwiglu, std::array{1, 33});
}

TEST_P(Linear, ModelShapesOfTheConversions) {
  SLOW_UNDER_SANITIZERS();
  const std::vector<int> counts = is_fast() ? model_row_counts() : std::vector{1};
  check({kMxfp4, 2 * 3072, 6144}, LinearOutput::kSwiglu, counts);
  check({kAffine8, 9856, 6144}, LinearOutput::kBf16, counts);
  check({kAffine8, 6144, 12288}, LinearOutput::kFloat, counts);
  if (is_fast()) check(trellis_shape(6144, {{{8192, 6}, {512, 6}, {512, 6}}}), LinearOutput::kBf16, std::array{1, 17});
}

TEST_P(Linear, ModelShapesBf16) {
  SLOW_UNDER_SANITIZERS();
  check_model_shapes(kBf16);
}
TEST_P(Linear, ModelShapesMxfp8) {
  SLOW_UNDER_SANITIZERS();
  check_model_shapes(kMxfp8);
}
TEST_P(Linear, ModelShapesNvfp4) {
  SLOW_UNDER_SANITIZERS();
  check_model_shapes(kNvfp4);
}
TEST_P(Linear, Router) {
  SLOW_UNDER_SANITIZERS();
  check({kBf16, 128 * kRouterTerms, 6144}, LinearOutput::kFloat, kEdgeRowCounts);
}

TEST_P(Linear, HeadOfOverTwoGibibytes) {
  SLOW_UNDER_SANITIZERS();
  const MatrixShape head{kBf16, 200064, 6144};
  if (device().free_bytes() < 2 * head.bytes() || !can_allocate(head.bytes()))
    GTEST_SKIP() << "too little memory for the model's head";
  check(head, LinearOutput::kFloat, is_fast() ? std::vector{1, 33} : std::vector{2});
}

TEST_P(Linear, DecodesEveryFiniteBf16) {
  SLOW_UNDER_SANITIZERS();
  StoredMatrix stored(kBf16, 256, 256);
  for (size_t bits = 0; bits <= 0xFFFF; ++bits) {
    if ((bits & 0x7F80) == 0x7F80) continue;
    stored.codes.values[2 * bits] = bits & 0xFF;
    stored.codes.values[2 * bits + 1] = bits >> 8;
  }
  check_decoding(stored);
}

// Each of the first rows has every code under one scale. In the others the scale changes from block to block.
void fill_scales(StoredMatrix& stored, int legal_scales) {
  for (int row = 0; row < stored.scales.rows; ++row) {
    for (int block = 0; block < stored.scales.width; ++block) {
      stored.scales[row][block] = row < legal_scales ? row : (row + 29 * block) % legal_scales;
    }
  }
}

StoredMatrix with_every_e4m3_code(WeightFormat format) {
  StoredMatrix stored(format, 256, 256);
  for (int row = 0; row < 256; ++row) {
    for (int column = 0; column < 256; ++column) {
      const int code = (column + 37 * row) % 256;
      stored.codes[row][column] = (code & 0x7F) == 0x7F ? 0 : code;
    }
  }
  return stored;
}

StoredMatrix with_every_e2m1_code(WeightFormat format) {
  StoredMatrix stored(format, 256, 128);
  for (int row = 0; row < 256; ++row) {
    for (int pair = 0; pair < 64; ++pair) stored.codes[row][pair] = (pair + row) % 16 | (3 * pair + row / 16) % 16 << 4;
  }
  return stored;
}

TEST_P(Linear, DecodesEveryMxfp8CodeUnderEveryScale) {
  SLOW_UNDER_SANITIZERS();
  StoredMatrix stored = with_every_e4m3_code(kMxfp8);
  fill_scales(stored, kMaxMxfp8ScaleByte + 1);
  check_decoding(stored);
}

TEST_P(Linear, DecodesEveryFp8CodeUnderItsRowsScale) {
  SLOW_UNDER_SANITIZERS();
  StoredMatrix stored = with_every_e4m3_code(kFp8);
  for (int row = 0; row < 256; ++row)
    set_value(stored.scales[row], 0, std::ldexp(static_cast<float>(2 * row - 101), row % 40 - 30));
  check_decoding(stored);
}

TEST_P(Linear, DecodesEveryNvfp4CodeUnderEveryScale) {
  SLOW_UNDER_SANITIZERS();
  StoredMatrix stored = with_every_e2m1_code(kNvfp4);
  fill_scales(stored, 0x7F);
  check_decoding(stored);
}

TEST_P(Linear, DecodesEveryMxfp4CodeUnderEveryScale) {
  SLOW_UNDER_SANITIZERS();
  StoredMatrix stored = with_every_e2m1_code(kMxfp4);
  fill_scales(stored, kMaxMxfp8ScaleByte + 1);
  check_decoding(stored, 0x1p-120);
}

// Scales have every significand, and the weights need up to 18 bits, which one bf16 or fp16 would not hold.
TEST_P(Linear, DecodesAffineWeightsExactly) {
  SLOW_UNDER_SANITIZERS();
  Random random(3);
  for (const WeightFormat format : kAffineFormats) {
    for (const int group : {64, 128}) {
      StoredMatrix stored(format, 256, 256, group);
      for (uint8_t& code : stored.codes.values) code = random.below(256);
      for (size_t index = 0; index < stored.scales.values.size() / 2; ++index) {
        const int exponent = 133 - random.below(60);
        const auto with_any_sign = [&](int bits) { return static_cast<uint16_t>(bits | random.below(2) << 15); };
        set_value(stored.scales.values, index, with_any_sign(exponent << 7 | static_cast<int>(index % 128)));
        set_value(stored.biases.values, index,
                  with_any_sign(std::min(exponent + random.below(9), 133) << 7 | random.below(128)));
      }
      check_decoding(stored);
    }
  }
}

// Scales run from the subnormals to the largest fp16, and the weights need up to 24 bits.
TEST_P(Linear, DecodesGgmlWeightsExactly) {
  SLOW_UNDER_SANITIZERS();
  Random random(5);
  for (const WeightFormat format : kGgmlFormats) {
    StoredMatrix stored(format, 128, is_fast() ? 768 : 256);
    for (uint8_t& code : stored.codes.values) code = random.below(256);
    const auto any_half = [&] { return static_cast<uint16_t>(random.below(0x7C00) | random.below(2) << 15); };
    for (int row = 0; row < stored.codes.rows; ++row) {
      for (int column = 0; column < stored.columns; column += 32) {
        set_ggml_scales(format, stored.codes[row], column, any_half(), any_half());
      }
    }
    check_decoding(stored);
  }
}

TEST_P(Linear, SmallGgml) {
  SLOW_UNDER_SANITIZERS();
  for (const WeightFormat format : kGgmlFormats) {
    check({format, 128, 2816}, LinearOutput::kFloat, std::array{1, 9, 17}, 24);
    check({format, 384, 256}, format < kIq4Xs ? LinearOutput::kSwiglu : LinearOutput::kBf16, std::array{1, 8, 33});
  }
  check({kQ5K, 384, 512}, LinearOutput::kBf16, kEdgeRowCounts);
}

TEST_P(Linear, ModelShapesOfGgml) {
  if (!is_fast()) GTEST_SKIP() << "too slow without a GPU";
  check({kQ5K, 9216, 6144}, LinearOutput::kBf16, model_row_counts());
  check({kQ80, 2 * 3072, 6144}, LinearOutput::kSwiglu, model_row_counts());
  check({kQ6K, 6144, 12288}, LinearOutput::kFloat, model_row_counts());
}

// A lone 1 rotates to one magnitude, so the bound is that of fp32 sums, and a codebook that rounded wrongly would show.
TEST_P(Linear, DecodesTrellisValuesExactly) {
  SLOW_UNDER_SANITIZERS();
  Random random(4);
  for (int bits = 1; bits <= kMaxTrellisBits; ++bits) {
    Weights weights = Weights::random(trellis_shape(128, {{{128, bits}}}), false, random);
    std::ranges::fill(weights.modules[0].input_factors, float_to_half(1));
    LinearProblem problem(backend(), 128, weights, LinearOutput::kFloat);
    const Table<float> got = run_on_identity(problem);
    ReferenceMatmul matmul(problem.weights);
    matmul.rotation_is_exact = true;
    std::vector<Estimates> expected(problem.rows());
    in_parallel(problem.rows(), [&](int row) { expected[row] = matmul(exactly(problem.input[row])); });
    EXPECT_TRUE(matches(got, [&](int row, int column) { return expected[row][column]; })) << bits << " bits";
  }
}

SLUICE_ON_EACH_BACKEND_AND_KIND(Linear);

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

// Adds what turning each block of 16 into integers may lose.
Estimates as_block_integers(Estimates values) {
  for (size_t first = 0; first < values.size(); first += 16) {
    const std::span block(values.data() + first, 16);
    double largest = 0;
    for (const Estimate& each : block) largest = std::max(largest, std::abs(each.value) + each.error);
    for (Estimate& each : block) each.error += kBlockIntegerError * largest;
  }
  return values;
}

// [row][pick][distinct output]
Table<Estimate> expert_formula(const ExpertProblem& problem, RowKind kind) {
  std::vector<std::pair<ReferenceMatmul, ReferenceMatmul>> matmuls;
  matmuls.reserve(problem.experts.size());
  for (const auto& expert : problem.experts) matmuls.emplace_back(expert.gate_up, expert.down);
  const bool integers = kind == RowKind::kDecode && problem.shape.decodes_in_integers();
  const auto as_input = [&](const Estimates& values) { return integers ? as_block_integers(values) : values; };
  Table<Estimate> expected(problem.rows(), problem.picks.width * problem.experts[0].down.distinct_outputs());
  in_parallel(problem.rows(), [&](int row) {
    auto next = expected[row].begin();
    for (int pick = 0; pick < problem.picks.width; ++pick) {
      const auto& [gate_up, down] = matmuls[problem.distinct_expert(row, pick)];
      const Estimates distinct = gate_up(as_input(exactly(problem.input[row])));
      Estimates inner(problem.shape.inner_width());
      for (size_t i = 0; i < inner.size(); ++i) inner[i] = rounded_to_bf16(distinct[i % distinct.size()]);
      next = std::ranges::transform(down(as_input(inner)), next, rounded_to_bf16).out;
    }
  });
  return expected;
}

Formula over_all_outputs(const Table<Estimate>& distinct, const ExpertSizes& sizes) {
  return [&distinct, width = sizes.hidden_width, period = distinct.width / sizes.picks_per_row](int row, int column) {
    return distinct[row][column / width * period + column % width % period];
  };
}

class Experts : public RowKindTest {
 protected:
  void check(const ExpertSizes& sizes, std::span<const int> row_counts) {
    ExpertProblem problem(backend(), row_counts.back(), sizes);
    const Table<Estimate> expected = expert_formula(problem, kind());
    for (const int rows : row_counts) {
      SCOPED_TRACE(fmt::format("{} then {}, {} of {} experts, {} rows", describe(problem.shape.gate_up),
                               describe(problem.shape.down), sizes.picks_per_row, sizes.experts, rows));
      ASSERT_TRUE(matches(problem.run({kind(), counting(rows)}), over_all_outputs(expected, sizes),
                          {"pick", sizes.hidden_width}));
    }
  }

  void check_small_shapes(WeightFormat format) {
    ASSERT_NO_FATAL_FAILURE(check({format, format, 128, 128, 1, 1}, kEdgeRowCounts));
    ASSERT_NO_FATAL_FAILURE(check({format, format, 256, 384, 4, 4}, kEdgeRowCounts));
    ASSERT_NO_FATAL_FAILURE(check({format, format, 384, 128, 13, 3}, kEdgeRowCounts));
  }

  void check_model_shape(WeightFormat format) {
    check({format, format}, is_fast() ? std::vector{1, 9, 33, 150} : std::vector{1, 5});
  }
};

TEST_P(Experts, SmallBf16) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kBf16);
}
TEST_P(Experts, SmallMxfp8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kMxfp8);
}
TEST_P(Experts, SmallNvfp4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kNvfp4);
}
TEST_P(Experts, SmallMxfp4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kMxfp4);
}
TEST_P(Experts, SmallFp8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kFp8);
}
TEST_P(Experts, SmallAffine3) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine3);
}
TEST_P(Experts, SmallAffine4) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine4);
}
TEST_P(Experts, SmallAffine8) {
  SLOW_UNDER_SANITIZERS();
  check_small_shapes(kAffine8);
}

TEST_P(Experts, Trellis) {
  SLOW_UNDER_SANITIZERS();
  check({kTrellis, kTrellis, 128, 128, 13, 3}, kEdgeRowCounts);
  check({kTrellis, kTrellis, 256, 640, 4, 2, {2, 4, 5}}, std::array{1, 9});
  check({kTrellis, kTrellis, 1152, 128, 4, 2, {6, 6, 1}}, std::array{1, 9});
  check({kTrellis, kTrellis, 128, 128, 4, 2, {7, 8, 4}}, std::array{1, 9});
}

TEST_P(Experts, ModelShapeOfTheConversions) {
  SLOW_UNDER_SANITIZERS();
  for (const WeightFormat format : {kMxfp4, kFp8, kAffine3, kAffine4}) {
    check({format, format}, is_fast() ? std::vector{1, 9, 150} : std::vector{1});
  }
  if (is_fast()) check({kTrellis, kTrellis}, std::array{1, 9});
}

TEST_P(Experts, PicksOfANullSlotAreLeftAlone) {
  SLOW_UNDER_SANITIZERS();
  for (const auto& [gated, down] :
       {std::pair{kAffine3, kAffine3}, {kTrellis, kTrellis}, {kIq1S, kQ2K}, {kIq1S, kNvfp4}}) {
    const int width = is_ggml(gated) ? 256 : 128;
    ExpertProblem problem(backend(), 11, {gated, down, width, width, 5, 2});
    const Table<float> whole = problem.run(problem.all_rows(kind()));
    problem.absent_expert = problem.picks[0][0];
    const Table<float> got = problem.run(problem.all_rows(kind()));
    EXPECT_TRUE(none_wrong(static_cast<int>(got.values.size()), [&](int index) -> std::string {
      if (problem.picks.values[index / width] == problem.absent_expert)
        return is_poison(got.values[index]) ? "" : "written";
      return got.values[index] == whole.values[index] ? "" : "changed";
    }));
  }
}

TEST_P(Experts, ModelShapeBf16) {
  SLOW_UNDER_SANITIZERS();
  check_model_shape(kBf16);
}
TEST_P(Experts, ModelShapeMxfp8) {
  SLOW_UNDER_SANITIZERS();
  check_model_shape(kMxfp8);
}
TEST_P(Experts, ModelShapeNvfp4) {
  SLOW_UNDER_SANITIZERS();
  check_model_shape(kNvfp4);
}

TEST_P(Experts, MixedFormats) {
  SLOW_UNDER_SANITIZERS();
  check({kNvfp4, kMxfp8, 256, 128, 8, 2}, std::array{1, 33});
  check({kBf16, kNvfp4, 128, 256, 8, 2}, std::array{1, 33});
}

TEST_P(Experts, Ggml) {
  SLOW_UNDER_SANITIZERS();
  check({kIq2Xs, kIq3Xxs, 256, 512, 13, 3}, is_fast() ? std::vector{1, 9, 33, 150} : std::vector{1, 9});
  check({kQ4K, kNvfp4, 512, 128, 4, 2}, std::array{1, 9});
  check({kNvfp4, kQ6K, 128, 256, 4, 2}, std::array{1, 9});
  if (is_fast()) check({kIq2Xs, kIq4Xs}, std::array{1, 9, 150});
}

TEST_P(Experts, MostExpertsAndPicks) {
  SLOW_UNDER_SANITIZERS();
  check({kNvfp4, kNvfp4, 128, 128, kMaxExperts, kMaxExpertsPerToken}, std::array{1, 9, 70});
  check({kMxfp4, kMxfp4, 128, 128, kMaxExperts, kMaxExpertsPerToken}, std::array{1, 9, 70});
}

SLUICE_ON_EACH_BACKEND_AND_KIND(Experts);

using GgmlGather = BackendTest;

TEST_P(GgmlGather, RoundsEachWeightOnce) {
  const std::vector<int32_t> indices{0, 127, 8, 23, 64, 8};
  for (Random random(6); const WeightFormat format : kGgmlFormats) {
    const Weights weights = Weights::random({format, 128, 2304}, false, random);
    const device::Buffer table = backend().device().allocate(weights.shape.bytes());
    weights.upload(backend().device(), table.get());
    backend().reserve(kLeastOpLimits);
    const Batch batch{.rows = counting(static_cast<int>(indices.size()))};
    Call call(backend().device(), batch);
    const GatherArgs args{.indices = call.constant("indices", indices),
                          .out = call.output<Bf16>("out", weights.shape.columns),
                          .ggml = Matrix{weights.shape, table.get()}};
    call.run([&] { backend().gather(args); });
    EXPECT_TRUE(matches(as_floats(call.read(args.out)), [&](int row, int column) {
      const auto weight = static_cast<float>(weights.stored.weight(indices[row] % kDistinctWeightRows, column));
      return Estimate{to_float(to_bf16(weight)), 0};
    })) << name_of(format);
  }
}

SLUICE_ON_EACH_BACKEND(GgmlGather);

using ExpertAccuracy = BackendTest;

// Both paths round twice to bf16, and the integers keep six bits more than that, so they must add next to nothing.
TEST_P(ExpertAccuracy, IntegerDecodeIsAsCloseAsPrefill) {
  SLOW_UNDER_SANITIZERS();
  const ExpertSizes sizes;
  ExpertProblem problem(backend(), 8, sizes);
  const Table<Estimate> distinct = expert_formula(problem, RowKind::kPrefill);
  const Formula formula = over_all_outputs(distinct, sizes);
  const auto relative_error = [&](RowKind kind) {
    const Table<float> got = problem.run(problem.all_rows(kind));
    double error_squares = 0;
    double squares = 0;
    for (int row = 0; row < got.rows; ++row) {
      for (int column = 0; column < got.width; ++column) {
        const double exact = formula(row, column).value;
        error_squares += (got[row][column] - exact) * (got[row][column] - exact);
        squares += exact * exact;
      }
    }
    return std::sqrt(error_squares / squares);
  };
  const double prefill = relative_error(RowKind::kPrefill);
  const double decode = relative_error(RowKind::kDecode);
  fmt::print("NVFP4 experts, relative RMS error on random weights: prefill {:.3e}, decode {:.3e}\n", prefill, decode);
  EXPECT_LT(prefill, kBf16Rounding);
  EXPECT_LT(decode, 1.1 * prefill);
}

// The GPUs' grid stays within the tolerances that were frozen without it.
TEST_P(ExpertAccuracy, PrefillOfSmallShapes) {
  SLOW_UNDER_SANITIZERS();
  using enum WeightFormat;
  for (const ExpertSizes& sizes : {ExpertSizes{kNvfp4, kNvfp4, 128, 128, 1, 1}, {kNvfp4, kNvfp4, 256, 384, 4, 4}}) {
    ExpertProblem problem(backend(), 150, sizes);
    const Table<Estimate> expected = expert_formula(problem, RowKind::kPrefill);
    EXPECT_TRUE(matches(problem.run(problem.all_rows(RowKind::kPrefill)), over_all_outputs(expected, sizes),
                        {"pick", sizes.hidden_width}));
  }
}

INSTANTIATE_TEST_SUITE_P(, ExpertAccuracy, testing::Values("cpu", "cpu_hopper", SLUICE_GPU_KERNEL_SETS),
                         backend_case_name);

}  // namespace
}  // namespace sluice::ops
