#pragma once

#include <memory>

#include "engine/generator.h"
#include "engine/mask_threads.h"
#include "ops/logit_adjustment.h"

namespace sluice {

// Throws InvalidInput for a value that cannot be used.
void check_steering(const Steering& steering, int vocabulary);

// Turns one request's Steering into the adjustment for each draw. That depends on the tokens so far and on nothing that
// the device holds, so batching and eviction cannot change it. Where there is a constraint, the work is done on
// `threads`, and a guide may be destroyed in the middle of it.
class Guide {
 public:
  static bool is_needed(const Steering& steering);

  // Starts on the first token's adjustment.
  Guide(const GenerationRequest& request, int candidates, MaskThreads& threads);

  bool ready() const;
  // These two may be called only when it is ready.
  // Points into the guide until the next advance(). Throws Error if the constraint failed or no token is left.
  LogitAdjustment adjustment() const;
  // Starts on the adjustment for the token after this one.
  void advance(TokenId token);

 private:
  class State;

  void prepare();

  std::shared_ptr<State> state_;
  MaskThreads* threads_;  // null if the work is too little to hand over
};

}  // namespace sluice
