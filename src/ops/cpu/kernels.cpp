// Highway compiles this file once for each instruction set. All of its scaffolding is here.

#include "ops/cpu/kernels.h"

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>
#include <span>

#include "base/numeric.h"
#include "ops/cache_codes.h"
#include "ops/split_bf16.h"
#include "ops/trellis.h"
#include "platform/machine.h"

// That leaves AVX-512 with and without VNNI, AVX2 and SSE2, or plain NEON. The kernels keep vectors in arrays, which
// SVE does not allow, and which GCC cannot construct under NEON's extensions.
#define HWY_DISABLED_TARGETS \
  (HWY_AVX10_2 | HWY_AVX3_SPR | HWY_AVX3_ZEN4 | HWY_SSE4 | HWY_SSSE3 | HWY_ALL_SVE | HWY_NEON | HWY_NEON_BF16)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sluice::ops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// These have no include guards and include nothing themselves. Each group builds on those before it.
#include "ops/cpu/simd/vectors-inl.h"

#include "ops/cpu/simd/cache_plane-inl.h"
#include "ops/cpu/simd/ggml_cells-inl.h"
#include "ops/cpu/simd/outer_product-inl.h"
#include "ops/cpu/simd/tiles-inl.h"

#include "ops/cpu/simd/attention-inl.h"
#include "ops/cpu/simd/float_matmul-inl.h"
#include "ops/cpu/simd/indexer-inl.h"
#include "ops/cpu/simd/integer_gemv-inl.h"
#include "ops/cpu/simd/logits-inl.h"
#include "ops/cpu/simd/patch_attention-inl.h"
#include "ops/cpu/simd/tensor_core-inl.h"

#include "ops/cpu/simd/block_gemv-inl.h"
#include "ops/cpu/simd/ggml_gemv-inl.h"

constexpr Kernels kKernels{
    .column_order = column_order,
    .gemv = gemv,
    .integer_gemv = integer_gemv<kUsualDots>,
    .block_gemv = block_gemv,
    .ggml_gemv = ggml_gemv,
    .ggml_integer_gemv = ggml_integer_gemv,
    .ggml_row = ggml_row,
    .gemm = gemm,
    .round_to_grid = round_to_grid,
    .tensor_core_gemm = tensor_core_gemm,
    .head_to_floats = head_to_floats,
    .score_block = score_block,
    .spread_queries = spread_queries,
    .attend_block = attend_block,
    .merge_attention = merge_attention,
    .finish_attention = finish_attention,
    .attend_patches = attend_patches,
    .largest_logit = largest_logit,
    .relative_probabilities = relative_probabilities,
};

}  // namespace
}  // namespace sluice::ops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sluice::ops::cpu {

std::vector<SimdTarget> supported_targets() {
#if HWY_ARCH_ARM_A64
  // Highway's library for Arm must stay unused: it needs a newer libgcc than Debian 12 has.
  const std::vector<int64_t> targets{HWY_STATIC_TARGET};
#else
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
#endif
  std::vector<SimdTarget> supported;
#if HWY_ARCH_ARM_A64
  static constexpr Kernels kWithDots = [] {
    Kernels kernels = HWY_NAMESPACE::kKernels;
    kernels.integer_gemv = HWY_NAMESPACE::integer_gemv<HWY_NAMESPACE::Dots::kOfFour>;
    return kernels;
  }();
  if (platform::has_arm_dot_products()) supported.push_back({"NEON_DOT", &kWithDots});
#endif
  for (const int64_t target : targets) {
#define SLUICE_ADD_IF_CHOSEN(TARGET, NAMESPACE) \
  if (target == (TARGET)) supported.push_back({hwy::TargetName(target), &NAMESPACE::kKernels});
    HWY_VISIT_TARGETS(SLUICE_ADD_IF_CHOSEN)
  }
  return supported;
}

}  // namespace sluice::ops::cpu
#endif
