// What goes into the paged cache, which blocks are chosen from it, and what attention reads from them.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ops/cache_codes.h"
#include "ops/support/cache_problems.h"
#include "ops/support/checks.h"
#include "support/labels.h"

namespace sluice::ops {
namespace {

constexpr ColumnGroups kHeads{"head", kHeadWidth};
constexpr std::array kPackedFormats{CacheFormat::kFp8, CacheFormat::kNvfp4};
using Head = std::array<double, kHeadWidth>;

Head to_doubles(std::span<const Bf16> row, int head = 0) {
  Head values{};
  for (int i = 0; i < kHeadWidth; ++i) values[i] = to_float(row[head * kHeadWidth + i]);
  return values;
}

Estimate dot(const Head& query, const Bf16* key) {
  double sum = 0;
  double query_squares = 0;
  double key_squares = 0;
  for (int i = 0; i < kHeadWidth; ++i) {
    const double value = to_float(key[i]);
    sum += query[i] * value;
    query_squares += query[i] * query[i];
    key_squares += value * value;
  }
  return {sum, sum_error(kHeadWidth) * std::sqrt(query_squares * key_squares)};
}

void edit_projections(CacheProblem& problem, const std::function<float(float)>& edit) {
  for (Bf16& value : problem.projections.values) value = to_bf16(edit(to_float(value)));
}

// Sequence 0's plane, up to the last row.
void edit_plane(CacheProblem& problem, int plane, const std::function<float(float old, int position, int i)>& edit) {
  for (int position = 0; position <= problem.position(problem.rows() - 1); ++position) {
    const std::span<const Bf16> old = problem.cache.at(0, position, plane);
    CachedHead head;
    for (int i = 0; i < kHeadWidth; ++i) head[i] = to_bf16(edit(to_float(old[i]), position, i));
    problem.cache.write(0, position, plane, head);
  }
}

// Gives neighbouring groups and positions other sizes, from below the formats' smallest steps up, so that a scale taken
// from the wrong place shows.
void vary_sizes(CacheProblem& problem, int plane) {
  edit_plane(problem, plane, [](float value, int position, int i) {
    return std::ldexp(value, 1 - static_cast<int>(mix64(position * kGroupsPerHead + i / kCacheGroup) % 12));
  });
}

void norm_and_rotate(const HeadsProblem& problem, int row, int head, std::span<const float> weight, Estimate* out) {
  Head x = to_doubles(problem.projections[row], head);
  const double root = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / kHeadWidth + problem.epsilon);
  const double relative_error = sum_error(kHeadWidth) + kFormulaError;
  for (int i = 0; i < kHeadWidth; ++i) {
    x[i] = x[i] / root * (1.0 + weight[i]);
    out[i] = rounded_to_bf16({x[i], relative_error * std::abs(x[i])});
  }
  for (int i = 0; i < 32; ++i) {
    const double angle = static_cast<float>(problem.position(row)) * problem.frequencies[i];
    const double c = std::cos(angle) * problem.amplitude;
    const double s = std::sin(angle) * problem.amplitude;
    const double error = relative_error * problem.amplitude * (std::abs(x[i]) + std::abs(x[i + 32]));
    out[i] = rounded_to_bf16({x[i] * c - x[i + 32] * s, error});
    out[i + 32] = rounded_to_bf16({x[i + 32] * c + x[i] * s, error});
  }
}

Table<Estimate> heads_formula(const HeadsProblem& problem) {
  const int n = problem.layout.kv_heads;
  Table<Estimate> expected(problem.rows(), problem.layout.width());
  in_parallel(problem.rows(), [&](int row) {
    for (int head = 0; head < problem.layout.heads(); ++head) {
      Estimate* out = &expected[row][head * kHeadWidth];
      if (head >= 17 * n && head < 18 * n) {
        std::ranges::transform(to_doubles(problem.projections[row], head), out,
                               [](double v) { return Estimate{v, 0}; });
      } else {
        const int norm = head < 16 * n ? 0 : head < 17 * n ? 1 : head < 19 * n ? 2 : 3;
        norm_and_rotate(problem, row, head, problem.norms[norm], out);
      }
    }
  });
  return expected;
}

// What is wrong with one head's blocks. Only scores within rounding of each other, and not equal, may swap.
std::string selection_fault(const SelectionProblem& problem, int row, int head, std::span<const float> got) {
  const int own = problem.position(row) / kBlockTokens;
  const int count = std::min(problem.rule.kept, own + 1);
  std::vector<bool> chosen(own + 1);
  for (int i = 0; i < problem.rule.kept; ++i) {
    if (i >= count ? got[i] != -1 : got[i] > own || got[i] <= (i == 0 ? -1 : got[i - 1])) return "is malformed";
    if (i < count) chosen[static_cast<int>(got[i])] = true;
  }
  const Head query = to_doubles(problem.projections[row], problem.layout.first_index_query() + head);
  if (count == own + 1 || std::isnan(query[0])) return {};

  std::vector<Estimate> scores(own + 1, {INFINITY, 0});
  for (int block = problem.rule.initial; block <= own - problem.rule.local; ++block) {
    const Bf16* keys = problem.cache.at(problem.sequence(row), block * kBlockTokens, problem.index_plane()).data();
    scores[block].value = -INFINITY;
    for (int token = 0; token < kBlockTokens; ++token) {
      const Estimate score = dot(query, keys + token * kHeadWidth);
      scores[block] = {std::max(scores[block].value, score.value), std::max(scores[block].error, score.error)};
    }
  }
  for (const float each : got) {
    const int in = static_cast<int>(each);
    for (int out = 0; out <= own; ++out) {
      const bool better = scores[out].value - scores[out].error > scores[in].value + scores[in].error;
      if (chosen[out] || !(better || (scores[out].value == scores[in].value && out < in))) continue;
      return fmt::format("has {} (score {}) but not {} ({})", in, scores[in].value, out, scores[out].value);
    }
  }
  return {};
}

void attend(const AttentionProblem& problem, int row, int head, Estimate* out) {
  const Head query = to_doubles(problem.projections[row], head);
  const int kv_head = head / 16;
  std::vector<double> weights;
  std::vector<const Bf16*> values;
  double score_error = 0;
  for (const int block : problem.blocks(row, kv_head)) {
    const int first = block * kBlockTokens;
    const Bf16* key = problem.cache.at(problem.sequence(row), first, kv_head).data();
    const Bf16* value = problem.cache.at(problem.sequence(row), first, problem.value_plane(kv_head)).data();
    for (int token = 0; token < kBlockTokens && first + token <= problem.position(row); ++token) {
      const Estimate score = dot(query, key + token * kHeadWidth);
      weights.push_back(score.value / std::sqrt(128.0));
      values.push_back(value + token * kHeadWidth);
      score_error = std::max(score_error, score.error / std::sqrt(128.0) + kFormulaError * std::abs(weights.back()));
    }
  }
  const double best = std::ranges::max(weights);
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - best);

