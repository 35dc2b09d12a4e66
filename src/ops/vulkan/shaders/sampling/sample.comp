#version 460
// ops/sample.h, after the passes of cells.glsl. A workgroup for each row. Where it must rank tokens, it visits only the
// cells that can hold one that matters.

#define ARGUMENTS SampleArguments
#include "common/prelude.glsl"
#include "sampling/cells.glsl"

// What is being ranked: the cells by their first keys, or the candidates of the chosen cells.
Address first_keys;
bool ranks_cells = false;
Address logits;
uint64_t first;
float temperature;

shared int chosen_cells[kMostCells];
shared int chosen_count;

uint64_t key_at(int index) {
  if (ranks_cells) return load_long(first_keys, index);
  const int token = chosen_cells[index / args.cell_tokens] * args.cell_tokens + index % args.cell_tokens;
  const uint64_t key = key_of(logits, min(token, args.candidates - 1));
  return token < args.candidates ? key : 0ul;
}
uint64_t weight_of(uint64_t key) { return fixed_point(probability_of(key, first, temperature)); }

#define WEIGHTED
#include "common/radix_select.glsl"

// Chooses the cells that have a key from `lowest` up, and returns how many places key_at() then has.
int choose_cells(uint64_t lowest) {
  barrier();
  if (thread() == 0) chosen_count = 0;
  barrier();
  for (int cell = thread(); cell < args.cells; cell += kWorkgroupSize) {
    if (load_long(first_keys, cell) >= lowest) chosen_cells[atomicAdd(chosen_count, 1)] = cell;
  }
  barrier();
  return chosen_count * args.cell_tokens;
}

// The first `wanted` tokens are in the first `wanted` cells.
uint64_t bound_on_first(int wanted) {
  if (wanted >= ceil_div(args.candidates, args.cell_tokens)) return 1ul;
  ranks_cells = true;
  const uint64_t bound = lowest_kept(args.cells, 1ul, false, uint64_t(wanted));
  ranks_cells = false;
  return bound;
}

// The least integer from 1 up that is not below fraction * total, for a fraction below 1 and a total below 2^60.
uint64_t share_of(uint64_t total, float fraction) {
  const uint bits = floatBitsToUint(fraction);
  const uint64_t significand = (bits & 0x7FFFFFu) | 0x800000u;
  const uint64_t high = (total >> 24) * significand + (((total & 0xFFFFFFul) * significand + 0xFFFFFFul) >> 24);
  const int shift = min(126 - int(bits >> 23), 62);
  return max((high + (1ul << shift) - 1ul) >> shift, 1ul);
}

uint64_t total_mass(int count, uint64_t lowest) {
  uint64_t total = 0ul;
  for (int index = thread(); index < count; index += kWorkgroupSize) {
    const uint64_t key = key_at(index);
    if (key >= lowest) total += weight_of(key);
  }
  return workgroup_sum(total);
}

int draw(Request request) {
  first = largest_of_cells(kFirstDrawn);
  if (request.temperature == 0.0) return ranked_index(first);
  first_keys = cell_words(kFirstDrawn);
  logits = drawn_logits();
  temperature = request.temperature;

  uint64_t lowest;
  uint64_t limit;  // of top-p, on the mass before a token
  if (has_top_k(request)) {
    lowest = bound_on_first(request.top_k);
  } else {
    int token = ranked_index(largest_of_cells(winner_word(0)));
    if (request.top_p >= 1.0) return token;
    limit = share_of(sum_of_cells(mass_word(0)), request.top_p);
    for (int nth = 1; nth < kCellDraws; ++nth) {
      if (sum_of_cells(mass_word(nth)) < limit) return token;
      lowest = key_of(logits, token) + 1ul;
      token = ranked_index(largest_of_cells(winner_word(nth)));
    }
  }

  const int count = choose_cells(lowest);
  if (has_top_k(request)) {
    lowest = lowest_kept(count, lowest, false, uint64_t(request.top_k));
    if (request.top_p < 1.0) limit = share_of(total_mass(count, lowest), request.top_p);
  }
  if (request.top_p < 1.0) lowest = lowest_kept(count, lowest, true, limit);
  uint64_t winner = 0ul;
  for (int index = thread(); index < count; index += kWorkgroupSize) {
    const uint64_t key = key_at(index);
    if (key >= lowest) winner = max(winner, perturbed_key(key, first, request));
  }
  return ranked_index(workgroup_max(winner));
}

// Fills a SampleResult from its logprob on.
void describe(Address result, int token, int top_count, float best) {
  first_keys = cell_words(kFirstListed);
  logits = scored_logits();
  const float log_total = log(from_fixed_point(sum_of_cells(kScoredMass)));
  const uint64_t own = key_of(logits, token);
  const int count = choose_cells(own + 1ul);
  uint ahead = 0u;
  for (int index = thread(); index < count; index += kWorkgroupSize) ahead += uint(key_at(index) > own);
  const int rank = 1 + int(workgroup_sum(uint64_t(ahead)));
  const int listed = min(min(top_count, kMaxTopLogprobs), args.candidates);
  if (listed > 0) {
    const uint64_t lowest = bound_on_first(listed);
    find_best_keys(choose_cells(lowest), lowest, listed);
  }

  if (thread() == 0) {
    precise const float logprob = (ranked_score(own) - best) - log_total;
    store_float(result, 2, logprob);
    store_int(result, 3, rank);
    store_int(result, 4, listed);
  }
  if (thread() >= listed) return;
  const uint64_t key = packUint2x32(best_keys[thread()]);
  int place = 0;
  for (int other = 0; other < listed; ++other) place += int(packUint2x32(best_keys[other]) > key);
  precise const float logprob = (ranked_score(key) - best) - log_total;
  store_int(result, 5 + place, ranked_index(key));
  store_float(result, 5 + kMaxTopLogprobs + place, logprob);
}

void main() {
  row = workgroup();
  const Address result = row_of(args.results, row, kResultBytes);
  if (thread() < kResultBytes / 4) store_word(result, thread(), 0u);
  memoryBarrierBuffer();
  const uint64_t first_scored = largest_of_cells(kFirstScored);
  if (first_scored == kNotFinite) return;

  const Request request = load_request(row);
  int token = request.forced_token;
  if (token < 0) token = draw(request);
  if (thread() == 0) {
    store_int(result, 0, 1);
    store_int(result, 1, token);
  }
  if (request.top_count >= 0) describe(result, token, request.top_count, ranked_score(first_scored));
}
