#pragma once

#include <array>
#include <cstdint>

#include "base/numeric.h"

namespace sluice {

inline constexpr int kMaxDrafts = 7;  // for one sequence in one round

// A drafter's guesses at a sequence's next tokens.
struct Draft {
  std::array<TokenId, kMaxDrafts> tokens{};
  // The drafter's estimate that each is right, if all before it are. From 0 to 1.
  std::array<float, kMaxDrafts> confidence{};
};

// What drafting has done since the engine started. A round is one sequence's step with at least one draft.
struct DraftCounters {
  int64_t passes = 0;
  double pass_seconds = 0;
  std::array<int64_t, kMaxDrafts> verified{};  // by place in the round
  std::array<int64_t, kMaxDrafts> accepted{};
};

}  // namespace sluice