  Head sums{};
  Head magnitudes{};
  Head term_squares{};
  double probability_squares = 0;
  for (size_t token = 0; token < weights.size(); ++token) {
    const double probability = weights[token] / total;
    probability_squares += probability * probability;
    for (int i = 0; i < kHeadWidth; ++i) {
      const double term = probability * to_float(values[token][i]);
      sums[i] += term;
      magnitudes[i] += std::abs(term);
      term_squares[i] += term * term;
    }
  }
  // Errors in the probabilities reach the weighted sum, and may reach its divisor too.
  const double in_fp32 = 2 * (score_error + kFormulaError + sum_error(static_cast<double>(weights.size())));
  for (int i = 0; i < kHeadWidth; ++i) {
    const double in_bf16 =
        kBf16Rounding * independent_errors(term_squares[i] + sums[i] * sums[i] * probability_squares);
    out[i] = rounded_to_bf16({sums[i], in_bf16 + in_fp32 * magnitudes[i]});
  }
}

// The first and last rows in full. Each row between has one query head of each KV head, in turn.
Table<Estimate> attention_formula(const AttentionProblem& problem) {
  const int heads = problem.layout.first_key();
  Table<Estimate> expected(problem.rows(), heads * kHeadWidth, kAnyFinite);
  in_parallel(problem.rows() * heads, [&](int index) {
    const int row = index / heads;
    const int head = index % heads;
    if (row == 0 || row == problem.rows() - 1 || head % 16 == (row + row / 16 + head / 16) % 16) {
      attend(problem, row, head, &expected[row][head * kHeadWidth]);
    }
  });
  return expected;
}

class PrepareHeads : public RowKindTest {
 protected:
  static testing::AssertionResult is_right(HeadsProblem& problem) {
    return matches(problem.run(problem.all_rows(kind())), heads_formula(problem), kHeads);
  }
};

