#version 460
// ops/gather.h, for a table in one of ggml's types. A workgroup for each row, and a thread for each cell.

#define ARGUMENTS GgmlGatherArguments
#include "common/prelude.glsl"

layout(constant_id = 0) const int kFormat = kBf16Weights;
layout(local_size_x = kWorkgroupSize) in;

#include "matmul/ggml.glsl"

void main() {
  const int row = load_int(args.indices, workgroup());
  const Address outputs = row_of(args.outputs, workgroup());
  for (int index = thread(); index < args.outputs.width / 16; index += kWorkgroupSize) {
    const Address superblock =
        row_of(args.table, row / 16 * (args.outputs.width / 256) + index / 16, superblock_bytes());
    const int place = 64 * (index / 4 % 4) + 8 * (row % 8) + 2 * (index % 4) + row / 8 % 2;
    const GgmlCell cell = load_ggml_cell(superblock, place, args.codebooks);
    [[unroll]] for (int i = 0; i < 16; ++i)
      store_short(outputs, 16 * index + i, to_bf16(ggml_weights(cell, i / 4)[i % 4]));
  }
}
