#version 460
// ops/attention.h, and a drafter's attention. A workgroup for each KV head, row and split. With one split it writes
// the outputs, and with more it leaves partial results for merge_attention.

#define ARGUMENTS AttentionArguments
#include "common/prelude.glsl"
#include "attention/cache.glsl"
#include "attention/splits.glsl"

const int kWidth = kHeadWidth;
#include "attention/attend.glsl"

void main() {
  const int split = workgroup() % args.splits;
  const int kv_head = workgroup() / args.splits % args.cache.kv_heads;
  const int row = args.first_row + workgroup() / args.splits / args.cache.kv_heads;
  const Reach reach = reach_of(row, kv_head);
  const int sequence = sequence_of(row);
  const int first = split * reach.stages_per_split;

  const int first_head = kv_head * args.group;
  [[unroll]] for (int round = 0; round < kQueries * kQuads / kThreads; ++round) {
    const int i = round * kThreads + thread();
    const int query = min(i / kQuads, args.group - 1);
    query_quads[i % kQuads][i / kQuads] =
        load_bf16_quad(row_of(args.queries, row), (first_head + query) * kQuads + i % kQuads);
  }

  for (int nth = first; nth < min(first + reach.stages_per_split, reach.stages); ++nth) {
    const int block = block_in(reach, nth);
    const int start = block * kBlockTokens;
    const Stage stage = stage_of(nth % kStagesPerBlock, reach.first_position - start, reach.end_position - start);
    if (block < 0 || stage.first >= stage.end) continue;
    attend_stage(plane_at(sequence, block, kv_head), plane_at(sequence, block, args.cache.kv_heads + kv_head), stage,
                 kScoreScale);
  }
  add_totals();

  [[unroll]] for (int i = 0; i < 4; ++i) {
    if (own_query(i) >= args.group) continue;
    const int head = first_head + own_query(i);
    if (args.splits == 1) {
      store_bf16_quad(row_of(args.outputs, row), head * kQuads + own_quad(i),
                      value_sums[i] / query_values[own_query(i)]);
    } else {
      store_chunk(partial_at(row, head, split), own_quad(i), floatBitsToUint(value_sums[i]));
    }
  }
  if (args.splits == 1 || thread() >= args.group) return;
  store_pair(partial_at(row, first_head + thread(), split), kHeadWidth / 2,
             floatBitsToUint(vec2(largest_so_far, query_values[thread()])));
}
