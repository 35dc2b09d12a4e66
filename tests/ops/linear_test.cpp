// Dense weights of every format: their decoding, the linear operation, and the gathering of rows.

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

class Linear : public RowKindTest {
 protected:
  // Stops at the first row count that fails.
  void check(const MatrixShape& shape, LinearOutput output, std::span<const int> wanted_counts, int padding = 0) {
    const std::vector<int> row_counts = affordable(wanted_counts);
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
    for (const auto& [rows, columns] :
         {std::pair{128, 128}, {384, 256}, {256, 384}, {is_emulated() ? 128 : 640, 1152}}) {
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

// Some back ends multiply in fp16, whose range is far smaller than bf16's.
TEST_P(Linear, GgmlTakesRowsOfAnyMagnitude) {
  SLOW_UNDER_SANITIZERS();
  for (const WeightFormat format : {kQ2K, kQ5K, kQ80, kIq2Xs}) {
    LinearProblem problem(backend(), 9, MatrixShape{format, 128, 512}, LinearOutput::kFloat);
    for (int row = 0; row < problem.rows(); ++row) {
      // The middle row has the largest totals that its magnitude allows.
      for (Bf16& value : problem.input[row]) {
        value = to_bf16(row == 4 ? 255.0F / 128 : std::ldexp(to_float(value), 20 * row - 80));
      }
    }
    const ReferenceMatmul matmul(problem.weights);
    std::vector<Estimates> sums(problem.rows());
    in_parallel(problem.rows(), [&](int row) { sums[row] = matmul(exactly(problem.input[row])); });
    EXPECT_TRUE(matches(problem.run(problem.all_rows(kind())), [&](int row, int column) {
      return sums[row][column % sums[row].size()];
    })) << name_of(format);
  }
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

class SplitBf16 : public BackendTest {
 protected:
  void expect_bits_of_bf16(const StoredMatrix& stored, int outputs, std::span<const int> wanted_counts) {
    const std::vector<int> row_counts = affordable(wanted_counts);
    const auto outputs_in = [&](WeightFormat format) {
      LinearProblem problem(backend(), row_counts.back(), Weights{{format, outputs, stored.columns}, stored},
                            LinearOutput::kFloat);
      problem.input = Random(1).bf16s(row_counts.back(), stored.columns);
      std::vector<std::vector<float>> all;
      all.reserve(row_counts.size());
      for (const int rows : row_counts) all.push_back(problem.run({RowKind::kDecode, counting(rows)}).values);
      return all;
    };
    EXPECT_TRUE(outputs_in(kSplitBf16) == outputs_in(kBf16));
  }
};

// An odd factor scatters the values, so a tile's row has exponents from all over the range.
TEST_P(SplitBf16, DecodesEveryFiniteValueInOrderAndScattered) {
  SLOW_UNDER_SANITIZERS();
  for (const size_t factor : {1, 40503}) {
    StoredMatrix stored(kBf16, 256, 256);
    for (size_t place = 0; place <= 0xFFFF; ++place) {
      const auto bits = static_cast<uint16_t>(place * factor);
      if ((bits & 0x7F80) != 0x7F80) set_value(stored.codes.values, place, bits);
    }
    LinearProblem problem(backend(), 256, Weights{{kSplitBf16, 256, 256}, stored}, LinearOutput::kFloat);
    problem.input = Table<Bf16>(256, 256);
    for (int row = 0; row < 256; ++row) problem.input[row][row] = to_bf16(1);
    EXPECT_TRUE(matches(problem.run(problem.all_rows(RowKind::kDecode)), [&](int input, int output) {
      const double weight = stored.weight(output, input);
      return Estimate{weight, weight != 0 && std::abs(weight) < kSmallestNormal ? kSmallestNormal : 0};
    }));
  }
}

// The zeros need their upper bits, in a few tiles of each strip. Without those they would be far from zero.
StoredMatrix random_bf16_with_zeros(int columns) {
  Random random(columns);
  StoredMatrix stored = StoredMatrix::random(kBf16, columns, random);
  for (int row = 0; row < stored.codes.rows; ++row) set_value(stored.codes[row], random.below(columns), uint16_t{0});
  return stored;
}

TEST_P(SplitBf16, GivesTheBitsOfBf16) {
  for (const int columns : {128, 2688}) expect_bits_of_bf16(random_bf16_with_zeros(columns), 128, std::array{1, 9, 33});
}

TEST_P(SplitBf16, HeadOfOverTwoGibibytes) {
  SLOW_UNDER_SANITIZERS();
  const MatrixShape head{kSplitBf16, 200064, 6144};
  if (device().free_bytes() < 2 * head.bytes() || !can_allocate(head.bytes()))
    GTEST_SKIP() << "too little memory for the model's head";
  expect_bits_of_bf16(random_bf16_with_zeros(head.columns), head.rows, is_fast() ? std::vector{1, 33} : std::vector{2});
}

SLUICE_ON_EACH_BACKEND(SplitBf16);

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

}  // namespace
}  // namespace sluice::ops
