#version 460
// The walk of ChooseDraftsArgs along a block's rows. A workgroup for each block.

#define ARGUMENTS ChooseDraftsArguments
#include "common/prelude.glsl"
#include "sampling/noise.glsl"

layout(local_size_x = kWorkgroupSize) in;
#include "common/reduce.glsl"

const int kShortlistSize = kShortlistClasses * kShortlistDepth;

shared uvec2 keys[kShortlistSize];  // the first `key_count`, in no order
shared float masses[kShortlistSize];
shared vec4 context[kMaxDraftRank / 4];
shared int key_count;

uint64_t listed_key(int row, int index) { return load_long(args.shortlists, row * kShortlistSize + index); }

int ranked_row;
uint64_t key_at(int index) { return listed_key(ranked_row, index); }
#include "common/radix_select.glsl"

// The loads go eight at a time, since few threads hide their wait.
float bias_of(Address successor) {
  const int kTogether = 8;
  const int quads = args.rank / 4;
  vec4 bias = vec4(0);
  for (int first = 0; first < quads; first += kTogether) {
    [[unroll]] for (int i = 0; i < kTogether; ++i) {
      const int quad = min(first + i, quads - 1);
      bias = fma(first + i < quads ? context[quad] : vec4(0), load_bf16_quad(successor, quad), bias);
    }
  }
  return sum_of(bias);
}

// Fills `keys`, and returns the first of them.
uint64_t score_candidates(int row, Address predecessor) {
  barrier();
  if (thread() == 0) key_count = 0;
  for (int quad = thread(); quad < args.rank / 4; quad += kWorkgroupSize) {
    const vec4 gates = args.gates == kNull ? vec4(1) : load_float_quad(row_of(args.gates, row, 4 * args.rank), quad);
    context[quad] = load_bf16_quad(predecessor, quad) * gates;
  }
  barrier();
  ranked_row = row;
  const uint64_t lowest = args.best == 0 ? 1ul : lowest_kept(kShortlistSize, 1ul, false, uint64_t(args.best));
  uint64_t first = 0ul;
  for (int index = thread(); index < kShortlistSize; index += kWorkgroupSize) {
    const uint64_t listed = listed_key(row, index);
    if (listed < lowest) continue;
    const float bias = bias_of(row_of(args.successors, ranked_index(listed), 2 * args.rank));
    const uint64_t key = ranking_key(ranked_score(listed) + bias, ranked_index(listed));
    keys[atomicAdd(key_count, 1)] = unpackUint2x32(key);
    first = max(first, key);
  }
  return workgroup_max(first);
}

// Whether top-k and top-p keep the candidate with this key.
bool filters_keep(Request request, uint64_t key, float total) {
  if (request.top_k == 0 && request.top_p >= 1.0) return true;
  uint64_t ahead = 0ul;
  uint64_t mass_ahead = 0ul;
  for (int index = thread(); index < key_count; index += kWorkgroupSize) {
    if (packUint2x32(keys[index]) <= key) continue;
    ++ahead;
    mass_ahead += fixed_point(masses[index]);
  }
  return (request.top_k == 0 || workgroup_sum(ahead) < request.top_k) &&
         (request.top_p >= 1.0 || from_fixed_point(workgroup_sum(mass_ahead)) < request.top_p * total);
}

// Returns the token, and sets its probability.
int draw(Request request, uint64_t first, out float probability) {
  const float best = ranked_score(first);
  const float temperature = request.temperature > 0.0 ? request.temperature : 1.0;
  uint64_t own_total = 0ul;
  for (int index = thread(); index < key_count; index += kWorkgroupSize) {
    masses[index] = exact_exp(scaled_below(ranked_score(packUint2x32(keys[index])), best, temperature));
    own_total += fixed_point(masses[index]);
  }
  const float total = from_fixed_point(workgroup_sum(own_total));

  // If the filters reject a winner, the next is drawn from the candidates before it.
  for (uint64_t lowest = request.temperature == 0.0 ? first : 0ul;;) {
    uint64_t own_winner = 0ul;
    uint64_t own_key = 0ul;
    for (int index = thread(); index < key_count; index += kWorkgroupSize) {
      const uint64_t key = packUint2x32(keys[index]);
      if (key != first && (key < lowest || !(masses[index] >= request.min_p))) continue;
      const float noise = gumbel_noise(noise_stream(request), ranked_index(key));
      const uint64_t noisy = ranking_key(scaled_below(ranked_score(key), best, temperature) + noise, ranked_index(key));
      if (noisy > own_winner) own_key = key;
      own_winner = max(own_winner, noisy);
    }
    const bool won = own_winner == workgroup_max(own_winner);
    const uint64_t key = workgroup_max(won ? own_key : 0ul);
    probability = exact_exp(scaled_below(ranked_score(key), best, temperature)) / total;
    if (key == first || filters_keep(request, key, total)) return ranked_index(key);
    lowest = key + 1ul;
  }
}

float learned_confidence(int row, Address predecessor) {
  const int width = args.hidden.width;
  float sum = 0.0;
  for (int i = thread(); i < width + args.rank; i += kWorkgroupSize) {
    const float value = i < width ? load_bf16(row_of(args.hidden, row), i) : load_bf16(predecessor, i - width);
    sum += load_float(args.confidence_weights, i) * value;
  }
  return exact_sigmoid(workgroup_sum(sum) + load_float(args.confidence_bias, 0));
}

void main() {
  const int block = workgroup();
  const Address draft = row_of(args.drafts, block, kDraftBytes);
  Request request = load_request(block);
  int token = load_int(args.tokens, block * args.block_rows);
  for (int place = 0; place < kMaxDrafts; ++place, ++request.position) {
    float confidence = 0.0;
    if (args.first_row + place < args.block_rows) {
      const int row = block * args.block_rows + args.first_row + place;
      const Address predecessor = row_of(args.predecessors, token, 2 * args.rank);
      token = draw(request, score_candidates(row, predecessor), confidence);
      if (args.confidence_weights != kNull) confidence = learned_confidence(row, predecessor);
    } else {
      token = 0;
    }
    if (thread() == 0) {
      store_int(draft, place, token);
      store_float(draft, kMaxDrafts + place, confidence >= 0.0 ? min(confidence, 1.0) : 0.0);
    }
  }
}
