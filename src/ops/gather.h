#pragma once

#include <cstdint>

#include "ops/matrix.h"
#include "ops/view.h"

namespace sluice::ops {

// A table of 8-bit affine codes, row-major, with a scale and a bias for each `group` values.
struct AffineTable {
  const uint8_t* codes = nullptr;
  const Bf16* scales = nullptr;
  const Bf16* biases = nullptr;
  int group = 0;

  SLUICE_HOST_DEVICE Bf16 operator[](size_t index) const {
    return to_bf16(static_cast<float>(codes[index]) * to_float(scales[index / group]) +
                   to_float(biases[index / group]));
  }
};

// out[r] = table[indices[r]]: the embedding, and the rows that go on to the head. With a bf16 table, a row
// whose index is negative is left alone.
struct GatherArgs {
  const Bf16* table = nullptr;       // [any][out.width]
  const int32_t* indices = nullptr;  // [out.rows]
  View<Bf16> out;
  AffineTable affine;  // one of these two is read if `table` is null
  Matrix ggml;         // in one of ggml's types; its weights are rounded to bf16, and its output scales are not used
};

}  // namespace sluice::ops
