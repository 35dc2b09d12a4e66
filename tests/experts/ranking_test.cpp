#include "experts/ranking.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace sluice::experts {
namespace {

std::vector<int32_t> ranked(const std::vector<float>& scores) {
  std::vector<int32_t> ranking(scores.size());
  rank_experts(scores, ranking);
  return ranking;
}

TEST(Ranking, HasTheRoutersOrder) {
  EXPECT_EQ(ranked({1, -3, 7, 1, 2, -0.0F, 0}), (std::vector{2, 4, 0, 3, 5, 6, 1}));
  EXPECT_TRUE(std::ranges::is_permutation(ranked({NAN, 1, NAN, -INFINITY}), std::vector{0, 1, 2, 3}));
}

}  // namespace
}  // namespace sluice::experts
