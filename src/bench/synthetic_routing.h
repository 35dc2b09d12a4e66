#pragma once

// A random process that routes as the trained model is reported to: with little skew overall, and much locality in
// time. An expert's score at token t is 0.53 g + 0.88 s(t) + 0.82 f(t) + n(t), and a layer picks its highest. All four
// terms are unit Gaussians: g belongs to the model, n is new at each token, and s and f are AR(1) processes with time
// constants of 235 and 4.9 tokens that belong to the conversation. Layers are independent.
//
// A change of topic draws s afresh, and 35% of g's variance. That fits the miss rates that were published for an
// agent's work, whose short replies find a colder expert cache than one long reply does.

#include "base/thread_pool.h"
#include "bench/forced_routing.h"

namespace sluice::bench {

struct RoutingShape {
  int layers = 0;
  int experts = 0;
  int picks = 0;
};

struct RoutingScript {
  int positions = 0;
  uint64_t conversation = 0;
  std::vector<int> topic_changes;  // positions, ascending
  int first_decoded = 0;           // as ForcedPicks takes it
};

// Each `variant` is for other tokens at the same places of the conversation, such as rejected drafts, and has its own
// n.
ForcedPicks synthetic_routing(const RoutingShape& shape, const RoutingScript& script, ThreadPool& pool,
                              int variant = 0);

}  // namespace sluice::bench
