#version 460
// activate of ops/low_rank.h. A workgroup for each row.

#define ARGUMENTS ActivateArguments
#include "common/prelude.glsl"

layout(local_size_x = kWorkgroupSize) in;

void main() {
  const int row = workgroup();
  if (args.picks != kNull && load_long(args.slots, load_int(args.picks, row)) == kNull) return;
  const Activation activation = Activation(kSwigluOutput, args.alpha, args.limit, args.offset);
  const Address sums = row_of(args.sums, row);
  const Address update = row_of(args.update, row);
  const int width = args.outputs.width;
  for (int column = thread(); column < width; column += kWorkgroupSize) {
    const int place = args.interleaved != 0 ? column + column / 8 * 8 : column;
    precise const float gate = load_float(sums, place) + load_bf16(update, column);
    precise const float up =
        load_float(sums, place + (args.interleaved != 0 ? 8 : width)) + load_bf16(update, width + column);
    store_short(row_of(args.outputs, row), column, to_bf16(swiglu(activation, gate, up)));
  }
}
