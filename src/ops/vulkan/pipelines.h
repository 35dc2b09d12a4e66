#pragma once

// The embedded shaders, as pipelines. Each is compiled when it is first launched, and kept for the life of the process.
// The driver's compiled code is also kept in the user's cache folder, since MoltenVK has no such cache of its own.

#include <array>
#include <string_view>

#include "ops/vulkan/api.h"

namespace sluice::ops::vulkan {

inline constexpr uint32_t kArgumentBytes = 256;

struct Kernel {
  std::string_view shader;         // a name of shader_code.h
  std::array<int, 7> constants{};  // by their constant_id
  int subgroup_size = 0;           // if it needs one

  auto operator<=>(const Kernel&) const = default;
};

vk::Pipeline pipeline_for(const Kernel& kernel);
vk::PipelineLayout pipeline_layout();

// Does nothing unless there are new pipelines. A failure only costs the next start some time, and is ignored.
void save_pipeline_cache();

}  // namespace sluice::ops::vulkan
