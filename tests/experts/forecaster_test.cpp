#include "experts/forecaster.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "experts/directory.h"

namespace sluice::experts {
namespace {

constexpr ops::ExpertShape kRankedExpert{{WeightFormat::kNvfp4, 256, 128}, {WeightFormat::kNvfp4, 128, 128}};

TEST(OnlineRegression, FindsTheWeightsThatMadeItsExamples) {
  const OnlineRegression truth({-1, 2, 0, -0.5F, 0, 1}, -2);
  OnlineRegression learner({}, -2);
  std::mt19937 random(1);
  const auto draw = [&] {
    OnlineRegression::Features features{1};
    std::generate(features.begin() + 1, features.end(), [&] { return static_cast<float>(random() % 200) / 100 - 1; });
    return features;
  };
  for (int example = 1; example <= 40'000; ++example) {
    const OnlineRegression::Features features = draw();
    learner.add_example(features, truth.chance(features));
    if (example % 200 == 0) learner.end_batch();
  }
  for (int example = 0; example < 100; ++example) {
    const OnlineRegression::Features features = draw();
    EXPECT_NEAR(learner.chance(features), truth.chance(features), 0.01);
  }
}

// A dense layer, and one that picks one of 16 experts.
class Forecasts : public testing::Test {
 protected:
  // For one row that ranks these first, and the others in their order.
  std::vector<float> step(std::vector<int32_t> best, int sequence = 0) {
    for (int expert = 0; expert < 16; ++expert) {
      if (std::ranges::count(best, expert) == 0) best.push_back(expert);
    }
    best.insert(best.begin(), 16, 0);
    return forecast({{0, 1, position_++, sequence}}, best);
  }
  std::vector<float> forecast(const std::vector<ops::RowRun>& runs, const std::vector<int32_t>& rankings) {
    const std::span chances = forecaster_.forecast(runs, rankings, [&] {
      ++starts_;
      return counts_;
    });
    return {chances.begin() + 16, chances.end()};
  }
  // The mean of the forecasts, over the last quarter of these steps.
  template <typename Best>
  std::vector<double> settle(int steps, const Best& best) {
    std::vector<double> means(16);
    for (int index = 0; index < steps; ++index) {
      const std::vector<float> chances = step(best(index));
      for (int expert = 0; index >= steps / 4 * 3 && expert < 16; ++expert)
        means[expert] += chances[expert] * 4.0 / steps;
    }
    return means;
  }

