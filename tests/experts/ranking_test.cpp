#include "experts/ranking.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "experts/directory.h"

namespace sluice::experts {
namespace {

constexpr ops::ExpertShape kRankedExpert{{WeightFormat::kNvfp4, 256, 128}, {WeightFormat::kNvfp4, 128, 128}};

std::vector<int32_t> ranked(const std::vector<float>& scores, int size) {
  std::vector<int32_t> ranking(size);
  rank_experts(scores, ranking);
  return ranking;
}

TEST(Ranking, HasTheRoutersOrder) {
  EXPECT_EQ(ranked({1, -3, 7, 1, 2, -0.0F, 0}, 7), (std::vector{2, 4, 0, 3, 5, 6, 1}));
  EXPECT_EQ(ranked({1, -3, 7, 1, 2}, 3), (std::vector{2, 4, 0}));
  EXPECT_TRUE(std::ranges::is_permutation(ranked({NAN, 1, NAN, -INFINITY}, 4), std::vector{0, 1, 2, 3}));
}

TEST(UseEstimator, LearnsWhatAnExpertsRanksAreWorth) {
  const ExpertLayout layout{{kRankedExpert, kRankedExpert}, 16, 1};
  UseEstimator estimator(layout);
  const std::vector<int32_t> usual{0, 1, 2, 3, 4, 5, 6, 7};
  const std::vector<int32_t> rare{2, 1, 0, 3, 4, 5, 6, 7};
  std::vector<double> means(16);
  for (int step = 0; step < 4000; ++step) {
    const std::span chances = estimator.estimate(0, step % 10 == 0 ? rare : usual);
    for (int expert = 0; step >= 3000 && expert < 16; ++expert) means[expert] += chances[expert] / 1000;
  }
  EXPECT_NEAR(means[0], 0.9, 0.02);
  EXPECT_NEAR(means[1], 0, 0.01) << "it is always second, and never picked";
  EXPECT_NEAR(means[2], 0.1, 0.01);
  EXPECT_EQ(means[8], 0);

  const std::span elsewhere = estimator.estimate(1, usual);
  EXPECT_GT(elsewhere[1], elsewhere[2]) << "another layer's experts have records of their own";
}

TEST(UseEstimator, CountsAStepOnceAndOtherRanksExpertsNever) {
  const ExpertLayout layout{.layers = {kRankedExpert}, .experts = 2, .picks_per_row = 1, .foreign_experts = 2};
  UseEstimator estimator(layout);
  std::vector<int32_t> rankings;
  for (int row = 0; row < kMostRankedRows; ++row) rankings.insert(rankings.end(), {1, 2, 2, 2});
  const std::span chances = estimator.estimate(0, rankings);
  EXPECT_EQ(std::vector(chances.begin(), chances.end()), (std::vector{0.0F, 1.0F}));
}

// Steps and prompts of both kinds add to one heat, which the cache folder keeps too.
TEST(Directory, HeatHasOneScaleWithRankingsAndWithout) {
  const ExpertLayout layout{{kRankedExpert}, 8, 1};
  for (const bool with_rankings : {false, true}) {
    Directory directory(layout, {8, 8, 8});
    std::vector<int32_t> ranking(8);
    std::iota(ranking.begin(), ranking.end(), 0);
    for (int step = 0; step < 2000; ++step) {
      std::rotate(ranking.begin(), ranking.begin() + 1, ranking.begin() + 4);
      directory.observe(0, std::span(ranking).first(1), 1, with_rankings);
      if (with_rankings) directory.observe_rankings(0, ranking);
    }
    for (int expert = 0; expert < 8; ++expert) EXPECT_NEAR(directory.heat()[expert], expert < 4 ? 25 : 0, 1);
  }
}

}  // namespace
}  // namespace sluice::experts
