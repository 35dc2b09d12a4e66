#version 460
// The scores of ops/select_blocks.h. A pass takes some queries over their sequence's index keys, and its workgroups
// take the blocks in turn, so the size of a launch does not depend on the rows' positions.

#define ARGUMENTS SelectBlocksArguments
#include "common/prelude.glsl"
#include "attention/cache.glsl"

layout(constant_id = 1) const int kQueries = kScoredQueries;
const int kWidth = kHeadWidth;
#include "attention/key_stage.glsl"
#include "attention/scores.glsl"

void main() {
  const int kv_heads = args.cache.kv_heads;
  const int first = workgroup() / args.workgroups_per_pass * args.queries_together;
  const int count = min(args.queries_together, args.query_count - first);
  const int last_row = (args.first_query + first + count - 1) / kv_heads;
  const int last_block = position_of(last_row) / kBlockTokens;
  int block = args.initial + workgroup() % args.workgroups_per_pass;
  if (last_block < args.kept || block > last_block - args.local) return;

  for (int i = thread(); i < kQueries * kQuads; i += kThreads) {
    const int query = args.first_query + first + min(i / kQuads, count - 1);
    query_quads[i % kQuads][i / kQuads] =
        load_bf16_quad(row_of(args.queries, query / kv_heads), query % kv_heads * kQuads + i % kQuads);
  }
  for (; block <= last_block - args.local; block += args.workgroups_per_pass) {
    const Address plane = plane_at(sequence_of(last_row), block, 2 * kv_heads);
    Fetched keys[kStagesPerBlock];
    [[unroll]] for (int nth = 0; nth < kStagesPerBlock; ++nth)
      keys[nth] = fetch_stage(plane, stage_of(nth, 0, kBlockTokens));
    float score = -kInfinity;
    [[unroll]] for (int nth = 0; nth < kStagesPerBlock; ++nth) {
      score_stage(keys[nth]);
      score = max(score, largest_score(load_run(stage_of(nth, 0, kBlockTokens))));
    }
    if (thread() < count) store_float(row_of(args.scores, first + thread(), 4 * args.cache.max_blocks), block, score);
  }
}