TEST_P(PrepareHeads, ModelShapeAtEachRowCount) {
  SLOW_UNDER_SANITIZERS();
  HeadsProblem problem(backend(), {{2, 0, 5}, {0, 120, 140}, {3, 2047, 155}}, {});
  const Table<Estimate> expected = heads_formula(problem);
  for (const int rows : kEdgeRowCounts) {
    ASSERT_TRUE(matches(problem.run({kind(), counting(rows)}), expected, kHeads)) << rows << " rows";
  }
}

TEST_P(PrepareHeads, OtherHeadCountsWithAndWithoutIndexHeads) {
  for (const int kv_heads : {1, 2, 4, 9}) {
    for (const bool indexed : {true, false}) {
      HeadsProblem problem(backend(), {{1, 126, 4}, {0, 700, 3}}, {kv_heads, indexed});
      ASSERT_TRUE(is_right(problem)) << kv_heads << " KV heads, indexed " << indexed;
    }
  }
}

TEST_P(PrepareHeads, FarPositionsAndAnAmplitude) {
  HeadsProblem problem(backend(), {{0, 1048575 - 8, 9}, {1, 524287, 3}, {2, 105610, 10}, {3, 32767, 2}}, {});
  EXPECT_TRUE(is_right(problem));
  problem.amplitude = 1.06931F;
  EXPECT_TRUE(is_right(problem));
}

