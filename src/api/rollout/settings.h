#pragma once

#include <filesystem>
#include <optional>

namespace sluice::api {

// Of the array that a reply's `routed_experts` holds.
struct RoutingShape {
  int layers = 0;
  int picks = 0;
  int experts = 0;
};

// What the operator has turned on for adapters and for trainers.
struct RolloutSettings {
  int max_loras = 0;  // that may have names at once; 0 without --enable-lora
  int max_lora_rank = 0;
  int max_expert_lora_rank = 0;
  std::optional<std::filesystem::path> lora_root;  // canonical. Requests can load adapters only from under it
  bool processed_logprobs = false;
  bool sampling_masks = false;
  std::optional<RoutingShape> routed_experts;
  int tensor_ranks = 1;
  int pipeline_stages = 1;
};

}  // namespace sluice::api
