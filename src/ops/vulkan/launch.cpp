#include "ops/vulkan/launch.h"

#include <algorithm>
#include <cstring>

#include "ops/ggml.h"

namespace sluice::ops::vulkan {
namespace {

constexpr double kMostWorkgroups = 65535;  // that every driver takes in one dispatch
// A GPU runs about this many at once, so fewer would be no quicker.
constexpr double kFewestWorkgroups = 128;
// A card with memory of its own is at least this many times quicker than the GPU that kSubmissionCost is for.
constexpr double kDiscreteSpeed = 8;

}  // namespace

Context::Context(Gpu& gpu, bool with_matrices, bool graphs)
    : device(gpu, gpu.traits().is_integrated(), graphs),
      matrices(with_matrices ? gpu.traits().matrices : std::nullopt),
      ggml_codebooks(device, ggml::codebooks()),
      speed_(gpu.traits().is_integrated() ? 1 : kDiscreteSpeed) {}

const float* Context::constant(std::span<const float> values) {
  return constants_.try_emplace({values.begin(), values.end()}, device, values).first->second.data();
}

void Context::launch_bytes(const Kernel& kernel, const Work& work, std::span<const std::byte> arguments,
                           const std::optional<Footprint>& footprint) {
  const double cost = work.cost / speed_;
  const vk::Pipeline pipeline = pipeline_for(kernel);
  struct {
    int64_t first_workgroup;  // its upper half is the prelude's `zero`
    std::array<std::byte, kArgumentBytes - sizeof(int64_t)> arguments;
  } pushed{};
  std::ranges::copy(arguments, pushed.arguments.begin());
  const auto most = static_cast<int64_t>(std::clamp(kSubmissionCost / cost, kFewestWorkgroups, kMostWorkgroups));
  for (; pushed.first_workgroup < work.workgroups; pushed.first_workgroup += most) {
    const auto count = static_cast<uint32_t>(std::min(most, work.workgroups - pushed.first_workgroup));
    device.stream().dispatch(count * cost, footprint, [&](vk::CommandBuffer commands) {
      commands.bindPipeline(vk::PipelineBindPoint::eCompute, pipeline);
      commands.pushConstants(pipeline_layout(), vk::ShaderStageFlagBits::eCompute, 0, sizeof pushed, &pushed);
      commands.dispatch(count, 1, 1);
    });
  }
}

}  // namespace sluice::ops::vulkan
