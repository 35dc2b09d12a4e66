#version 460
// Scales each of matrix_gemm's input rows by a power of two, so that it fits fp16. A workgroup for each row.

#define ARGUMENTS RowsToFp16Arguments
#include "common/prelude.glsl"

layout(local_size_x = kWorkgroupSize) in;
#include "common/reduce.glsl"

void main() {
  const Address inputs = row_of(args.inputs, workgroup());
  const int chunks = args.inputs.width / 8;
  uint largest = 0u;
  for (int chunk = thread(); chunk < chunks; chunk += kWorkgroupSize)
    largest = largest_in(load_chunk(inputs, chunk), largest);
  const int exponent = exponent_for_halves(int(workgroup_max(uint64_t(largest)) >> 24));
  if (thread() == 0) store_int(args.exponents, workgroup(), exponent);
  for (int chunk = thread(); chunk < chunks; chunk += kWorkgroupSize)
    store_chunk(row_of(args.outputs, workgroup()), chunk, scaled_halves(load_chunk(inputs, chunk), exponent));
}
