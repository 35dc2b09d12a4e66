#version 460
// ops/add_norm.h. A workgroup for each row.

#define ARGUMENTS AddNormArguments
#include "common/prelude.glsl"

// With these known, a thread makes all of its loads before it waits for one.
layout(constant_id = 0) const int kOwnQuads = 1;
layout(constant_id = 1) const int kPicks = 0;
layout(constant_id = 2) const bool kHasDelta = false;

layout(local_size_x = kWorkgroupSize) in;
#include "common/reduce.glsl"

vec4 update_of(int row, int quad) {
  precise vec4 update = vec4(0);
  [[unroll]] for (int pick = 0; pick < kPicks; ++pick) {
    const vec4 values = load_bf16_quad(row_of(args.pick_outputs, row * kPicks + pick), quad);
    update += load_float(row_of(args.pick_weights, row), pick) * values;
  }
  update += load_bf16_quad(row_of(args.delta, row), quad);
  return update;
}

void main() {
  const int row = workgroup();
  const int quads = args.residual.width / 4;
  const Address residual = row_of(args.residual, row);
  uvec2 sums[kOwnQuads];
  vec4 weights[kOwnQuads];
  precise vec4 squares = vec4(0);
  [[unroll]] for (int i = 0; i < kOwnQuads; ++i) {
    const int quad = i * kWorkgroupSize + thread();
    const int loaded = min(quad, quads - 1);
    weights[i] = load_float_quad(args.weight, loaded);
    sums[i] = load_pair(residual, loaded);
    if (kHasDelta) {
      precise const vec4 sum = from_bf16s(sums[i]) + update_of(row, loaded);
      sums[i] = to_bf16s(sum);
    }
    const vec4 values = from_bf16s(quad < quads ? sums[i] : uvec2(0));
    squares += values * values;
  }
  const float root = sqrt(workgroup_sum(sum_of(squares)) / float(args.residual.width) + args.epsilon);
  [[unroll]] for (int i = 0; i < kOwnQuads; ++i) {
    const int quad = i * kWorkgroupSize + thread();
    if (quad >= quads) break;
    precise const vec4 normed = from_bf16s(sums[i]) / root * (1.0 + weights[i]);
    if (kHasDelta) store_pair(residual, quad, sums[i]);
    store_bf16_quad(row_of(args.normed, row), quad, normed);
  }
}
