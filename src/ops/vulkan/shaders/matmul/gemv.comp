#version 460
// The decode matmul. A workgroup streams kStrips strips for a batch's rows. Its threads are the tile's 32 lanes,
// kSlices times over, and a slice takes every kSlices-th tile. So a row's sums are in an order that only the shape
// decides.
//
// With kIntegers it does the five steps of ops/expert_mlp.h instead. Four slices then make a thread for each of the
// sixteen accumulators. Floats hold those integers exactly.

#define ARGUMENTS MatmulArguments
#include "common/prelude.glsl"
#include "matmul/batches.glsl"
#include "matmul/weights.glsl"

layout(constant_id = 1) const int kRows = 1;
layout(constant_id = 2) const bool kIntegers = false;
layout(local_size_x_id = 3) in;
layout(constant_id = 4) const int kStrips = 1;

const float kLeastBlockTerm = 9.860761315262648e-32;  // 2^-103
const int kSlices = int(gl_WorkGroupSize.x) / 32;     // 4 or 8

shared vec2 lane_sums[kRows * kStrips][gl_WorkGroupSize.x];

struct InputBlock {
  vec4 values[4];
  float step;  // with kIntegers, as BlockQuantizer's
};

InputBlock load_inputs(Address row, int index) {
  InputBlock block;
  [[unroll]] for (int i = 0; i < 2; ++i) {
    const uvec4 chunk = load_chunk(row, 2 * index + i);
    block.values[2 * i] = from_inputs(chunk.xy);
    block.values[2 * i + 1] = from_inputs(chunk.zw);
  }
  block.step = 1.0;
  if (!kIntegers) return block;

  // If max() passes over a NaN, that still reaches the sum through its own product.
  const vec4 largest =
      max(max(abs(block.values[0]), abs(block.values[1])), max(abs(block.values[2]), abs(block.values[3])));
  const int exponent = max(int(magnitude_bits(max(max(largest.x, largest.y), max(largest.z, largest.w))) >> 23), 32);
  [[unroll]] for (int i = 0; i < 4; ++i) {
    const vec4 shifted = fma(block.values[i], vec4(power_of_two(140 - exponent)), vec4(kRoundingShift));
    block.values[i] = fma(shifted, vec4(1), vec4(-kRoundingShift));
  }
  block.step = exponent == 255 ? kNan : power_of_two(exponent - 141);
  return block;
}

// For Metal, each precise sum or product becomes a call that is not inlined. So the loop has only fma().
float add_block(float sum, WeightBlock weights, InputBlock inputs) {
  precise float product = 0.0;
  precise float input_sum = 0.0;
  [[unroll]] for (int i = 0; i < 16; ++i) {
    product = fma(weights.codes[i / 4][i % 4], inputs.values[i / 4][i % 4], product);
    if (kIsAffine) input_sum = fma(inputs.values[i / 4][i % 4], 1.0, input_sum);
  }
  if (kIntegers && kFormat != kNvfp4) {
    // Only an affine scale is no power of two.
    precise const float value =
        kIsAffine ? product * weights.scale + input_sum * weights.bias : fma(product, weights.scale, 0.0);
    const float term = fma(value, fma(inputs.step, 2.0, 0.0), 0.0);
    return fma(abs(term) < kLeastBlockTerm ? 0.0 : term, 1.0, sum);
  }
  if (kIntegers) {
    // Each fma() here multiplies by a power of two, which is exact.
    const float scale = fma(fma(weights.scale, 1.0 / kE2m1Factor, 0.0), inputs.step, 0.0);
    precise const float result = sum + fma(product, 2.0 * kE2m1Factor, 0.0) * scale;
    return result;
  }
  sum = fma(weights.scale, product, sum);
  return kIsAffine ? fma(weights.bias, input_sum, sum) : sum;
}

// Accumulator 4 * slice + t is a lane's sum. With eight slices this is the first fold by halves, and with four nothing.
vec2 accumulator(int place, int g, int slice, int t) {
  const int lane = 32 * slice + 4 * g + t;
  precise vec2 sum = lane_sums[place][lane];
  if (kSlices == 8) sum += lane_sums[place][lane + 4 * 32];
  return sum;
}

vec2 fold(int place, int g) {
  precise vec2 sums[4];
  [[unroll]] for (int t = 0; t < 4; ++t) {
    sums[t] = (accumulator(place, g, 0, t) + accumulator(place, g, 2, t)) +
              (accumulator(place, g, 1, t) + accumulator(place, g, 3, t));
  }
  precise const vec2 whole = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  return whole;
}

// A thread's part of a tile of each strip.
struct Fetched {
  FetchedWeights weights[kMostGemvStrips][2];
};

Fetched fetch(Address matrix, int first_strip, int tile) {
  Fetched fetched;
  [[unroll]] for (int strip = 0; strip < kStrips; ++strip) {
    if (kFormat == kSplitBf16) {
      fetched.weights[strip] = fetch_split(matrix, first_strip + strip, tile, thread() % 32);
    } else {
      fetched.weights[strip] = fetch_both(tile_at(matrix, first_strip + strip, tile), thread() % 32);
    }
  }
  return fetched;
}

void main() {
  // Neighbouring workgroups take the same strip, which the cache then holds for the next batch.
  const Batch batch = find_batch(workgroup() % args.batches, kRows);
  const int first_strip = workgroup() / args.batches * kStrips;
  if (batch.matrix == kNull) return;

  Address inputs[kRows];
  [[unroll]] for (int row = 0; row < kRows; ++row)
    inputs[row] = row_of(args.inputs, input_row(output_row(batch, min(row, batch.rows - 1))));
  vec2 sums[kRows * kStrips];
  [[unroll]] for (int place = 0; place < kRows * kStrips; ++place)
    sums[place] = vec2(0);

  const int lane = thread() % 32;
  Fetched next = fetch(batch.matrix, first_strip, min(thread() / 32, tiles_per_strip() - 1));
  for (int tile = thread() / 32; tile < tiles_per_strip(); tile += kSlices) {
    // Fetching a tile ahead, behind a branch, keeps compilers from moving each load down to its first use.
    const Fetched fetched = next;
    if (tile + kSlices < tiles_per_strip()) next = fetch(batch.matrix, first_strip, tile + kSlices);
    WeightBlock weights[2 * kStrips];
    [[unroll]] for (int i = 0; i < 2 * kStrips; ++i)
      weights[i] = dequantize(fetched.weights[i / 2][i % 2], lane, i % 2);
    [[unroll]] for (int row = 0; row < kRows; ++row) {
      if (row > 0 && row >= batch.rows) continue;
      const InputBlock block = load_inputs(inputs[row], 4 * tile + lane % 4);
      [[unroll]] for (int i = 0; i < 2 * kStrips; ++i)
        sums[row * kStrips + i / 2][i % 2] = add_block(sums[row * kStrips + i / 2][i % 2], weights[i], block);
    }
  }

  [[unroll]] for (int place = 0; place < kRows * kStrips; ++place)
    lane_sums[place][thread()] = sums[place];
  barrier();
  const int place = thread() / 8;
  if (place / kStrips >= batch.rows) return;
  write_outputs(batch.matrix, first_strip + place % kStrips, thread() % 8, output_row(batch, place / kStrips),
                fold(place, thread() % 8));
}
