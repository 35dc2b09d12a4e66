#version 460
// One pass of cells.glsl. A workgroup for each cell of each row. Pass 0 finds the first tokens, and pass n + 1 makes
// the nth draw.

#define ARGUMENTS SampleArguments
#include "common/prelude.glsl"
#include "sampling/cells.glsl"

int cell;

void leave(int word, uint64_t value) {
  if (thread() == 0) store_long(cell_words(word), cell, value);
}

int first_token() { return cell * args.cell_tokens + thread(); }
int end_token(int count) { return min((cell + 1) * args.cell_tokens, count); }

void find_first_tokens() {
  const Address drawn = drawn_logits();
  uint64_t first_drawn = 0ul;
  uint64_t first_listed = 0ul;
  uint64_t first_scored = 0ul;
  for (int token = first_token(); token < end_token(args.logits.width); token += kWorkgroupSize) {
    const float logit = load_float(scored_logits(), token);
    first_scored = max(first_scored, is_finite(logit) ? ranking_key(logit, token) : kNotFinite);
    if (token >= args.candidates) break;
    first_listed = max(first_listed, ranking_key(logit, token));
    first_drawn = max(first_drawn, key_of(drawn, token));
  }
  leave(kFirstDrawn, workgroup_max(first_drawn));
  leave(kFirstListed, workgroup_max(first_listed));
  leave(kFirstScored, workgroup_max(first_scored));
}

void weigh_scored_tokens() {
  const uint64_t first = largest_of_cells(kFirstScored);
  uint64_t mass = 0ul;
  for (int token = first_token(); token < end_token(args.logits.width); token += kWorkgroupSize) {
    mass += fixed_point(probability_of(key_of(scored_logits(), token), first, 1.0));
  }
  leave(kScoredMass, workgroup_sum(mass));
}

void draw(Request request, int nth) {
  const Address logits = drawn_logits();
  const uint64_t first = largest_of_cells(kFirstDrawn);
  // A draw from no tokens has no winner, and one whose logits are not finite has any.
  const int last = nth == 0 ? -1 : ranked_index(largest_of_cells(winner_word(nth - 1)));
  const uint64_t passed = nth == 0 ? 0ul : last < 0 ? first : key_of(logits, last);
  uint64_t mass = 0ul;
  uint64_t winner = 0ul;
  for (int token = first_token(); token < end_token(args.candidates); token += kWorkgroupSize) {
    const uint64_t key = key_of(logits, token);
    if (key <= passed) continue;
    mass += fixed_point(probability_of(key, first, request.temperature));
    winner = max(winner, perturbed_key(key, first, request));
  }
  leave(mass_word(nth), workgroup_sum(mass));
  leave(winner_word(nth), workgroup_max(winner));
}

void main() {
  row = workgroup() / args.cells;
  cell = workgroup() % args.cells;
  if (args.pass == 0) {
    find_first_tokens();
    return;
  }
  const Request request = load_request(row);
  if (args.pass == 1 && request.top_count >= 0) weigh_scored_tokens();
  if (request.forced_token >= 0 || request.temperature == 0.0 || has_top_k(request)) return;
  if (args.pass == 1 || request.top_p < 1.0) draw(request, args.pass - 1);
}
