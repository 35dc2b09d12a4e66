// The sampler cuts a row's vocabulary into cells. survey_cells.comp works on all of them at once, in a few passes that
// each leave some words for each cell, and sample.comp ends the row from those.
//
// Nothing is sorted for top-p. A token is drawn from all of them, and stands if top-p would have kept it. Otherwise
// every kept token ranks before it, and the next is drawn from those.

layout(local_size_x = kWorkgroupSize) in;
#include "common/reduce.glsl"
#include "sampling/adjustment.glsl"
#include "sampling/noise.glsl"

// A cell's words. The first three are ranking keys, and are 0 if the cell has no such token.
const int kFirstDrawn = 0;   // of the candidates, by their adjusted logits
const int kFirstListed = 1;  // of the candidates
const int kFirstScored = 2;  // of all its tokens, or kNotFinite
const int kScoredMass = 3;   // of all its tokens, at temperature 1
// For the nth draw: the mass of the tokens that it is from, and the key of their highest perturbed logit.
int mass_word(int nth) { return 4 + 2 * nth; }
int winner_word(int nth) { return 5 + 2 * nth; }

const uint64_t kNotFinite = ~0ul;

int row;

Address cell_words(int word) { return row_of(args.cell_words, row * kCellWords + word, 8 * args.cells); }

uint64_t own_cells_word(int word, int i) {
  const int cell = i * kWorkgroupSize + thread();
  const uint64_t value = load_long(cell_words(word), min(cell, args.cells - 1));
  return cell < args.cells ? value : 0ul;
}

uint64_t largest_of_cells(int word) {
  uint64_t largest = 0ul;
  [[unroll]] for (int i = 0; i < kMostCells / kWorkgroupSize; ++i)
    largest = max(largest, own_cells_word(word, i));
  return workgroup_max(largest);
}

uint64_t sum_of_cells(int word) {
  uint64_t sum = 0ul;
  [[unroll]] for (int i = 0; i < kMostCells / kWorkgroupSize; ++i)
    sum += own_cells_word(word, i);
  return workgroup_sum(sum);
}

Address scored_logits() { return row_of(args.logits, row); }
Address drawn_logits() { return changes_anything(load_adjustment(row)) ? adjusted_logits(row) : scored_logits(); }

uint64_t key_of(Address logits, int token) { return ranking_key(load_float(logits, token), token); }

bool has_top_k(Request request) { return request.top_k > 0 && request.top_k < args.candidates; }

// `first` is the key of the first token.
float probability_of(uint64_t key, uint64_t first, float temperature) {
  return exact_exp(scaled_below(ranked_score(key), ranked_score(first), temperature));
}

// The key of a token's perturbed logit, or 0 if min-p takes the token out.
uint64_t perturbed_key(uint64_t key, uint64_t first, Request request) {
  if (key != first && request.min_p > 0.0 && probability_of(key, first, request.temperature) < request.min_p)
    return 0ul;
  const float noise = gumbel_noise(noise_stream(request), ranked_index(key));
  precise const float perturbed = scaled_below(ranked_score(key), ranked_score(first), request.temperature) + noise;
  return ranking_key(perturbed, ranked_index(key));
}
