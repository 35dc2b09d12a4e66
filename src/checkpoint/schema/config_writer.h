#pragma once

// Changes to the text of a config.json, which keep the order of its keys.

#include <string>
#include <string_view>

#include "checkpoint/schema/publications.h"

namespace sluice::checkpoint {

// `json` is the new value's text.
std::string with_key(std::string_view config, const std::string& key, std::string_view json);

// The value of the key quantization_config, for other programs: Sluice itself decides from the tensors. It is empty for
// BF16, GGUF and the MLX conversions.
std::string quantization_config(const ModelConfig& model, CheckpointFormat format);
// A whole config as the MLX conversions have it: the text model's keys are at the top level, beside `quantization`.
std::string mlx_config(std::string_view config, const ModelConfig& model, CheckpointFormat format);

// A tokenizer.json with the release's pipeline, and no tokens or merges.
std::string empty_tokenizer();

// A drafter's config as the MLX conversions have it, with its nested settings at the top level.
std::string flat_drafter_config(std::string_view config);

}  // namespace sluice::checkpoint
