#pragma once

// The texts of MiniMax's JSON files, made from a GGUF file's keys and the shapes of its tensors, and the reverse.

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "checkpoint/gguf/container.h"

namespace sluice::checkpoint::gguf {

inline constexpr std::string_view kArchitecture = "minimax-m3";

// `tensors` are the whole set's. Refuses a set that lacks indexers.
std::string model_config(const Container& first, std::span<const RawTensor> tensors);
std::string with_vision_config(const std::string& config, const Container& first, const Container& vision);
std::string preprocessor_config(const Container& vision);
std::string generation_config(const Container& first);
std::string tokenizer_json(const Container& first);
std::string tokenizer_config(const Container& first);
std::string drafter_config(const Container& drafter, const ModelConfig& target);

// Whether it is M3.1-Flash, which has an indexer in every layer.
bool is_flash(const Container& first);

nlohmann::ordered_json model_keys(const Checkpoint& checkpoint);

}  // namespace sluice::checkpoint::gguf
