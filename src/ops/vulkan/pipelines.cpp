#include "ops/vulkan/pipelines.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "base/digest.h"
#include "base/fail.h"
#include "ops/vulkan/gpu.h"
#include "ops/vulkan/shader_code.h"
#include "platform/user_folders.h"

namespace sluice::ops::vulkan {
namespace {

namespace fs = std::filesystem;

// The file is the driver's bytes, after a line with this. Drivers trust those bytes, so a torn file must not reach
// them, and code for older shaders would only make it grow.
std::string seal_of(std::string_view contents) {
  Digester digester;
  for (const ShaderCode& shader : embedded_shaders()) digester.value(checksum(std::as_bytes(shader.words)));
  return to_hex(digester.value(checksum(std::as_bytes(std::span(contents)))).finish());
}

std::string read_sealed(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string seal;
  std::ostringstream contents;
  if (std::getline(file, seal)) contents << file.rdbuf();
  return seal == seal_of(contents.str()) ? contents.str() : std::string();
}

class Pipelines {
 public:
  Pipelines() {
    const vk::PushConstantRange arguments{vk::ShaderStageFlagBits::eCompute, 0, kArgumentBytes};
    layout_ = check(device_.createPipelineLayout({.pushConstantRangeCount = 1, .pPushConstantRanges = &arguments}),
                    "create a pipeline layout");
    if (const std::optional<fs::path> caches = platform::user_cache_folder()) {
      const vk::PhysicalDeviceProperties& gpu = Gpu::current().traits().properties;
      path_ = *caches / "sluice/vulkan" / fmt::format("{:04x}-{:04x}", gpu.vendorID, gpu.deviceID);
    }
    const std::string saved = read_sealed(path_);
    saved_bytes_ = saved.size();
    cache_ = check(device_.createPipelineCache({.initialDataSize = saved.size(), .pInitialData = saved.data()}),
                   "create a pipeline cache");
  }

  vk::PipelineLayout layout() const { return layout_; }

  vk::Pipeline find(const Kernel& kernel) {
    const std::scoped_lock lock(mutex_);
    vk::Pipeline& pipeline = pipelines_[kernel];
    if (!pipeline) {
      pipeline = compile(kernel);
      has_new_ = true;
    }
    return pipeline;
  }

  void save() {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_new_, false) || path_.empty()) return;
    const std::vector<uint8_t> bytes = device_.getPipelineCacheData(cache_).value;
    if (std::exchange(saved_bytes_, bytes.size()) == bytes.size()) return;
    const std::string contents(bytes.begin(), bytes.end());
    const fs::path partial = fmt::format("{}.{}", path_.string(), getpid());
    std::error_code ignored;
    fs::create_directories(path_.parent_path(), ignored);
    std::ofstream(partial, std::ios::binary) << seal_of(contents) << '\n' << contents;
    fs::rename(partial, path_, ignored);
  }

 private:
  vk::Pipeline compile(const Kernel& kernel) const {
    const auto shader = std::ranges::find(embedded_shaders(), kernel.shader, &ShaderCode::name);
    if (shader == embedded_shaders().end()) fail("there is no shader named {}", kernel.shader);
    const std::string action = fmt::format("compile the shader {}", kernel.shader);
    std::vector<uint32_t> words = with_precise_fmas(shader->words);
    if (Gpu::current().traits().is_software() && kernel.subgroup_size > 0) keep_loops(words);
    const vk::ShaderModule module =
        check(device_.createShaderModule({.codeSize = sizeof(uint32_t) * words.size(), .pCode = words.data()}), action);

    // The last is the prelude's kOnCpu.
    std::array<int, std::tuple_size_v<decltype(kernel.constants)> + 1> values{};
    std::ranges::copy(kernel.constants, values.begin());
    values.back() = Gpu::current().traits().is_software() ? 1 : 0;
    std::array<vk::SpecializationMapEntry, values.size()> entries;
    for (uint32_t id = 0; id < entries.size(); ++id)
      entries[id] = vk::SpecializationMapEntry{id, id * uint32_t{sizeof(int)}, sizeof(int)};
    const vk::SpecializationInfo constants{entries.size(), entries.data(), sizeof values, values.data()};
    const vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
        .requiredSubgroupSize = static_cast<uint32_t>(kernel.subgroup_size)};
    vk::PipelineShaderStageCreateInfo stage{.stage = vk::ShaderStageFlagBits::eCompute,
                                            .module = module,
                                            .pName = "main",
                                            .pSpecializationInfo = &constants};
    if (kernel.subgroup_size > 0) {
      stage.pNext = &subgroups;
      stage.flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups;
    }
    const auto compiled = device_.createComputePipeline(cache_, {.stage = stage, .layout = layout_});
    device_.destroy(module);
    return check(compiled, action);
  }

  vk::Device device_ = Gpu::current().device();
  vk::PipelineLayout layout_;
  vk::PipelineCache cache_;
  fs::path path_;  // empty for a user with no home
  std::mutex mutex_;
  std::map<Kernel, vk::Pipeline> pipelines_;
  bool has_new_ = false;
  size_t saved_bytes_ = 0;
};

Pipelines& pipelines() {
  static auto* const kPipelines = new Pipelines;
  return *kPipelines;
}

}  // namespace

vk::Pipeline pipeline_for(const Kernel& kernel) { return pipelines().find(kernel); }
vk::PipelineLayout pipeline_layout() { return pipelines().layout(); }
void save_pipeline_cache() { pipelines().save(); }

}  // namespace sluice::ops::vulkan
