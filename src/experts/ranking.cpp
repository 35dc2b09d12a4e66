#include "experts/ranking.h"

#include <algorithm>
#include <array>
#include <functional>

#include "ops/exact_math.h"
#include "types/architecture.h"

namespace sluice::experts {

void rank_experts(std::span<const float> scores, std::span<int32_t> ranking) {
  std::array<uint64_t, kMaxExperts> all;
  const std::span keys = std::span(all).first(scores.size());
  for (int expert = 0; expert < std::ssize(keys); ++expert) keys[expert] = ops::ranking_key(scores[expert], expert);
  std::ranges::sort(keys, std::greater());
  std::ranges::transform(keys, ranking.begin(), ops::ranked_index);
}

}  // namespace sluice::experts
