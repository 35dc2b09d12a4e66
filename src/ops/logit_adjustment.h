#pragma once

// Masks, biases and penalties: what the sampler does to a row's logits before it draws.

#include <cmath>
#include <cstdint>

#include "base/token_set.h"

namespace sluice {

struct TokenEdit {
  TokenId token = 0;
  float bias = 0;     // added before the repetition penalty
  float penalty = 0;  // taken away after it
};

// Its sets and edits cover the candidates. The default changes nothing.
struct LogitAdjustment {
  const uint32_t* allowed = nullptr;   // at least one; null allows all
  const uint32_t* repeated = nullptr;  // those that the repetition penalty applies to
  const TokenEdit* edits = nullptr;    // in order of token, one at most for each
  int32_t edit_count = 0;
  float repetition_penalty = 1;

  SLUICE_HOST_DEVICE bool changes_anything() const {
    return allowed != nullptr || repeated != nullptr || edit_count > 0;
  }
};

// A token that is not allowed gets minus infinity. The others are kept finite, so one of them always wins.
SLUICE_HOST_DEVICE float adjusted_logit(const LogitAdjustment& adjustment, float logit, const TokenEdit& edit) {
  constexpr float kLargest = 1e30F;
  if (adjustment.allowed != nullptr && !has_token(adjustment.allowed, edit.token)) return -INFINITY;
  logit += edit.bias;
  if (adjustment.repeated != nullptr && has_token(adjustment.repeated, edit.token)) {
    logit = logit > 0 ? logit / adjustment.repetition_penalty : logit * adjustment.repetition_penalty;
  }
  logit -= edit.penalty;
  logit = logit > kLargest ? kLargest : logit;
  return logit < -kLargest ? -kLargest : logit;
}

}  // namespace sluice
