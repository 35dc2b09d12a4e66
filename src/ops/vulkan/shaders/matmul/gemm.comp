#version 460
// The baseline's prefill matmul. A workgroup makes kGemmRows rows of kGemmStrips strips, 32 columns at a time, from
// floats in shared memory. Each output adds its products one by one in the order of the columns, as the CPU does.

#define ARGUMENTS MatmulArguments
#include "common/prelude.glsl"
#include "matmul/batches.glsl"
#include "matmul/weights.glsl"

const int kThreads = kGemmThreads;
layout(local_size_x = kThreads) in;

const int kOutputs = 16 * kGemmStrips;
const int kQuads = 8;  // of columns, in a step
const int kOwnRows = 16 * kGemmRows / kThreads;
const int kOwnStrips = 4;
const int kFetches = 2 * kOutputs / kThreads;  // a thread's in a step, each of 16 weights and 8 inputs

// The gaps put the stores of neighbouring threads in other banks.
shared vec4 weight_quads[kQuads][kOutputs + 1];
shared vec4 input_quads[kQuads][kGemmRows + 1];
shared float biases[kOutputs];
shared float input_sums[kQuads / 2][kGemmRows];

// A step's weights and inputs are fetched before the last step's products, which then hide the wait.
struct Fetched {
  FetchedWeights weights;
  uvec4 inputs;
};

int weight_lane(int index, int step) { return 4 * (index / 2 % 8) + 2 * (step % 2) + index % 2; }

Fetched fetch(Address strip, Address inputs, int index, int step) {
  return Fetched(fetch_weights(tile_at(strip, 0, step / 2), weight_lane(index, step), index / 16 % 2),
                 load_chunk(inputs, 4 * step + index % 4));
}

void stage(Fetched fetched, int index, int step) {
  const WeightBlock block = dequantize(fetched.weights, weight_lane(index, step), index / 16 % 2);
  [[unroll]] for (int i = 0; i < 4; ++i)
    weight_quads[4 * (index % 2) + i][index / 2] = block.codes[i] * block.scale;
  if (kIsAffine && index % 2 == 0) biases[index / 2] = block.bias;

  const int row = index / 4;
  const int chunk = index % 4;
  const vec4 first = from_inputs(fetched.inputs.xy);
  const vec4 second = from_inputs(fetched.inputs.zw);
  input_quads[2 * chunk][row] = first;
  input_quads[2 * chunk + 1][row] = second;
  if (!kIsAffine) return;
  float sum = 0.0;
  [[unroll]] for (int i = 0; i < 4; ++i)
    sum = fma(second[i], 1.0, fma(first[i], 1.0, sum));
  input_sums[chunk][row] = sum;
}

// A thread owns rows g and g + 8 of its strips, which are both inputs of a gated matrix's activation.
int g;
int own_strip;
int own_row;

void add_products(inout vec2 sums[kOwnRows][kOwnStrips]) {
  for (int quad = 0; quad < kQuads; ++quad) {
    vec4 values[kOwnRows];
    [[unroll]] for (int row = 0; row < kOwnRows; ++row)
      values[row] = input_quads[quad][own_row + row];
    [[unroll]] for (int strip = 0; strip < kOwnStrips; ++strip) {
      const vec4 first = weight_quads[quad][16 * (own_strip + strip) + g];
      const vec4 second = weight_quads[quad][16 * (own_strip + strip) + 8 + g];
      [[unroll]] for (int i = 0; i < 4 * kOwnRows; ++i) {
        sums[i / 4][strip] = fma(vec2(first[i % 4], second[i % 4]), vec2(values[i / 4][i % 4]), sums[i / 4][strip]);
      }
    }
  }
  if (!kIsAffine) return;
  [[unroll]] for (int row = 0; row < kOwnRows; ++row) {
    float input_sum = 0.0;
    [[unroll]] for (int chunk = 0; chunk < 4; ++chunk)
      input_sum = fma(input_sums[chunk][own_row + row], 1.0, input_sum);
    [[unroll]] for (int strip = 0; strip < kOwnStrips; ++strip) {
      const int place = 16 * (own_strip + strip) + g;
      sums[row][strip] = fma(vec2(biases[place], biases[place + 8]), vec2(input_sum), sums[row][strip]);
    }
  }
}

void main() {
  const Batch batch = find_batch(workgroup() % args.batches, kGemmRows);
  const int first_strip = workgroup() / args.batches * kGemmStrips;
  if (batch.matrix == kNull) return;
  Address strips[kFetches];
  Address inputs[kFetches];
  Fetched fetched[kFetches];
  [[unroll]] for (int i = 0; i < kFetches; ++i) {
    const int index = i * kThreads + thread();
    strips[i] = tile_at(batch.matrix, first_strip + index / 32, 0);
    inputs[i] = row_of(args.inputs, input_row(output_row(batch, min(index / 4, batch.rows - 1))));
    fetched[i] = fetch(strips[i], inputs[i], index, 0);
  }

  g = thread() % 8;
  own_strip = thread() / 8 % 2 * kOwnStrips;
  own_row = thread() / 16 * kOwnRows;
  vec2 sums[kOwnRows][kOwnStrips];
  [[unroll]] for (int i = 0; i < kOwnRows * kOwnStrips; ++i)
    sums[i / kOwnStrips][i % kOwnStrips] = vec2(0);

  const int steps = 2 * tiles_per_strip();
  for (int step = 0; step < steps; ++step) {
    barrier();
    [[unroll]] for (int i = 0; i < kFetches; ++i)
      stage(fetched[i], i * kThreads + thread(), step);
    barrier();
    [[unroll]] for (int i = 0; i < kFetches; ++i)
      fetched[i] = fetch(strips[i], inputs[i], i * kThreads + thread(), min(step + 1, steps - 1));
    if (own_row < batch.rows) add_products(sums);
  }

  // The sums are indexed by constants alone, so that they stay in registers. This copy may live in memory.
  vec2 finished[kOwnRows * kOwnStrips];
  [[unroll]] for (int i = 0; i < kOwnRows * kOwnStrips; ++i)
    finished[i] = sums[i / kOwnStrips][i % kOwnStrips];
  [[dont_unroll]] for (int i = 0; i < min(kOwnRows, batch.rows - own_row) * kOwnStrips; ++i) {
    write_outputs(batch.matrix, first_strip + own_strip + i % kOwnStrips, g,
                  output_row(batch, own_row + i / kOwnStrips), finished[i]);
  }
}
