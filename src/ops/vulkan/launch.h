#pragma once

// Starting a kernel, and the host's side of shaders/common/interface.inc.

#include <map>

#include "ops/arguments.h"
#include "ops/drafting.h"
#include "ops/trellis.h"
#include "ops/vision.h"
#include "ops/vulkan/device.h"
#include "ops/vulkan/pipelines.h"

namespace sluice::ops::vulkan {

namespace shader {

struct Address {
  Address() = default;
  template <typename T>
  Address(T* pointer) : value(address_of(static_cast<const void*>(pointer))) {}

  uint64_t value = 0;
};

#include "ops/vulkan/shaders/common/interface.inc"

static_assert(std::array{kHeadWidth, kQueriesPerKvHead, kBlockTokens, kMaxKeptBlocks, kMaxExperts, kMaxExpertsPerToken,
                         kMaxTopLogprobs, kMaxDrafts} == std::array{sluice::kHeadWidth, sluice::kQueriesPerKvHead,
                                                                    sluice::kBlockTokens, sluice::kMaxKeptBlocks,
                                                                    sluice::kMaxExperts, sluice::kMaxExpertsPerToken,
                                                                    sluice::kMaxTopLogprobs, sluice::kMaxDrafts});
static_assert(std::array{kMaxDraftRank, kShortlistClasses, kShortlistDepth, kClassRun, kPatchHeadWidth, kBlockPatches,
                         kHadamardWidth} == std::array{ops::kMaxDraftRank, ops::kShortlistClasses, ops::kShortlistDepth,
                                                       ops::kClassRun, ops::kPatchHeadWidth, ops::kBlockPatches,
                                                       ops::kHadamardWidth});
static_assert(std::array<int, 5>{kRequestBytes, kResultBytes, kAdjustmentBytes, kEditBytes, kDraftBytes} ==
              std::array<int, 5>{sizeof(SampleRequest), sizeof(SampleResult), sizeof(LogitAdjustment),
                                 sizeof(TokenEdit), sizeof(Draft)});

template <typename T>
Strided strided(View<T> view) {
  return {view.data, view.stride * static_cast<int>(sizeof(T)), view.width};
}

template <typename T>
Strided strided(T* data, int width, int stride) {
  return strided(View<T>{data, 0, width, stride});
}

}  // namespace shader

// How large a launch is. `cost` is one workgroup's, in the units of kSubmissionCost.
struct Work {
  int64_t workgroups = 0;
  double cost = 1 << 18;  // about that of a row's few passes through memory
};

// With the constants of shaders/common/matrices.glsl.
inline Kernel matrix_kernel(std::string_view name, int format, const MatrixSizes& sizes, int subgroups) {
  return {name,
          {format, sizes.rows, sizes.columns, subgroups * sizes.subgroup_size, sizes.depth, subgroups},
          sizes.subgroup_size};
}

// What the operations share.
class Context {
 public:
  Context(Gpu& gpu, bool matrices, bool graphs);

  template <typename Arguments>
  void launch(const Kernel& kernel, const Work& work, const Arguments& arguments,
              const std::optional<Footprint>& footprint = std::nullopt) {
    static_assert(sizeof(Arguments) + sizeof(uint64_t) <= kArgumentBytes && alignof(Arguments) == sizeof(uint64_t));
    launch_bytes(kernel, work, std::as_bytes(std::span(&arguments, 1)), footprint);
  }

  // A copy on the GPU of values that are too many to be arguments, and that come again and again.
  const float* constant(std::span<const float> values);

  VulkanDevice device;
  std::optional<MatrixSizes> matrices;  // none for the baseline
  device::DeviceArray<uint32_t> ggml_codebooks;
  OpLimits limits;
  std::span<std::byte> scratch;  // operations run one at a time, so they share it

 private:
  void launch_bytes(const Kernel& kernel, const Work& work, std::span<const std::byte> arguments,
                    const std::optional<Footprint>& footprint);

  double speed_;  // as a multiple of the slowest GPU's
  std::map<std::vector<float>, device::DeviceArray<float>> constants_;
};

}  // namespace sluice::ops::vulkan
