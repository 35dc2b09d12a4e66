#pragma once

// From the flags for adapters and trainers to what the engine and the APIs take.

#include <optional>
#include <string>
#include <vector>

#include "api/rollout/settings.h"
#include "checkpoint/checkpoint.h"
#include "engine/options.h"

namespace sluice::cli {

struct AdapterSource {
  std::string name;
  std::string path;    // a folder or a hub name
  std::string folder;  // once it has been found
};

struct RolloutOptions {
  bool enable_lora = false;
  std::vector<AdapterSource> adapters;
  int max_loras = 1;
  int max_cpu_loras = 1;
  std::optional<int> max_lora_rank;  // by default, these two are what `adapters` need
  std::optional<int> max_expert_lora_rank;
  std::optional<std::string> lora_root;
  bool admin_routes = false;
  bool processed_logprobs = false;
  bool sampling_masks = false;
  bool routed_experts = false;
};

struct RolloutPlan {
  std::vector<AdapterSource> adapters;
  api::RolloutSettings settings;
  bool admin_routes = false;

  void apply_to(engine::EngineOptions& options) const;
};

// Fetches the adapters that are on the hub, and checks all their headers, so that a wrong one is refused before the
// model's weights are read.
RolloutPlan plan_rollouts(const RolloutOptions& options, const checkpoint::Checkpoint& model,
                          const checkpoint::RankLayout& ranks);

}  // namespace sluice::cli
