#version 460
// Prefill's attention on cooperative matrices. A workgroup for each KV head and row. Its products have a column for
// each query. The queries, and each stage's keys and values, are scaled by powers of two so that they fit fp16.

#include "common/matrices.glsl"
#define ARGUMENTS AttentionArguments
#include "common/prelude.glsl"
#include "attention/cache.glsl"
#include "attention/splits.glsl"

const int kWidth = kHeadWidth;
#include "attention/running_softmax.glsl"

const int kAcross = kQueries / kN;
const int kValueTiles = kWidth / kM * kAcross;
const int kOwnTiles = (kValueTiles + kSubgroups - 1) / kSubgroups;
const int kWeightStride = kStageTokens / 8 + 1;
const int kWeightExponent = 15;

shared uvec4 query_chunks[kQueries * kStageStride];
shared uvec4 weight_chunks[kQueries * kWeightStride];
// Biased: of the queries, of this stage's keys, and of all the values so far. The fourth keeps other arrays aligned.
shared uint largest_exponents[4];

Sums value_sums[kOwnTiles];
int value_exponent = exponent_for_halves(0);  // by which those are scaled

void offer_exponent(Fetched fetched, int kind) {
  uint largest = 0u;
  [[unroll]] for (int i = 0; i < kOwnChunks; ++i)
    largest = largest_in(fetched.chunks[i], largest);
  atomicMax(largest_exponents[kind], largest >> 24);
}

void store_halves(Fetched fetched, int exponent) {
  [[unroll]] for (int i = 0; i < kOwnChunks; ++i)
    fetched.chunks[i] = scaled_halves(fetched.chunks[i], exponent);
  store_stage(fetched);
}

// Returns the exponent by which they are scaled.
int store_queries(Address queries) {
  if (thread() < 3) largest_exponents[thread()] = 0u;
  barrier();
  const uvec4 chunks[2] = {load_chunk(queries, thread()), load_chunk(queries, kThreads + thread())};
  atomicMax(largest_exponents[0], largest_in(chunks[0], largest_in(chunks[1], 0u)) >> 24);
  barrier();
  const int exponent = exponent_for_halves(int(largest_exponents[0]));
  [[unroll]] for (int i = 0; i < 2; ++i) {
    const int place = i * kThreads + thread();
    query_chunks[place / kChunks * kStageStride + place % kChunks] = scaled_halves(chunks[i], exponent);
  }
  return exponent;
}

void multiply_keys() {
  for (int tile = int(gl_SubgroupID); tile < kStageTokens / kM * kAcross; tile += kSubgroups) {
    const int token = tile / kAcross * kM;
    const int query = tile % kAcross * kN;
    Sums sums = Sums(0.0);
    [[unroll]] for (int column = 0; column < kWidth; column += kK) {
      LeftMatrix keys;
      RightMatrix queries;
      coopMatLoad(keys, staged, token * kStageStride + column / 8, kStageStride, kByRows);
      coopMatLoad(queries, query_chunks, query * kStageStride + column / 8, kStageStride, kByColumns);
      sums = coopMatMulAdd(keys, queries, sums);
    }
    coopMatStore(sums, scores, token * kScoreStride + query, kScoreStride, kByRows);
  }
}

int own_tile(int nth) { return min(nth * kSubgroups + int(gl_SubgroupID), kValueTiles - 1); }

void add_values() {
  [[unroll]] for (int nth = 0; nth < kOwnTiles; ++nth) {
    const int column = own_tile(nth) / kAcross * kM;
    const int query = own_tile(nth) % kAcross * kN;
    Sums shrinks;
    coopMatLoad(shrinks, query_values, query, 0, kByRows);  // with a stride of 0, every row is the same
    Sums sums = value_sums[nth] * shrinks;
    [[unroll]] for (int token = 0; token < kStageTokens; token += kK) {
      LeftMatrix values;
      RightMatrix weights;
      coopMatLoad(values, staged, token * kStageStride + column / 8, kStageStride, kByColumns);
      coopMatLoad(weights, weight_chunks, query * kWeightStride + token / 8, kWeightStride, kByColumns);
      sums = coopMatMulAdd(values, weights, sums);
    }
    value_sums[nth] = sums;
  }
}

void attend_stage(Address key_plane, Address value_plane, Stage stage, int query_exponent) {
  const Fetched keys = fetch_stage(key_plane, stage);
  offer_exponent(keys, 1);
  barrier();
  const int key_exponent = exponent_for_halves(int(largest_exponents[1]));
  store_halves(keys, key_exponent);
  barrier();

  const Fetched values = fetch_stage(value_plane, stage);
  if (thread() == 0) largest_exponents[1] = 0u;
  multiply_keys();
  offer_exponent(values, 2);
  barrier();
  const int fall = exponent_for_halves(int(largest_exponents[2])) - value_exponent;
  value_exponent += fall;
  store_halves(values, value_exponent);

  Run run = load_run(stage);
  [[unroll]] for (int i = 0; i < kRunTokens; ++i) {
    precise const float score = run.scores[i] * power_of_two(-key_exponent) * power_of_two(-query_exponent);
    run.scores[i] = score;
  }
  const float shrink = weigh(run, kScoreScale);
  vec4 weights[2];
  [[unroll]] for (int i = 0; i < kRunTokens; ++i)
    weights[i / 4][i % 4] = run.scores[i] * power_of_two(kWeightExponent);
  weight_chunks[run_query() * kWeightStride + own_run()] = to_halves(weights[0], weights[1]);
  if (own_run() == 0) query_values[run_query()] = shrink * power_of_two(max(fall, -127));
  barrier();
  add_values();
}

void main() {
  const int kv_head = workgroup() % args.cache.kv_heads;
  const int row = workgroup() / args.cache.kv_heads;
  const Reach reach = reach_of(row, kv_head);
  const int sequence = sequence_of(row);
  const int query_exponent = store_queries(advance(row_of(args.queries, row), 2 * kWidth * kQueries * kv_head));
  [[unroll]] for (int nth = 0; nth < kOwnTiles; ++nth)
    value_sums[nth] = Sums(0.0);

  for (int nth = 0; nth < reach.stages; ++nth) {
    const int block = block_in(reach, nth);
    const Stage stage = stage_of(nth % kStagesPerBlock, 0, reach.end_position - block * kBlockTokens);
    if (block < 0 || stage.first >= stage.end) continue;
    attend_stage(plane_at(sequence, block, kv_head), plane_at(sequence, block, args.cache.kv_heads + kv_head), stage,
                 query_exponent);
  }
  add_totals();

  // Only the driver knows which thread holds a sum, so they go through shared memory, as [query][column].
  [[unroll]] for (int nth = 0; nth < kOwnTiles; ++nth) {
    if (nth * kSubgroups + int(gl_SubgroupID) >= kValueTiles) break;
    coopMatStore(value_sums[nth], staged, own_tile(nth) % kAcross * kN * kQuads + own_tile(nth) / kAcross * kM / 4,
                 kQuads, kByColumns);
  }
  barrier();
  for (int i = thread(); i < kQueries * kQuads; i += kThreads) {
    precise const vec4 scaled = uintBitsToFloat(staged[i]) * power_of_two(-kWeightExponent) / query_values[i / kQuads];
    precise const vec4 outputs = scaled * power_of_two(-value_exponent);
    store_bf16_quad(row_of(args.outputs, row), kv_head * kQueries * kQuads + i, outputs);
  }
}
