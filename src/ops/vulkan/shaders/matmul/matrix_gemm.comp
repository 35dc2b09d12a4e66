#version 460
// The prefill matmul on cooperative matrices. It takes every format but bf16, whose weights fp16 cannot hold.
//
// Nothing that matters is rounded on the way to fp16. The inputs come from rows_to_fp16, or from a trellis matrix's
// rotation. Weights enter as they are where they fit, and otherwise as their codes, whose scales then multiply the sums
// of each 32 columns.
//
// A workgroup makes kMatrixGemmRows rows of kGemmStrips strips, and each of its subgroups 64 rows of some.

#include "common/matrices.glsl"
#define ARGUMENTS MatmulArguments
#include "common/prelude.glsl"
#include "matmul/batches.glsl"
#include "matmul/weights.glsl"

layout(local_size_x_id = 3) in;
layout(constant_id = 6) const int kGroups = 1;  // of 32 columns, in a step

const int kThreads = int(gl_WorkGroupSize.x);
const int kOutputs = 16 * kGemmStrips;
const int kStride = 4 * kGroups + 1;  // in chunks; the last puts neighbouring rows in other banks
const int kOwnRows = 64;
const int kOwnOutputs = 2 * kOutputs / kSubgroups;
const int kOwnStrips = kOwnOutputs / 16;
const int kWeightFetches = 2 * kGroups * kOutputs / kThreads;  // a thread's in a step
const int kInputFetches = 4 * kGroups * kMatrixGemmRows / kThreads;
const int kDown = kOwnRows / kM;
const int kAcross = kOwnOutputs / kN;
const int kDeep = 32 / kK;
const bool kScalesSums = kFormat == kMxfp8 || kFormat == kMxfp4 || kIsAffine;

shared uvec4 weight_chunks[kOutputs * kStride];
shared uvec4 input_chunks[kMatrixGemmRows * kStride];
shared float scales[kGroups * kOutputs];
shared float biases[kGroups * kOutputs];
shared int exponents[kMatrixGemmRows];  // by which the rows are scaled
shared float strip_sums[kSubgroups * kM * 16];

// Which of a step's weights, and which of its inputs, a thread's nth fetch is.
int weight_index(int nth) { return nth * kThreads + thread(); }
int fetched_output(int nth) { return weight_index(nth) / (2 * kGroups); }
int fetched_block(int nth) { return weight_index(nth) % (2 * kGroups); }
int fetched_lane(int nth, int step) {
  return 4 * (fetched_output(nth) % 8) + 2 * kGroups * step % 4 + fetched_block(nth);
}
int fetched_row(int nth) { return (nth * kThreads + thread()) / (4 * kGroups); }
int fetched_chunk() { return thread() % (4 * kGroups); }

Address strips[kWeightFetches];
uint input_offsets[kInputFetches];
// A step's weights and inputs are fetched before the last step's products, which then hide the wait.
FetchedWeights fetched_weights[kWeightFetches];
uvec4 fetched_inputs[kInputFetches];

void fetch_inputs(int step) {
  [[unroll]] for (int i = 0; i < kInputFetches; ++i)
    fetched_inputs[i] = load_chunk(args.inputs.data + (input_offsets[i] + 64 * kGroups * step), 0);
}

void fetch_weights(int step) {
  [[unroll]] for (int i = 0; i < kWeightFetches; ++i) {
    fetched_weights[i] = fetch_weights(advance(strips[i], step * kGroups / 2 * tile_bytes()), fetched_lane(i, step),
                                       fetched_output(i) / 8 % 2);
  }
}

void stage_inputs() {
  [[unroll]] for (int i = 0; i < kInputFetches; ++i)
    input_chunks[fetched_row(i) * kStride + fetched_chunk()] = fetched_inputs[i];
}

void stage_weights(int step) {
  // Codes are made normal numbers, since tensor cores keep fewer bits of a subnormal's products.
  const float lift = kFormat == kMxfp8 ? kE4m3Factor / 2.0 : kFormat == kMxfp4 ? kE2m1Factor / 2.0 : kAffineFactor;
  [[unroll]] for (int i = 0; i < kWeightFetches; ++i) {
    const WeightBlock block = dequantize(fetched_weights[i], fetched_lane(i, step), fetched_output(i) / 8 % 2);
    const float factor = kScalesSums ? lift : block.scale;
    const int place = fetched_output(i) * kStride + 2 * fetched_block(i);
    weight_chunks[place] = to_halves(block.codes[0] * factor, block.codes[1] * factor);
    weight_chunks[place + 1] = to_halves(block.codes[2] * factor, block.codes[3] * factor);
    if (!kScalesSums || fetched_block(i) % 2 != 0) continue;
    scales[fetched_block(i) / 2 * kOutputs + fetched_output(i)] = block.scale * (1.0 / lift);
    if (kIsAffine) biases[fetched_block(i) / 2 * kOutputs + fetched_output(i)] = block.bias;
  }
}

