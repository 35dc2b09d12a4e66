// Products with weights: decoding, the linear operation and the routed experts.

#include <fmt/format.h>

#include "ops/checks.h"
#include "ops/pack.h"
#include "ops/weight_problems.h"

namespace sluice {
namespace {

using enum WeightFormat;
constexpr std::array kFormats{kBf16, kMxfp8, kNvfp4};

std::string describe(const MatrixShape& shape) {
  constexpr std::array kNames{"bf16", "mxfp8", "nvfp4"};
  return fmt::format("{} [{}, {}]", kNames[static_cast<int>(shape.format)], shape.rows, shape.columns);
}

using Estimates = std::vector<Estimate>;

Estimates exactly(std::span<const Bf16> values) {
  Estimates estimates(values.size());
  std::ranges::transform(values, estimates.begin(), [](Bf16 value) { return Estimate{to_float(value), 0}; });
  return estimates;
}

Estimate dot(std::span<const float> weights, double scale, const Estimates& input) {
  double sum = 0;
  double weight_squares = 0;
  double input_squares = 0;
  double error_squares = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const double weight = weights[i];
    sum += weight * input[i].value;
    weight_squares += weight * weight;
    input_squares += input[i].value * input[i].value;
    error_squares += (weight * input[i].error) * (weight * input[i].error);
  }
  const double adding = sum_error(static_cast<double>(weights.size())) * std::sqrt(weight_squares * input_squares);
  return {scale * sum, scale * (adding + independent_errors(error_squares))};
}

Estimate swiglu(Estimate gate, Estimate up) {
  constexpr double kSteepestSlope = 1.1;  // of g * sigmoid(1.702 g)
  const double clamped = std::min(gate.value, 7.0);
  const double gated = clamped / (1 + std::exp(-1.702 * clamped));
  const double linear = std::clamp(up.value, -7.0, 7.0) + 1;
  const double inherited = kSteepestSlope * gate.error * (std::abs(linear) + up.error) + std::abs(gated) * up.error;
  return {gated * linear, inherited + kFormulaError * (1 + std::abs(clamped)) * std::abs(gated * linear)};
}

// The fp64 product with a matrix, for its distinct rows.
class Product {
 public:
  explicit Product(const Weights& weights)
      : weights_(weights), first_(weights.stored.decode()), up_(weights.up ? weights.up->decode() : Table<float>()) {}

  Estimates operator()(const Estimates& input) const {
    Estimates out(first_.rows);
    for (int row = 0; row < first_.rows; ++row) {
      out[row] = dot(first_[row], weights_.stored.output_scale, input);
      if (weights_.up) out[row] = swiglu(out[row], dot(up_[row], weights_.up->output_scale, input));
    }
    return out;
  }

