#version 460
// Does nothing but multiply cooperative matrices, to show how fast this GPU can.

#include "common/matrices.glsl"
#define ARGUMENTS MultiplyRegistersArguments
#include "common/prelude.glsl"

layout(local_size_x_id = 3) in;

void main() {
  const LeftMatrix left = LeftMatrix(float16_t(0.37 + zero));
  RightMatrix right;  // whose parts differ, or a compiler could multiply by only one
  for (int i = 0; i < right.length(); ++i) right[i] = float16_t(-0.61 + 0.13 * i + zero);
  Sums sums[kIndependentProducts];
  [[unroll]] for (int i = 0; i < kIndependentProducts; ++i)
    sums[i] = Sums(float(i));
  for (int round = 0; round < args.rounds; ++round) {
    [[unroll]] for (int i = 0; i < kIndependentProducts; ++i)
      sums[i] = coopMatMulAdd(left, right, sums[i]);
  }
  [[unroll]] for (int i = 1; i < kIndependentProducts; ++i)
    sums[0] += sums[i];
  float total = 0.0;
  for (int i = 0; i < sums[0].length(); ++i) total += sums[0][i];
  if (total == 1.0) store_float(args.sink, 0, total);
}