int own_row;
int own_output;
Sums sums[kDown][kAcross];

void add_products(int group) {
  LeftMatrix inputs[kDown][kDeep];
  Sums input_sums[kDown];
  [[unroll]] for (int m = 0; m < kDown; ++m) {
    input_sums[m] = Sums(0.0);
    [[unroll]] for (int k = 0; k < kDeep; ++k) {
      coopMatLoad(inputs[m][k], input_chunks, (own_row + m * kM) * kStride + 4 * group + k * kK / 8, kStride, kByRows);
      if (kIsAffine) input_sums[m] = coopMatMulAdd(inputs[m][k], RightMatrix(1.0hf), input_sums[m]);
    }
  }
  [[unroll]] for (int n = 0; n < kAcross; ++n) {
    const int place = own_output + n * kN;
    RightMatrix weights[kDeep];
    [[unroll]] for (int k = 0; k < kDeep; ++k) {
      coopMatLoad(weights[k], weight_chunks, place * kStride + 4 * group + k * kK / 8, kStride, kByColumns);
    }
    // With a stride of 0, every row is the same.
    Sums own_scales;
    Sums own_biases;
    if (kScalesSums) coopMatLoad(own_scales, scales, group * kOutputs + place, 0, kByRows);
    if (kIsAffine) coopMatLoad(own_biases, biases, group * kOutputs + place, 0, kByRows);
    [[unroll]] for (int m = 0; m < kDown; ++m) {
      Sums products = Sums(0.0);
      if (!kScalesSums) products = sums[m][n];
      [[unroll]] for (int k = 0; k < kDeep; ++k)
        products = coopMatMulAdd(inputs[m][k], weights[k], products);
      if (!kScalesSums) {
        sums[m][n] = products;
        continue;
      }
      [[unroll]] for (int i = 0; i < products.length(); ++i) {
        precise float sum = fma(own_scales[i], products[i], sums[m][n][i]);
        if (kIsAffine) sum = fma(own_biases[i], input_sums[m][i], sum);
        sums[m][n][i] = sum;
      }
    }
  }
}

void main() {
  const Batch batch = find_batch(workgroup() % args.batches, kMatrixGemmRows);
  const int first_strip = workgroup() / args.batches * kGemmStrips;
  if (batch.matrix == kNull) return;
  [[unroll]] for (int i = 0; i < kWeightFetches; ++i)
    strips[i] = tile_at(batch.matrix, first_strip + fetched_output(i) / 16, 0);
  // Rows past the batch's end repeat its last, and are not written.
  [[unroll]] for (int i = 0; i < kInputFetches; ++i) {
    const int source = input_row(output_row(batch, min(fetched_row(i), batch.rows - 1)));
    input_offsets[i] = source * args.inputs.stride + 16 * fetched_chunk();
    if (fetched_chunk() != 0) continue;
    exponents[fetched_row(i)] = kFormat == kTrellis ? 0 : load_int(args.input_exponents, source);
  }
  fetch_inputs(0);
  fetch_weights(0);

  const int subgroup = int(gl_SubgroupID);
  own_row = subgroup / (kSubgroups / 2) * kOwnRows;
  own_output = subgroup % (kSubgroups / 2) * kOwnOutputs;
  [[unroll]] for (int i = 0; i < kDown * kAcross; ++i)
    sums[i / kAcross][i % kAcross] = Sums(0.0);

  const int steps = 2 * tiles_per_strip() / kGroups;
  for (int step = 0; step < steps; ++step) {
    barrier();
    stage_inputs();
    fetch_inputs(min(step + 1, steps - 1));
    stage_weights(step);
    fetch_weights(min(step + 1, steps - 1));
    barrier();
    if (own_row >= batch.rows) continue;
    [[unroll]] for (int group = 0; group < kGroups; ++group)
      add_products(group);
  }

  // Only the driver knows which thread holds a sum, so they go through shared memory, kM rows of a strip at a time.
  const int first_sum = subgroup * kM * 16;
  for (int piece = 0; piece < kOwnStrips * kDown; ++piece) {
    barrier();
    [[unroll]] for (int i = 0; i < kDown * kAcross; ++i) {
      if (i * kN / 16 != piece) continue;
      coopMatStore(sums[i / kAcross][i % kAcross], strip_sums, first_sum + i * kN % 16, 16, kByRows);
    }
    barrier();
    for (int i = int(gl_SubgroupInvocationID); i < kM * 8; i += kThreads / kSubgroups) {
      const int row = own_row + piece / kOwnStrips * kM + i / 8;
      if (row >= batch.rows) break;
      const int place = first_sum + i / 8 * 16 + i % 8;
      precise const vec2 pair = vec2(strip_sums[place], strip_sums[place + 8]) * power_of_two(-exponents[row]);
      write_outputs(batch.matrix, first_strip + own_output / 16 + piece % kOwnStrips, i % 8, output_row(batch, row),
                    pair);
    }
  }
}
