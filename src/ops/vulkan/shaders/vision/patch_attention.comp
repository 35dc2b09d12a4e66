#version 460
// PatchAttentionArgs of ops/vision.h. A workgroup for each head and kScoredQueries patches.

#define ARGUMENTS PatchHeadsArguments
#include "common/prelude.glsl"
#include "vision/planes.glsl"

const int kWidth = kPatchHeadWidth;

uvec4 load_plane_chunk(Address plane, int token, int chunk) { return load_chunk(plane, token * (kWidth / 8) + chunk); }
#include "attention/attend.glsl"

void main() {
  const int groups = ceil_div(args.rows, kQueries);
  const int head = workgroup() / groups;
  const int first = workgroup() % groups * kQueries;
  const int count = min(kQueries, args.rows - first);
  const int quads = args.head_width / 4;
  for (int i = thread(); i < kQueries * kQuads; i += kThreads) {
    const Address queries = row_of(args.queries, args.first_patch + first + i / kQuads);
    const bool exists = i / kQuads < count && i % kQuads < quads;
    query_quads[i % kQuads][i / kQuads] = exists ? load_bf16_quad(queries, head * quads + i % kQuads) : vec4(0);
  }

  for (int nth = 0; nth * kStageTokens < args.grid.patches; ++nth) {
    const int block = nth / kStagesPerBlock;
    attend_stage(plane_at(head, block, 0), plane_at(head, block, 1),
                 stage_of(nth % kStagesPerBlock, 0, args.grid.patches - block * kBlockPatches),
                 inversesqrt(float(args.head_width)));
  }
  add_totals();

  [[unroll]] for (int i = 0; i < 4; ++i) {
    if (own_query(i) >= count || own_quad(i) >= quads) continue;
    store_bf16_quad(row_of(args.queries, args.first_patch + first + own_query(i)), head * quads + own_quad(i),
                    value_sums[i] / query_values[own_query(i)]);
  }
}
