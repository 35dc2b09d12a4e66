#pragma once

// A row's ranking is all of a layer's experts in the router's order: its picks, and then the runners-up.

#include <cstdint>
#include <span>

namespace sluice::experts {

// The host ranks a step's rows while the GPU runs the next step. With more rows it would gain little, and take long.
inline constexpr int kMostRankedRows = 16;

// `ranking` has a place for each score. Ties are in the router's order too.
void rank_experts(std::span<const float> scores, std::span<int32_t> ranking);

}  // namespace sluice::experts
