// Which blocks a row attends to, and how their stages are dealt to the splits. Both depend on nothing but that row.

struct Reach {
  int first_position;
  int end_position;
  Address selection;  // null for every block between those
  int stages;         // some of which may have no token in reach
  int stages_per_split;
};

Reach reach_of(int row, int kv_head) {
  Reach reach = Reach(0, position_of(row) + 1, kNull, 0, 0);
  if (args.window > 0) {
    reach.first_position = max(reach.end_position - args.window, 0);
    reach.end_position = position_of(row - row % args.block_rows) + args.block_rows;
  }
  int blocks = ceil_div(reach.end_position, kBlockTokens) - reach.first_position / kBlockTokens;
  if (args.selection != kNull) {
    reach.selection = row_of(args.selection, row * args.cache.kv_heads + kv_head, 4 * args.kept_blocks);
    blocks = args.kept_blocks;
  }
  reach.stages = kStagesPerBlock * blocks;
  reach.stages_per_split = ceil_div(reach.stages, args.splits);
  return reach;
}

// Negative past the end of a selection.
int block_in(Reach reach, int stage) {
  const int nth = stage / kStagesPerBlock;
  return reach.selection == kNull ? reach.first_position / kBlockTokens + nth : load_int(reach.selection, nth);
}

Address partial_at(int row, int query_head, int split) {
  const int query = (row - args.first_row) * args.cache.kv_heads * args.group + query_head;
  return row_of(args.partials, query * args.splits + split, 4 * kPartialFloats);
}

const float kScoreScale = 0.08838834764831845;  // 1 / sqrt(kHeadWidth)