  const ExpertLayout layout_{{{}, kRankedExpert}, 16, 1};
  PickForecaster forecaster_{layout_};
  std::vector<float> counts_ = std::vector<float>(32);
  int position_ = 0;
  int starts_ = 0;
};

TEST_F(Forecasts, ARunnerUpThatIsNeverPickedStaysCold) {
  std::mt19937 random(1);
  const std::vector<double> means =
      settle(4000, [&](int) { return random() % 10 == 0 ? std::vector{2, 1, 0} : std::vector{0, 1, 2}; });
  EXPECT_NEAR(means[0], 0.9, 0.03);
  EXPECT_NEAR(means[1], 0, 0.02);
  EXPECT_GT(means[2], 3 * means[1]) << "its usual rank is worse, but it is picked now and then";
}

// Each expert in turn is second for 10 tokens, and then first for 10.
TEST_F(Forecasts, ARunnerUpWarmsWhereRunnersUpComeToBePicked) {
  std::vector<int32_t> order(16);
  std::iota(order.begin(), order.end(), 0);
  std::vector<float> chances;
  for (int index = 0; index < 4000; ++index) {
    if (index % 10 == 0) std::rotate(order.begin(), order.begin() + 1, order.end());
    chances = step(order);
  }
  EXPECT_GT(chances[order[1]], 0.3);
  EXPECT_LT(chances[order[8]], 0.01);
}

TEST_F(Forecasts, RecoverFromATextThatRepeatsItself) {
  EXPECT_GT(settle(20'000, [](int) { return std::vector{0}; })[0], 0.99);
  const std::vector<double> means = settle(400, [](int index) { return std::vector{8 + index % 4}; });
  for (int expert = 0; expert < 16; ++expert) EXPECT_NEAR(means[expert], expert / 4 == 2 ? 0.25 : 0, 0.08) << expert;
}

TEST_F(Forecasts, ANewSequenceStartsFromThePromptsPicks) {
  counts_[16 + 9] = 90;
  EXPECT_GT(step({0})[9], 5 * step({0})[8]);
  EXPECT_EQ(starts_, 1);
  --position_;
  step({0});
  EXPECT_EQ(starts_, 1) << "a row that runs again";
  position_ += 256;
  step({0});
  step({0}, /*sequence=*/1);
  EXPECT_EQ(starts_, 3);
}

TEST_F(Forecasts, FollowEachSequenceWhereverItsRowsAre) {
  std::vector<float> chances;
  for (int index = 0; index < 400; ++index) {
    const int first = index % 2;
    std::vector<int32_t> rankings(4 * 16);
    for (const int row : {0, 1}) {
      for (int rank = 0; rank < 16; ++rank) rankings[(2 + row) * 16 + rank] = (8 * (row ^ first) + rank) % 16;
    }
    chances = forecast({{0, 1, index, first}, {1, 1, index, 1 - first}}, rankings);
  }
  EXPECT_EQ(starts_, 1);
  for (int expert = 0; expert < 16; ++expert) EXPECT_NEAR(chances[expert], expert % 8 == 0 ? 1 : 0, 0.1) << expert;
}

TEST(PickForecaster, PassesOverOtherRanksExperts) {
  const ExpertLayout layout{.layers = {kRankedExpert}, .experts = 2, .picks_per_row = 1, .foreign_experts = 2};
  PickForecaster forecaster(layout);
  std::span<const float> chances;
  for (int position = 0; position < 800; position += 2) {
    chances = forecaster.forecast(std::array{ops::RowRun{0, 2, position}}, std::array{1, 2, 2, 0, 2, 2, 1, 0},
                                  [] { return std::vector<float>(2); });
  }
  EXPECT_NEAR(chances[0], 0, 0.02);
  EXPECT_NEAR(chances[1], 0.5, 0.02);
}

// Steps and prompts of both kinds add to one heat, which the cache folder keeps too. Beside a forecast, a twentieth of
// the picks still counts.
TEST(Directory, HeatHasOneScaleWithRankingsAndWithout) {
  const ExpertLayout layout{{kRankedExpert}, 8, 1};
  for (const auto& [with_rankings, heat] : {std::pair{false, 25.0}, {true, 26.25}}) {
    Directory directory(layout, {8, 8, 8});
    PickForecaster forecaster(layout);
    std::vector<int32_t> ranking(8);
    std::iota(ranking.begin(), ranking.end(), 0);
    std::array<double, 8> means{};  // over the last round of four, since a forecast varies with whose turn is next
    for (int step = 0; step < 2000; ++step) {
      std::rotate(ranking.begin(), ranking.begin() + 1, ranking.begin() + 4);
      directory.observe(0, std::span(ranking).first(1), 1, with_rankings);
      if (with_rankings) {
        directory.set_forecast(
            forecaster.forecast(std::array{ops::RowRun{0, 1, step}}, ranking, [&] { return directory.take_counts(); }));
      }
      for (int expert = 0; step >= 1996 && expert < 8; ++expert) means[expert] += directory.heat()[expert] / 4;
    }
    for (int expert = 0; expert < 8; ++expert) EXPECT_NEAR(means[expert], expert < 4 ? heat : 0, 1);
  }
}

TEST(Directory, HeatIsTheForecastAndThePicksThatItDoesNotAllowFor) {
  const ExpertLayout layout{{kRankedExpert}, 4, 1};
  Directory directory(layout, {4, 4, 4});
  const auto expect_heat = [&](const std::array<double, 4>& expected) {
    for (int expert = 0; expert < 4; ++expert) EXPECT_NEAR(directory.heat()[expert], expected[expert], 0.01) << expert;
  };
  const std::array forecast{0.0F, 0.0F, 0.25F, 3.0F};
  directory.observe_prefill(0, std::array{0});
  directory.observe(0, std::array{1}, 1, /*ranked=*/true);
  expect_heat({0.99, 1, 0, 0});
  directory.set_forecast(forecast);
  expect_heat({0.99, 0.05, 25, 100});
  EXPECT_NEAR(directory.take_counts()[0], 0.99, 0.01);
  directory.set_forecast(forecast);
  expect_heat({0.05, 0, 25, 100});
}

}  // namespace
}  // namespace sluice::experts