TEST_P(PrepareHeads, HeadsSmallerThanEpsilon) {
  HeadsProblem problem(backend(), {{0, 9, 3}}, {});
  edit_projections(problem, [](float value) { return value * 5e-4F; });
  std::ranges::fill(problem.projections[1], Bf16{});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(PrepareHeads, FarPages) {
  if (!can_allocate(kFarPoolBytes)) GTEST_SKIP() << "too little memory";
  HeadsProblem problem(backend(), {{0, 127, 2}, {1, 255, 2}, {2, 383, 2}}, {.far_pages = true});
  EXPECT_TRUE(is_right(problem));
}

// The cases above check the bf16 heads. From those, the host's code gives the only right bytes.
TEST_P(PrepareHeads, PackedFormatsStoreTheHostsBytes) {
  SLOW_UNDER_SANITIZERS();
  const auto run = [&](CacheFormat format) {
    HeadsProblem problem(backend(), {{1, 120, 136}, {0, 1048575, 1}}, {.format = format});
    // The values are stored as they come, so they go through every bf16 in order, and then some of wilder sizes.
    Random random(7);
    for (int i = 0; i < problem.rows() * 512; ++i) {
      const Bf16 wild = to_bf16(std::ldexp(random.bell(), i / kCacheGroup % 32 - 16));
      problem.projections[i / 512][problem.layout.first_value() * kHeadWidth + i % 512] =
          i < 65536 ? Bf16{static_cast<uint16_t>(i)} : wild;
    }
    const Table<float> heads = problem.run(problem.all_rows(kind()));
    return std::pair(std::vector(heads[3].begin(), heads[3].begin() + 64 * kHeadWidth), problem.stored);
  };
  const auto [queries, plain] = run(CacheFormat::kBf16);
  for (const CacheFormat format : kPackedFormats) {
    const auto [same_queries, packed] = run(format);
    EXPECT_TRUE(same_queries == queries) << name_of(format);
    const int heads = static_cast<int>(plain.size() / sizeof(CachedHead));
    const size_t head_bytes = head_code_bytes(format) + head_scale_bytes(format);
    ASSERT_EQ(packed.size(), heads * head_bytes);
    EXPECT_TRUE(none_wrong(heads, [&](int head) -> std::string {
      std::vector<std::byte> plane(plane_bytes(format));
      store_head(format, reinterpret_cast<const Bf16*>(&plain[head * sizeof(CachedHead)]), plane.data(), 0);
      plane.erase(plane.begin() + codes_offset(format, 1), plane.begin() + scales_offset(format, 0));
      const std::span got = std::span(packed).subspan(head * head_bytes, head_bytes);
      if (std::ranges::equal(got, std::span(plane).first(head_bytes))) return {};
      return fmt::format("{}: row {}, cached head {}", name_of(format), head / 9, head % 9);
    }));
  }
}

SLUICE_ON_EACH_BACKEND_AND_KIND(PrepareHeads);

class SelectBlocks : public RowKindTest {
 protected:
  static testing::AssertionResult is_right(SelectionProblem& problem) {
    const Table<float> got = problem.run(problem.all_rows(kind()));
    return none_wrong(got.rows, [&](int row) -> std::string {
      for (int head = 0; head < problem.layout.kv_heads; ++head) {
        const std::span blocks = got[row].subspan(head * problem.rule.kept, problem.rule.kept);
        const std::string fault = selection_fault(problem, row, head, blocks);
        if (!fault.empty())
          return fmt::format("position {} head {}: {} {}", problem.position(row), head, blocks, fault);
      }
      return {};
    });
  }
};

TEST_P(SelectBlocks, ShortSequencesKeepEveryBlock) {
  SelectionProblem problem(backend(), {{0, 0, 130}, {1, 1915, 133}}, {});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, AroundTheFirstChoice) {
  SelectionProblem problem(backend(), {{2, 2040, 145}, {0, 2048, 1}, {1, 300, 7}, {3, 4090, 33}}, {});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, OneRow) {
  SelectionProblem problem(backend(), {{0, 9000, 1}}, {});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, HundredsOfBlocks) {
  SelectionProblem problem(backend(), {{1, 2500, 2}, {0, 530 * kBlockTokens - 4, 9}}, {.kv_heads = 2});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, OtherHeadCounts) {
  for (const int kv_heads : {1, 2, 9}) {
    SelectionProblem problem(backend(), {{1, 2800, 37}, {0, 2300, 3}}, {kv_heads});
    EXPECT_TRUE(is_right(problem)) << kv_heads << " KV heads";
  }
}

TEST_P(SelectBlocks, OtherRules) {
  SelectionProblem problem(backend(), {{0, 100, 2}, {1, 510, 4}, {2, 4094, 4}, {3, 8950, 17}}, {});
  for (const SelectionRule rule : {SelectionRule{4, 0, 1}, {32, 0, 1}, {16, 2, 3}, {4, 1, 2}, {5, 2, 3}, {1, 0, 1}}) {
    problem.rule = rule;
    EXPECT_TRUE(is_right(problem)) << "kept " << rule.kept << ", initial " << rule.initial << ", local " << rule.local;
  }
}

// Small integers add exactly in any order, and leave few different scores.
TEST_P(SelectBlocks, TiesGoToTheLowerBlock) {
  SelectionProblem problem(backend(), {{0, 70 * kBlockTokens - 10, 20}}, {});
  edit_projections(problem, [](float value) { return std::trunc(value / 2.5F); });
  edit_plane(problem, problem.index_plane(), [](float value, int, int) { return std::trunc(value / 1.5F); });
  std::ranges::fill(problem.projections[3], Bf16{});
  EXPECT_TRUE(is_right(problem));
}

// A GPU bounds the kept scores by the best of every 32nd block, which here lets through more than it lists at once.
TEST_P(SelectBlocks, ScoresThatRepeatEvery32Blocks) {
  SelectionProblem problem(backend(), {{0, 200 * kBlockTokens, 1}}, {.kv_heads = 1});
  edit_projections(problem, [](float value) { return std::abs(value); });
  edit_plane(problem, problem.index_plane(),
             [](float value, int position, int) { return position / kBlockTokens % 32 < 13 ? 8 + value : value; });
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, EveryScoreNegative) {
  SelectionProblem problem(backend(), {{0, 5000, 9}}, {});
  edit_projections(problem, [](float value) { return -std::abs(value); });
  edit_plane(problem, problem.index_plane(), [](float value, int, int) { return std::abs(value); });
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, NanQueriesStillGiveValidBlocks) {
  SelectionProblem problem(backend(), {{0, 3000, 5}, {1, 200, 1}}, {});
  problem.spoil(2);
  problem.spoil(5);
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, FarPages) {
  if (!can_allocate(kFarPoolBytes)) GTEST_SKIP() << "too little memory";
  SelectionProblem problem(backend(), {{0, 3000, 5}}, {.far_pages = true});
  EXPECT_TRUE(is_right(problem));
}

TEST_P(SelectBlocks, PackedFormats) {
  SLOW_UNDER_SANITIZERS();
  for (const CacheFormat format : kPackedFormats) {
    for (const int kv_heads : {4, 9}) {
      SelectionProblem problem(backend(), {{1, 2040, 20}, {2, 300, 2}, {0, 9000, 17}}, {kv_heads, true, false, format});
      vary_sizes(problem, problem.index_plane());
      EXPECT_TRUE(is_right(problem)) << name_of(format) << ", " << kv_heads << " KV heads";
    }
  }
}

SLUICE_ON_EACH_BACKEND_AND_KIND(SelectBlocks);

class SelectBlocksInPrefill : public SelectBlocks {};

// A back end may keep the scores of only some of a long run's rows at a time.
TEST_P(SelectBlocksInPrefill, RunOfThousandsOfRows) {
  SLOW_UNDER_SANITIZERS();
  SelectionProblem problem(backend(), {{1, 900, 3}, {0, 50, 2500}}, {.kv_heads = 2});
  problem.rule.kept = 4;
  EXPECT_TRUE(is_right(problem));
}

INSTANTIATE_TEST_SUITE_P(Prefill, SelectBlocksInPrefill, testing::Values("cpu", "cuda", "hip", "vulkan"),
                         backend_case_name);

class Attention : public RowKindTest {
 protected:
  static testing::AssertionResult is_right(AttentionProblem& problem) {
    return matches(problem.run(problem.all_rows(kind())), attention_formula(problem), kHeads);
  }

  void check(const std::vector<Stretch>& stretches, int kv_heads, int kept, CacheFormat format = CacheFormat::kBf16) {
    AttentionProblem problem(backend(), stretches, {kv_heads, kept > 0, false, format}, kept);
    EXPECT_TRUE(is_right(problem)) << kv_heads << " KV heads, " << kept << " blocks kept";
  }

  void check_row_counts(int kept) {
    AttentionProblem problem(backend(), {{0, 0, kEdgeRowCounts.back()}}, {1, kept > 0}, kept);
    const Table<Estimate> expected = attention_formula(problem);
    for (const int rows : kEdgeRowCounts) {
      ASSERT_TRUE(matches(problem.run({kind(), counting(rows)}), expected, kHeads)) << rows << " rows";
    }
  }

  // Equal scores, and values that mark each position's place in its block: one key too many or too few then shows.
  void check_counting(int kept, CacheFormat format = CacheFormat::kBf16) {
    AttentionProblem problem(backend(), {{0, 2290, 40}}, {1, kept > 0, false, format}, kept);
    edit_projections(problem, [](float) { return 0.0F; });
    edit_plane(problem, problem.value_plane(0),
               [](float, int position, int i) { return position % kBlockTokens == i ? 1.0F : 0.0F; });
    EXPECT_TRUE(is_right(problem));
  }
};

const std::vector<Stretch> kMixedRuns{{3, 2555, 12}, {0, 0, 1}, {4, 127, 2}, {1, 2040, 17}, {2, 250, 9}, {1, 2175, 1}};

TEST_P(Attention, SparseFromPositionZero) { check_row_counts(16); }
TEST_P(Attention, FullFromPositionZero) { check_row_counts(0); }
TEST_P(Attention, SparseOneRow) { check({{0, 5000, 1}}, 4, 16); }
TEST_P(Attention, FullOneRow) { check({{0, 5000, 1}}, 4, 0); }
TEST_P(Attention, SparseMixedRuns) { check(kMixedRuns, 4, 16); }
TEST_P(Attention, FullMixedRuns) { check(kMixedRuns, 4, 0); }
TEST_P(Attention, SparseLongRunFromMidBlock) { check({{0, 3003, 150}}, 2, 16); }
TEST_P(Attention, SparseRunAcrossTheChangeOfKernel) { check({{0, 4030, 150}}, 2, 16); }
TEST_P(Attention, FullLongRunFromMidBlock) { check({{0, 1003, 150}}, 2, 0); }
TEST_P(Attention, FullOverHundredsOfBlocks) { check({{0, 260 * kBlockTokens - 2, 4}, {1, 70, 1}}, 1, 0); }
TEST_P(Attention, SparseCountsEachKeyOnce) { check_counting(16); }
TEST_P(Attention, FullCountsEachKeyOnce) { check_counting(0); }

TEST_P(Attention, OtherHeadCountsAndSelectionSizes) {
  check({{1, 1270, 20}, {0, 5, 3}}, 9, 4);
  check({{1, 380, 9}, {0, 5, 3}}, 9, 0);
  check({{1, 5110, 20}, {0, 3000, 3}}, 1, 32);
  check({{0, 630, 20}}, 2, 1);
  check({{0, 1270, 20}}, 2, 5);
}

TEST_P(Attention, ScoresFarBeyondTheRangeOfExp) {
  for (const int kept : {16, 0}) {
    for (const bool all_negative : {false, true}) {
      AttentionProblem problem(backend(), {{0, 2300, 9}}, {1, kept > 0}, kept);
      edit_projections(problem, [&](float value) { return all_negative ? -16 * std::abs(value) : 32 * value; });
      if (all_negative) edit_plane(problem, 0, [](float value, int, int) { return std::abs(value); });
      EXPECT_TRUE(is_right(problem)) << kept << " blocks kept, all negative " << all_negative;
    }
  }
}

TEST_P(Attention, FarPages) {
  if (!can_allocate(kFarPoolBytes)) GTEST_SKIP() << "too little memory";
  for (const int kept : {16, 0}) {
    AttentionProblem problem(backend(), {{0, 1500, 3}}, {.kv_heads = 1, .far_pages = true}, kept);
    EXPECT_TRUE(is_right(problem)) << kept << " blocks kept";
  }
}

TEST_P(Attention, PackedFormats) {
  SLOW_UNDER_SANITIZERS();
  for (const CacheFormat format : kPackedFormats) {
    SCOPED_TRACE(name_of(format));
    check(kMixedRuns, 2, 16, format);
    check({{0, 4090, 12}}, 1, 16, format);
    check({{1, 0, 140}, {0, 2300, 3}}, 1, 0, format);
    check_counting(16, format);
    AttentionProblem problem(backend(), {{0, 250, 20}}, {.kv_heads = 1, .format = format}, 2);
    vary_sizes(problem, 0);
    vary_sizes(problem, problem.value_plane(0));
    EXPECT_TRUE(is_right(problem));
  }
}

// Position 0 has one key, of weight 1, so its output is its value. A sequence for each code shows them all exactly.
TEST_P(Attention, PackedFormatsReadEveryCodeExactly) {
  SLOW_UNDER_SANITIZERS();
  std::vector<Stretch> sequences(128);
  std::ranges::generate(sequences, [next = 0]() mutable { return Stretch{next++}; });
  for (const CacheFormat format : kPackedFormats) {
    AttentionProblem problem(backend(), sequences, {.kv_heads = 1, .indexed = false, .format = format}, 0);
    edit_projections(problem, [](float) { return 0.0F; });
    for (int row = 0; row < problem.rows(); ++row) {
      CachedHead head;
      for (int i = 0; i < kHeadWidth; ++i) {
        const float signed_code = from_e4m3((row + i) % 127 | (i % 2) << 7);
        const float scaled_code = from_e2m1(i + i / kCacheGroup) * from_e4m3((row + i / kCacheGroup) % 127);
        head[i] = to_bf16(format == CacheFormat::kFp8 ? signed_code : scaled_code);
      }
      problem.cache.write(row, 0, problem.value_plane(0), head);
    }
    const Formula value = [&](int row, int column) {
      return Estimate{to_float(problem.cache.at(row, 0, problem.value_plane(0))[column % kHeadWidth]), 0};
    };
    EXPECT_TRUE(matches(problem.run(problem.all_rows(kind())), value, kHeads)) << name_of(format);
  }
}

TEST_P(Attention, NonFiniteKeysAndValuesReachTheOutputInEveryFormat) {
  for (const CacheFormat format : kCacheFormats) {
    AttentionProblem problem(backend(), {{0, 200}, {1, 200}, {2, 200}, {3, 200}}, {.kv_heads = 1, .format = format}, 0);
    const auto spoil = [&](int sequence, int plane, float value) {
      CachedHead head{};
      head[77] = to_bf16(value);
      problem.cache.write(sequence, 45, plane, head);
    };
    spoil(0, 0, NAN);
    spoil(1, problem.value_plane(0), NAN);
    spoil(2, problem.value_plane(0), -INFINITY);
    spoil(3, problem.value_plane(0), 1e30F);
    const Table<float> got = problem.run(problem.all_rows(kind()));
    for (int row = 0; row < got.rows; ++row) {
      EXPECT_EQ(std::isfinite(got[row][77]), row == 3) << name_of(format) << ", row " << row;
    }
  }
}

SLUICE_ON_EACH_BACKEND_AND_KIND(Attention);

}  // namespace
}  // namespace sluice::ops
