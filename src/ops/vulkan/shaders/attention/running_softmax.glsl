// The softmax of kScoredQueries queries, a stage at a time, with a running maximum.

const int kQueries = kScoredQueries;
#include "attention/key_stage.glsl"

shared float query_values[kQueries];

float largest_so_far = -kInfinity;  // of run_query()'s scores
float total_so_far = 0.0;           // of its weights in own_run(), before they are rounded

// Turns a run's scores into weights that bf16 holds. Returns the factor by which the earlier weights shrink.
float weigh(inout Run run, float scale) {
  const float largest = max(largest_so_far, largest_score(run));
  const float shrink = exp((largest_so_far - largest) * scale);
  precise float total = total_so_far * shrink;
  [[unroll]] for (int i = 0; i < kRunTokens; ++i) {
    precise const float weight = exp((run.scores[i] - largest) * scale);
    total += weight;
    run.scores[i] = from_bf16(to_bf16(weight));
  }
  largest_so_far = largest;
  total_so_far = total;
  return shrink;
}

// Leaves each query's total in query_values.
void add_totals() {
  barrier();
  run_values[own_run()][run_query()] = total_so_far;
  barrier();
  precise float total = 0.0;
  for (int run = 0; run < kRuns; ++run) total += run_values[run][run_query()];
  if (own_run() == 0) query_values[run_query()] = total;
  barrier();
}
