#version 460
// The choice of ops/select_blocks.h, from score_blocks' scores. A workgroup for each query.

#define ARGUMENTS SelectBlocksArguments
#include "common/prelude.glsl"
#include "attention/cache.glsl"

layout(local_size_x = kWorkgroupSize) in;

int own_block;

uint64_t key_at(int block) {
  const bool forced = own_block < args.kept || block < args.initial || block > own_block - args.local;
  return ranking_key(
      forced ? kInfinity : load_float(row_of(args.scores, workgroup(), 4 * args.cache.max_blocks), block), block);
}
#include "common/radix_select.glsl"

void main() {
  const int query = args.first_query + workgroup();
  own_block = position_of(query / args.cache.kv_heads) / kBlockTokens;
  find_best_keys(own_block + 1, 1ul, args.kept);
  const int count = min(own_block + 1, args.kept);
  if (thread() >= args.kept) return;
  int block = -1;
  int place = thread();
  if (thread() < count) {
    block = ranked_index(packUint2x32(best_keys[thread()]));
    place = 0;
    for (int other = 0; other < count; ++other) place += int(ranked_index(packUint2x32(best_keys[other])) < block);
  }
  store_int(row_of(args.selection, query, 4 * args.kept), place, block);
}
