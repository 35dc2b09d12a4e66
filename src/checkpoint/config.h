#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/architecture.h"
#include "base/numeric.h"

namespace sluice {

struct LayerKind {
  bool sparse_attention = true;  // otherwise full causal attention, with no indexer
  bool moe = true;               // otherwise a dense MLP
  bool operator==(const LayerKind&) const = default;
};

// RoPE as the kernels take it, with YaRN already applied.
struct RopeTable {
  std::array<float, kRotaryWidth / 2> frequencies{};  // formed in fp32, as transformers forms them
  float amplitude = 1;                                // multiplies the cosine and the sine
  bool operator==(const RopeTable&) const = default;
};

// The text model. There are kQueriesPerKvHead query heads and one index head for each KV head.
struct ModelConfig {
  int hidden_width = 0;
  int vocabulary = 0;
  int kv_heads = 0;
  int dense_width = 0;
  int expert_width = 0;
  int shared_width = 0;
  int experts = 0;
  int experts_per_token = 0;
  int max_positions = 0;
  int kept_blocks = 0;
  int initial_blocks = 0;
  int local_blocks = 0;  // at least 1
  float norm_epsilon = 0;
  float swiglu_alpha = 0;
  float swiglu_limit = 0;
  float routed_scale = 0;
  RopeTable rope;
  std::vector<LayerKind> layers;

  int query_heads() const { return kv_heads * kQueriesPerKvHead; }
  bool operator==(const ModelConfig&) const = default;
};

// generation_config.json. An absent file or key leaves these values; `do_sample: false` gives temperature 0.
struct GenerationDefaults {
  float temperature = 1;
  int top_k = 0;  // 0 keeps every token
  float top_p = 1;
  float min_p = 0;
  std::vector<TokenId> stop_tokens;
};

// Each takes a file's text, and the name by which errors call it.
ModelConfig parse_model_config(std::string_view json, const std::string& file_name);
GenerationDefaults parse_generation_defaults(std::string_view json, const std::string& file_name);

}  // namespace sluice
