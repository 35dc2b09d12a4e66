#pragma once

// Every block of these kernels makes the PDL wait before it ends, even one with nothing to do. The adapters, and which
// row has which, are uploaded before a batch's first kernel, so they may be read before that wait.

#include "ops/cuda/lora/low_rank.h"
#include "ops/cuda/ptx.cuh"
#include "ops/cuda/reduce.cuh"

namespace sluice::ops::cuda {

inline constexpr int kChunkRanks = sizeof(uint4) / sizeof(Bf16);
static_assert(kChunkRanks == kRankMultiple, "one load takes a column's weights for a group of ranks");

SLUICE_DEVICE int adapter_place(const LowRankArgs& args, int out_row) {
  return args.row_adapters == nullptr ? 0 : __ldcg(args.row_adapters + out_row / args.picks_per_row);
}

// For activations, which an earlier kernel may have left in this multiprocessor's cache.
SLUICE_DEVICE uint4 load_fresh(const void* from) { return __ldcg(static_cast<const uint4*>(from)); }

SLUICE_DEVICE float bf16_of(const uint4& chunk, int index) {
  return index % 2 == 0 ? low_bf16(word_of(chunk, index / 2)) : high_bf16(word_of(chunk, index / 2));
}

SLUICE_DEVICE uint4 rounded_chunk(const float (&values)[8]) {
  return {pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]), pack_bf16(values[4], values[5]),
          pack_bf16(values[6], values[7])};
}

}  // namespace sluice::ops::cuda
