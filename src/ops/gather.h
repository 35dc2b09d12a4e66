#pragma once

#include <cstdint>

#include "base/numeric.h"

namespace sluice {

// out[r] = table[indices[r]]: the embedding, and the rows that go on to the head.
struct GatherArgs {
  const Bf16* table = nullptr;       // [any][width]
  const int32_t* indices = nullptr;  // [rows]
  int rows = 0;
  int width = 0;
  Bf16* out = nullptr;  // [rows][width]
};

}  // namespace sluice
