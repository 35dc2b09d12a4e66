#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace sluice::ops::vulkan {

struct ShaderCode {
  std::string_view name;  // its file's, without .comp
  std::span<const uint32_t> words;
};

// The SPIR-V of shaders/, in a file that the build writes.
std::span<const ShaderCode> embedded_shaders();

// glslang's `precise` does not reach fma(), and a driver could then reorder a row's sums differently in two kernels.
// This marks every one.
std::vector<uint32_t> with_precise_fmas(std::span<const uint32_t> module);

// Undoes [[unroll]]. A driver for the CPU spends far longer on compiling the unrolled code than on running it.
void keep_loops(std::span<uint32_t> module);

}  // namespace sluice::ops::vulkan
