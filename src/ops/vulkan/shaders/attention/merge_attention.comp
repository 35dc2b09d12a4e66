#version 460
// Merges attention's splits in ascending order. A workgroup for each row and query head.

#define ARGUMENTS AttentionArguments
#include "common/prelude.glsl"
#include "attention/cache.glsl"
#include "attention/splits.glsl"

layout(local_size_x = kHeadWidth) in;

void main() {
  const int heads = args.cache.kv_heads * args.group;
  const int head = workgroup() % heads;
  const int row = args.first_row + workgroup() / heads;

  // The loads are made together, and those past the last split are then left out. An empty split has no weight.
  float sums[kMostSplits];
  vec2 largests_and_totals[kMostSplits];
  float largest = -kInfinity;
  [[unroll]] for (int split = 0; split < kMostSplits; ++split) {
    const Address partial = partial_at(row, head, min(split, args.splits - 1));
    sums[split] = load_float(partial, thread());
    largests_and_totals[split] = uintBitsToFloat(load_pair(partial, kHeadWidth / 2));
    largest = max(largest, largests_and_totals[split].x);
  }
  float sum = 0.0;
  float total = 0.0;
  [[unroll]] for (int split = 0; split < kMostSplits; ++split) {
    const float weight = split < args.splits ? exp((largests_and_totals[split].x - largest) * kScoreScale) : 0.0;
    sum = fma(weight, sums[split], sum);
    total = fma(weight, largests_and_totals[split].y, total);
  }
  store_short(row_of(args.outputs, row), head * kHeadWidth + thread(), to_bf16(sum / total));
}
