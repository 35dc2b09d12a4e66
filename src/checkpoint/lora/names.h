#pragma once

// The names under which trainers save the model's modules: transformers' own, and the checkpoint's.

#include <optional>
#include <string_view>

#include "checkpoint/lora/adapter.h"

namespace sluice::checkpoint {

struct NamedModule {
  LoraTarget target = LoraTarget::kQuery;
  int layer = 0;
  bool with_up = false;       // the target is a gate, and B has up's rows after its own
  bool stacked = false;       // all of a layer's experts
  std::optional<int> expert;  // or one of them
};

// Stacked experts must be named by their parameter, as in "model.layers.3.mlp.experts.down_proj". Nothing for a name
// that is no module of this model.
std::optional<NamedModule> find_module(std::string_view name, const Checkpoint& model);

}  // namespace sluice::checkpoint
