// The routed experts' matmuls, for every format of weights.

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
  void check(const ExpertSizes& sizes, std::span<const int> wanted_counts) {
    const std::vector<int> row_counts = affordable(wanted_counts);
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
       {std::pair{kAffine3, kAffine3}, {kTrellis, kTrellis}, {kIq1S, kQ2K}, {kIq1S, kNvfp4}, {kNvfp4, kNvfp4}}) {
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
  check({kTrellis, kMxfp8, 128, 128, 8, 2}, std::array{1, 33});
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

using ExpertAccuracy = BackendTest;

// Both paths round twice to bf16, and the integers keep six bits more than that, so they must add next to nothing.
void expect_decode_as_close_as_prefill(Backend& backend, const ExpertSizes& sizes) {
  ExpertProblem problem(backend, 8, sizes);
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
  fmt::print("{} experts, relative RMS error on random weights: prefill {:.3e}, decode {:.3e}\n",
             name_of(sizes.down_format), prefill, decode);
  EXPECT_LT(prefill, kBf16Rounding);
  EXPECT_LT(decode, 1.1 * prefill);
}

TEST_P(ExpertAccuracy, IntegerDecodeIsAsCloseAsPrefill) {
  SLOW_UNDER_SANITIZERS();
  expect_decode_as_close_as_prefill(backend(), {});
  for (const WeightFormat format : {kMxfp4, kAffine3, kMxfp8, kBf16})
    expect_decode_as_close_as_prefill(backend(), {format, format, 512, 256, 8});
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
