#pragma once

// The published checkpoints: which format each gives to which module.

#include <map>
#include <optional>
#include <string>

#include "checkpoint/schema/layout.h"

namespace sluice::checkpoint {

enum class CheckpointFormat {
  kRelease,  // M3.1-Flash: NVFP4 routed experts, and MXFP8 for the other linear modules
  kMxfp8,
  kBf16,
  kModelOpt,  // NVIDIA's: like the release, under other names
  kMxfp4,     // AMD's: routed and shared experts, and BF16 for the rest
  kFp8,       // per-channel routed experts, and BF16 for the rest
  kMix34,     // the MLX conversions: 3 or 4 bits for each layer's routed experts, and 8 for the rest
  kMix256k,
  kExl3,  // the pack of 3.06 bits
  // Sets of GGUF files: unsloth's, and then Maya's.
  kUdQ8KXl,
  kUdQ4KXl,
  kUdQ2KXl,
  kUdIq2Xxs,
  kUdIq1M,
  kMayaS,
  kMayaXs,
};

constexpr bool is_gguf(CheckpointFormat format) { return format >= CheckpointFormat::kUdQ8KXl; }

// The narrowest experts that the format can hold.
constexpr int least_expert_width(CheckpointFormat format) {
  return is_gguf(format) ? kSuperblockColumns : kWidthMultiple;
}

// By the names that the command line uses: those of safetensors, and those with GGUF's too.
const std::map<std::string, CheckpointFormat>& checkpoint_formats();
const std::map<std::string, CheckpointFormat>& all_formats();

// The name of the format that a repository's set of GGUF files has, if it is one of those.
std::optional<std::string> published_gguf_format(std::string_view repository, std::string_view quantisation);

constexpr bool is_routed(ModuleRole role) {
  return role == ModuleRole::kExpertInput || role == ModuleRole::kExpertOutput;
}

Naming naming_of(CheckpointFormat format);

// In a model of another depth than the release's, a layer is treated as the one that far through the release.
Coding module_coding(CheckpointFormat format, const Module& module, const ModelConfig& config);

}  // namespace sluice::checkpoint
