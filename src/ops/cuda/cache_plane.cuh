#pragma once

// How the kernels write and read a plane of the cache (ops/kv_layout.h). This is all that they know of its format.

#include "base/error.h"
#include "ops/cuda/launch.cuh"
#include "ops/cuda/ptx.cuh"
#include "ops/kv_layout.h"

namespace sluice::cuda {

inline constexpr int kHeadBytes = kHeadWidth * sizeof(Bf16);
inline constexpr int kChunksPerHead = kHeadBytes / 16;

// In shared memory a head is always bf16. Its 16-byte chunks are shuffled by token, which avoids bank conflicts.
__device__ __forceinline__ uint32_t staged_chunk(uint32_t tile, int token, int chunk) {
  return tile + token * kHeadBytes + (chunk ^ (token % 8)) * 16;
}

// A warp's hold on one head: lane i has values i and i + 32, which RoPE pairs, then 64 + 2i and the next.
struct HeadValues {
  float values[4];

  __device__ __forceinline__ static int column(int i) {
    return i < 2 ? lane_index() + i * kWarpSize : kRotaryWidth + lane_index() * 2 + i % 2;
  }
  __device__ __forceinline__ void store(Bf16* head) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) head[column(i)] = to_bf16(values[i]);
  }
};

template <CacheFormat kFormat>
struct CachePlane;

template <>
struct CachePlane<CacheFormat::kBf16> {
  __device__ __forceinline__ static void write(std::byte* plane, int token, const HeadValues& head) {
    head.store(reinterpret_cast<Bf16*>(plane + token * kHeadBytes));
  }

  // Eight values as bf16.
  __device__ __forceinline__ static uint4 read(const std::byte* plane, int token, int chunk) {
    return *reinterpret_cast<const uint4*>(plane + token * kHeadBytes + chunk * 16);
  }

  // `kThreads` threads start to copy `kTokens` tokens to shared memory. Those from `written` on become zeros.
  template <int kTokens, int kThreads>
  __device__ __forceinline__ static void stage(uint32_t tile, const std::byte* plane, int first_token, int written,
                                               int thread) {
    constexpr int kTokensAtOnce = kThreads / kChunksPerHead;
    static_assert(kTokens % kTokensAtOnce == 0);
    const int chunk = thread % kChunksPerHead;
    const int token = thread / kChunksPerHead;
    const std::byte* from = plane + ((first_token + token) * kHeadBytes + chunk * 16);
    const int left = written - first_token - token;
#pragma unroll
    for (int skipped = 0; skipped < kTokens; skipped += kTokensAtOnce) {
      // The shuffle repeats every 8 tokens, so most of the address is a constant.
      const uint32_t to = staged_chunk(tile, token + skipped % 8, chunk) + skipped / 8 * 8 * kHeadBytes;
      start_copy(to, from + skipped * kHeadBytes, skipped < left);
    }
  }
};

// Calls `action` with the format's CachePlane.
template <typename Action>
void with_cache_plane(CacheFormat format, Action action) {
  switch (format) {
    case CacheFormat::kBf16:
      return action(CachePlane<CacheFormat::kBf16>{});
    default:
      throw Error("the CUDA kernels have no such cache format");
  }
}

// Sixteen query vectors as tensor-core operands. Lane 4g + t is given vectors g and g + 8.
struct QueryTile {
  MmaLeft steps[kHeadWidth / 16];

  __device__ __forceinline__ void load(const Bf16* low, const Bf16* high) {
#pragma unroll
    for (int step = 0; step < kHeadWidth / 16; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Bf16* pair = (i % 2 == 0 ? low : high) + step * 16 + i / 2 * 8 + lane_index() % 4 * 2;
        steps[step].pairs[i] = *reinterpret_cast<const uint32_t*>(pair);
      }
    }
  }

  // Adds the products over one quarter of the width with eight keys, which load_keys() fetched.
  __device__ __forceinline__ void multiply(float (&scores)[4], int quarter, const uint4& keys) const {
    mma(scores, steps[quarter * 2], keys.x, keys.y);
    mma(scores, steps[quarter * 2 + 1], keys.z, keys.w);
  }

  __device__ __forceinline__ static uint4 load_keys(uint32_t tile, int eight, int quarter) {
    return load_matrices(staged_chunk(tile, lane_index() % 8, quarter * 4 + lane_index() / 8) + eight * 8 * kHeadBytes);
  }
};

// The largest value among the four lanes that share a row of a product.
__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

}  // namespace sluice::cuda