 private:
  const Weights& weights_;
  Table<float> first_;
  Table<float> up_;
};

class Linear : public RowKindTest {
 protected:
  // Stops at the first row count that fails.
  void check(const MatrixShape& shape, LinearOutput output, std::span<const int> row_counts, int out_padding = 0) {
    constexpr std::array kOutputNames{"bf16", "float", "swiglu"};
    LinearProblem problem(backend(), row_counts.back(), shape, output);
    problem.out_padding = out_padding;
    const Product product(problem.weights);
    std::vector<Estimates> sums(problem.rows());
    in_parallel(problem.rows(), [&](int row) { sums[row] = product(exactly(problem.input[row])); });
    const Formula formula = [&](int row, int column) {
      const Estimate sum = sums[row][column % kDistinctWeightRows];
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
    return device().is_gpu() ? std::vector{1, 8, 9, 17, 33, 129, 300} : std::vector{1, 17};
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
  void check_decoding(const StoredMatrix& stored) {
    const MatrixShape shape{stored.format, stored.codes.rows, stored.columns};
    LinearProblem problem(backend(), stored.columns, Weights{shape, stored}, LinearOutput::kFloat);
    problem.input = Table<Bf16>(stored.columns, stored.columns);
    for (int row = 0; row < problem.rows(); ++row) problem.input[row][row] = to_bf16(1);
    EXPECT_TRUE(matches(problem.run(problem.all_rows(kind())), [&](int input, int output) {
      const double weight = stored.element(output, input) * stored.block_scale(output, input);
      return Estimate{weight, weight != 0 && std::abs(weight) < kSmallestNormal ? kSmallestNormal : 0};
    }));
  }
};

TEST_P(Linear, SmallBf16) { check_small_shapes(kBf16); }
TEST_P(Linear, SmallMxfp8) { check_small_shapes(kMxfp8); }
TEST_P(Linear, SmallNvfp4) { check_small_shapes(kNvfp4); }
TEST_P(Linear, ModelShapesBf16) { check_model_shapes(kBf16); }
TEST_P(Linear, ModelShapesMxfp8) { check_model_shapes(kMxfp8); }
TEST_P(Linear, ModelShapesNvfp4) { check_model_shapes(kNvfp4); }
TEST_P(Linear, Router) { check({kBf16, 128 * kRouterTerms, 6144}, LinearOutput::kFloat, kEdgeRowCounts); }

TEST_P(Linear, HeadOfOverTwoGibibytes) {
  const MatrixShape head{kBf16, 200064, 6144};
  if (device().free_bytes() < 2 * head.bytes()) GTEST_SKIP() << "too little memory for the model's head";
  check(head, LinearOutput::kFloat, device().is_gpu() ? std::vector{1, 33} : std::vector{2});
}

TEST_P(Linear, DecodesEveryFiniteBf16) {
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

TEST_P(Linear, DecodesEveryMxfp8CodeUnderEveryScale) {
  StoredMatrix stored(kMxfp8, 256, 256);
  fill_scales(stored, kMaxMxfp8ScaleByte + 1);
  for (int row = 0; row < 256; ++row) {
    for (int column = 0; column < 256; ++column) {
      const int code = (column + 37 * row) % 256;
      stored.codes[row][column] = (code & 0x7F) == 0x7F ? 0 : code;
    }
  }
  check_decoding(stored);
}

TEST_P(Linear, DecodesEveryNvfp4CodeUnderEveryScale) {
  StoredMatrix stored(kNvfp4, 256, 128);
  fill_scales(stored, 0x7F);
  for (int row = 0; row < 256; ++row) {
    for (int pair = 0; pair < 64; ++pair) stored.codes[row][pair] = (pair + row) % 16 | (3 * pair + row / 16) % 16 << 4;
  }
  check_decoding(stored);
}

SLUICE_ON_EACH_BACKEND_AND_KIND(Linear);

TEST(StoredValues, ExactlyTheUndecodableOnesAreFoundWhereverTheyAre) {
  for (const WeightFormat format : kFormats) {
    EXPECT_TRUE(none_wrong(256, [&](int value) -> std::string {
      const bool bad_code = format == kMxfp8 && (value == 0x7F || value == 0xFF);
      const bool bad_scale = (format == kMxfp8 && value > 127 + 7) || (format == kNvfp4 && value >= 0x7F);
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
  std::vector<std::pair<Product, Product>> products;
  products.reserve(problem.experts.size());
  for (const auto& expert : problem.experts) products.emplace_back(expert.gate_up, expert.down);
  const bool integers = kind == RowKind::kReply && problem.shape.is_nvfp4();
  const auto as_input = [&](const Estimates& values) { return integers ? as_block_integers(values) : values; };
  Table<Estimate> expected(problem.rows(), problem.picks.width * kDistinctWeightRows);
  in_parallel(problem.rows(), [&](int row) {
    auto next = expected[row].begin();
    for (int pick = 0; pick < problem.picks.width; ++pick) {
      const auto& [gate_up, down] = products[problem.distinct_expert(row, pick)];
      const Estimates distinct = gate_up(as_input(exactly(problem.input[row])));
      Estimates inner(problem.shape.inner_width());
      for (size_t i = 0; i < inner.size(); ++i) inner[i] = rounded_to_bf16(distinct[i % distinct.size()]);
      next = std::ranges::transform(down(as_input(inner)), next, rounded_to_bf16).out;
    }
  });
  return expected;
}

Formula over_all_outputs(const Table<Estimate>& distinct, int width) {
  return [&distinct, width](int row, int column) {
    return distinct[row][column / width * kDistinctWeightRows + column % width % kDistinctWeightRows];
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
      ASSERT_TRUE(matches(problem.run({kind(), counting(rows)}), over_all_outputs(expected, sizes.hidden_width),
                          {"pick", sizes.hidden_width}));
    }
  }

  void check_small_shapes(WeightFormat format) {
    ASSERT_NO_FATAL_FAILURE(check({format, format, 128, 128, 1, 1}, kEdgeRowCounts));
    ASSERT_NO_FATAL_FAILURE(check({format, format, 256, 384, 4, 4}, kEdgeRowCounts));
    ASSERT_NO_FATAL_FAILURE(check({format, format, 384, 128, 13, 3}, kEdgeRowCounts));
  }

  void check_model_shape(WeightFormat format) {
    check({format, format}, device().is_gpu() ? std::vector{1, 9, 33, 150} : std::vector{1, 5});
  }
};

TEST_P(Experts, SmallBf16) { check_small_shapes(kBf16); }
TEST_P(Experts, SmallMxfp8) { check_small_shapes(kMxfp8); }
TEST_P(Experts, SmallNvfp4) { check_small_shapes(kNvfp4); }
TEST_P(Experts, ModelShapeBf16) { check_model_shape(kBf16); }
TEST_P(Experts, ModelShapeMxfp8) { check_model_shape(kMxfp8); }
TEST_P(Experts, ModelShapeNvfp4) { check_model_shape(kNvfp4); }

TEST_P(Experts, MixedFormats) {
  check({kNvfp4, kMxfp8, 256, 128, 8, 2}, std::array{1, 33});
  check({kBf16, kNvfp4, 128, 256, 8, 2}, std::array{1, 33});
}

TEST_P(Experts, MostExpertsAndPicks) {
  check({kNvfp4, kNvfp4, 128, 128, kMaxExperts, kMaxExpertsPerToken}, std::array{1, 9, 70});
}

SLUICE_ON_EACH_BACKEND_AND_KIND(Experts);

using ExpertAccuracy = BackendTest;

// Both paths round twice to bf16, and the integers keep six bits more than that, so they must add next to nothing.
TEST_P(ExpertAccuracy, IntegerReplyPathIsAsCloseAsThePromptPath) {
  const ExpertSizes sizes;
  ExpertProblem problem(backend(), 8, sizes);
  const Table<Estimate> distinct = expert_formula(problem, RowKind::kPrompt);
  const Formula formula = over_all_outputs(distinct, sizes.hidden_width);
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
  const double prompt = relative_error(RowKind::kPrompt);
  const double reply = relative_error(RowKind::kReply);
  fmt::print("NVFP4 experts, relative RMS error on random weights: prompt {:.3e}, reply {:.3e}\n", prompt, reply);
  EXPECT_LT(prompt, kBf16Rounding);
  EXPECT_LT(reply, 1.1 * prompt);
}

SLUICE_ON_EACH_BACKEND(ExpertAccuracy);

}  // namespace
}  // namespace sluice
