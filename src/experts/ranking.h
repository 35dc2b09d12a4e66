#pragma once

// A row's ranking is the router's best experts for it, best first: its picks, and then the runners-up. Picks are rare
// events, so their count is a noisy measure of how likely an expert is, and the runners-up tell of it sooner.
//
// Rank alone misleads on a trained router, where some experts are often close and seldom picked. So each expert's ranks
// are scaled by how many picks they have brought it so far. docs/routing-traces.md has the replays behind the
// constants.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "experts/expert_layout.h"

namespace sluice::experts {

// A step of more rows has picks enough: with 16 streams, rankings save only 1 or 2% of synthetic routing's misses.
inline constexpr int kMostRankedRows = 16;

constexpr int ranking_size(int experts, int picks_per_row) { return std::min(8 * picks_per_row, experts); }

// Fills `ranking` in the router's order, ties included.
void rank_experts(std::span<const float> scores, std::span<int32_t> ranking);

// Turns a step's rankings into each expert's chance of being used by a step like it.
class UseEstimator {
 public:
  explicit UseEstimator(const ExpertLayout& layout);

  // `rankings` is [rows][ranking_size()], written as picks are, so other ranks' experts are past the layout's. The
  // result has one layer's experts, and lasts until the next call.
  std::span<const float> estimate(int layer, std::span<const int32_t> rankings);

 private:
  // Decayed sums over steps.
  struct Record {
    float uses = 0;
    float weight = 0;
  };

  int picks_per_row_;
  std::vector<float> rank_weights_;  // which add up to a row's picks
  std::vector<Record> records_;      // by ExpertId
  std::vector<float> chances_;
  std::vector<bool> used_;
};

}  // namespace sluice::experts
