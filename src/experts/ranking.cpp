#include "experts/ranking.h"

#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "ops/exact_math.h"
#include "types/architecture.h"

namespace sluice::experts {
namespace {

// How fast a rank's weight falls past the last pick.
constexpr float kSteepness = 1.25F;
constexpr float kRecordSteps = 1000;
// Both sums of a record start here and decay towards it, so that an expert with little history is taken at its ranks.
constexpr float kPriorUses = 5;

// The weight is a half between the last pick and the first runner-up. It is logistic in the rank's odds, which stand
// for the score, so it depends neither on the scale of the router's scores nor on the number of experts.
std::vector<float> weigh_ranks(int experts, int picks) {
  const auto odds = [experts](float rank) { return rank / (static_cast<float>(experts) - rank); };
  std::vector<float> weights(ranking_size(experts, picks));
  for (float rank = 0.5F; float& weight : weights) {
    weight = 1 / (1 + std::pow(odds(rank++) / odds(static_cast<float>(picks)), kSteepness));
  }
  const float scale = static_cast<float>(picks) / std::reduce(weights.begin(), weights.end());
  for (float& weight : weights) weight *= scale;
  return weights;
}

}  // namespace

void rank_experts(std::span<const float> scores, std::span<int32_t> ranking) {
  std::array<uint64_t, kMaxExperts> all;
  const std::span keys = std::span(all).first(scores.size());
  for (int expert = 0; expert < std::ssize(keys); ++expert) keys[expert] = ops::ranking_key(scores[expert], expert);
  const std::span best = keys.first(ranking.size());
  std::ranges::nth_element(keys, best.end(), std::greater());
  std::ranges::sort(best, std::greater());
  std::ranges::transform(best, ranking.begin(), ops::ranked_index);
}

UseEstimator::UseEstimator(const ExpertLayout& layout)
    : picks_per_row_(layout.picks_per_row),
      rank_weights_(weigh_ranks(layout.experts + layout.foreign_experts, layout.picks_per_row)),
      records_(layout.id_count(), {kPriorUses, kPriorUses}),
      chances_(layout.experts),
      used_(layout.experts) {}

std::span<const float> UseEstimator::estimate(int layer, std::span<const int32_t> rankings) {
  const int experts = static_cast<int>(chances_.size());
  const int size = static_cast<int>(rank_weights_.size());
  std::ranges::fill(chances_, 0);
  used_.assign(experts, false);
  for (; !rankings.empty(); rankings = rankings.subspan(size)) {
    for (int rank = 0; rank < size; ++rank) {
      const int32_t expert = rankings[rank];
      if (expert >= experts) continue;
      chances_[expert] += rank_weights_[rank];
      if (rank < picks_per_row_) used_[expert] = true;
    }
  }
  for (int expert = 0; expert < experts; ++expert) {
    auto& [uses, weight] = records_[layer * experts + expert];
    uses += (kPriorUses - uses) / kRecordSteps + (used_[expert] ? 1.0F : 0.0F);
    weight += (kPriorUses - weight) / kRecordSteps + chances_[expert];
    chances_[expert] = std::min(chances_[expert] * uses / weight, 1.0F);
  }
  return chances_;
}

}  // namespace sluice::experts
