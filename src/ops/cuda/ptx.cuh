#pragma once

// Single PTX instructions, by name. All exist from sm_80 on. Portable kernels have no assembly of their own: each of
// these has a twin for AMD in ops/hip/include/instructions.cuh, and a model in tests/emulator/nvidia/instructions.cuh.

#include <cstdint>
#include <type_traits>

#include "base/numeric.h"

#define SLUICE_DEVICE __device__ __forceinline__

namespace sluice::ops::cuda {

// A 16 x 16 bf16 operand. Lane 4g + t holds rows {g, g + 8, g, g + 8} at columns {2t, 2t, 2t + 8, 2t + 8} and the next.
struct MmaLeft {
  uint32_t pairs[4];
};

template <int kBytes>
using Words = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, uint32_t>>;

SLUICE_DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
SLUICE_DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

}  // namespace sluice::ops::cuda

#ifdef SLUICE_HIP
#include <instructions.cuh>
#else

namespace sluice::ops::cuda {

// A wave is the warps that run in lockstep, which on AMD's CDNA are two.
inline constexpr int kWarpsPerWave = 1;
// Where this is false, start_copy() has finished when it returns, and more stages gain nothing.
inline constexpr bool kAsyncCopies = true;
// Whether mma() needs more registers than its arguments take.
inline constexpr bool kWideOperands = false;
// Of a block, on sm_86, sm_89, sm_120 and sm_121.
inline constexpr size_t kMostSharedBytes = 99 * 1024;

// `holds` is the same in all of a warp.
SLUICE_DEVICE bool any_in_wave(bool holds) { return holds; }

// Has the value computed by here, and all that follows from it after here. AMD's compiler moves such work across loops
// and branches until it runs out of registers.
template <typename T>
SLUICE_DEVICE void hold_in_place(T& /*value*/) {}

// sums[16 x 8] += left[16 x 16] * right[16 x 8]. Lane 4g + t gives column g of `right`, at rows 2t and 2t + 8 and the
// next, and holds rows g, g, g + 8, g + 8 of the sums, at columns 2t, 2t + 1, 2t, 2t + 1.
//
// A whole wave must call it. A warp that does so only for the sake of another has `counts` false, and keeps its sums.
template <bool kF16 = false>
SLUICE_DEVICE void mma(float (&sums)[4], const MmaLeft& left, uint32_t right_low, uint32_t right_high,
                       bool /*counts*/ = true) {
#define SLUICE_MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                \
      : "r"(left.pairs[0]), "r"(left.pairs[1]), "r"(left.pairs[2]), "r"(left.pairs[3]), "r"(right_low),           \
        "r"(right_high))
  if constexpr (kF16) SLUICE_MMA("f16.f16");
  if constexpr (!kF16) SLUICE_MMA("bf16.bf16");
}

SLUICE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices; lanes 8i to 8i + 7 give the rows of the i-th.
template <bool kTransposed = false>
SLUICE_DEVICE uint4 load_matrices(uint32_t row_address) {
  uint4 m;
#define SLUICE_LDMATRIX(options)                                                          \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                               \
               : "r"(row_address)                                                         \
               : "memory")
  if constexpr (kTransposed) SLUICE_LDMATRIX(".trans");
  if constexpr (!kTransposed) SLUICE_LDMATRIX("");
  return m;
}

// The same, where `row` depends on the lane only through lane_index(). AMD then works out the other lanes' rows, and
// needs no shuffles.
#define SLUICE_LOAD_MATRICES(transposed, row) load_matrices<transposed>(row)

SLUICE_DEVICE uint32_t transpose_matrix(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

SLUICE_DEVICE void store_shared(uint32_t to, const uint32_t (&words)[4]) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

// cp.async: starts a copy of 16 bytes to shared memory. Unless `real`, it writes zeros and reads nothing.
SLUICE_DEVICE void start_copy(uint32_t to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

SLUICE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
SLUICE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

SLUICE_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// For weights, which are read once. They stay out of L1 and leave L2 first, or they would push out the activations, the
// block tables and the kernels' own code.
template <int kBytes = 16>
SLUICE_DEVICE Words<kBytes> load_streaming(const void* from) {
#define SLUICE_LOAD "ld.global.nc.L1::no_allocate.L2::cache_hint"
  Words<kBytes> v;
  if constexpr (kBytes == 16) {
    asm volatile(SLUICE_LOAD ".v4.u32 {%0,%1,%2,%3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(evict_first()));
  } else if constexpr (kBytes == 8) {
    asm volatile(SLUICE_LOAD ".v2.u32 {%0,%1}, [%2], %3;" : "=r"(v.x), "=r"(v.y) : "l"(from), "l"(evict_first()));
  } else {
    asm volatile(SLUICE_LOAD ".u%3 %0, [%1], %2;" : "=r"(v) : "l"(from), "l"(evict_first()), "n"(8 * kBytes));
  }
  return v;
}

SLUICE_DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Each nibble of the selector's low half picks one of the eight bytes. With its top bit set, it gives that byte's sign
// bit eight times instead.
SLUICE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

SLUICE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

SLUICE_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Subnormal inputs are kept. NVIDIA rounds a result that does not fit, and AMD truncates it.
SLUICE_DEVICE uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// What multiply_bf16(a, b) lost in rounding to `product`, exactly.
SLUICE_DEVICE uint32_t product_error_bf16(uint32_t a, uint32_t b, uint32_t product) {
  uint32_t error;
  asm("{ .reg .b32 negated; neg.bf16x2 negated, %3; fma.rn.bf16x2 %0, %1, %2, negated; }"
      : "=r"(error)
      : "r"(a), "r"(b), "r"(product));
  return error;
}

SLUICE_DEVICE uint32_t multiply_add_f16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Two words of signed 16-bit integers with four unsigned bytes.
SLUICE_DEVICE int32_t dot_four(uint32_t first, uint32_t second, uint32_t weights, int32_t sum) {
  asm("dp2a.lo.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(first), "r"(weights));
  asm("dp2a.hi.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(second), "r"(weights));
  return sum;
}

}  // namespace sluice::ops::cuda

#endif

namespace sluice::ops::cuda {

SLUICE_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) { return multiply_add_bf16(a, b, 0x80008000); }

// Two values of either sign, from 1 to 2. Zeros would draw less power, and so run at a higher clock than real work.
SLUICE_DEVICE uint32_t varied_bf16_pair(uint32_t key) {
  return (static_cast<uint32_t>(mix64(key)) & 0x807F807F) | 0x3F803F80;
}

// `index` must be known at compile time.
SLUICE_DEVICE uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

// As start_copy(), but by way of L1, for what the SM's other blocks read too.
SLUICE_DEVICE void start_cached_copy(uint32_t to, const void* from) {
#ifdef __NVCC__
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
#else
  start_copy(to, from);
#endif
}

// As start_copy(), for what load_streaming() would read.
SLUICE_DEVICE void start_streaming_copy(uint32_t to, const void* from) {
#ifdef __NVCC__
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(evict_first())
               : "memory");
#else
  start_copy(to, from);
#endif
}

}  // namespace sluice::ops::cuda
