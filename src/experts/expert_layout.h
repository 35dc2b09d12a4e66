#pragma once

#include <functional>
#include <span>
#include <vector>

#include "memory/expert_tiers.h"
#include "ops/expert_mlp.h"

namespace sluice::experts {

// layer * experts + expert, counting the layers that have none.
using ExpertId = int;

// A model's routed experts, or one rank's.
struct ExpertLayout {
  std::vector<ops::ExpertShape> layers;  // empty shapes for the dense ones
  int experts = 0;                       // in each of the others
  int picks_per_row = 0;
  int foreign_experts = 0;  // a layer's others, which other ranks have. Their picks are `experts`, whose slot is null

  int slots_per_layer() const { return experts + (foreign_experts > 0 ? 1 : 0); }
  // The routed experts have the same widths in every layer.
  const ops::ExpertShape& first_shape() const { return layers[next_layer(0)]; }
  int count() const;
  uint64_t bytes() const;
  uint64_t slot_bytes() const;
  std::vector<memory::SizeCount> sizes() const;  // of the experts, each size once
  // The first layer with experts from `layer` on, or -1.
  int next_layer(int layer) const;

  ExpertId id(int layer, int expert) const { return layer * experts + expert; }
  int layer_of(ExpertId id) const { return id / experts; }
  ExpertId id_count() const { return static_cast<int>(layers.size()) * experts; }

  // Fills in what the decoder does not know.
  ops::ExpertMlpArgs complete(ops::ExpertMlpArgs args, int layer, const std::byte* const* slots) const {
    args.slots = slots;
    args.experts = slots_per_layer();
    args.shape = layers[layer];
    return args;
  }
};

// An expert to be read from the checkpoint and packed.
struct ExpertRead {
  int layer = 0;
  int expert = 0;
  std::byte* place = nullptr;
  bool on_host = false;
};

// Reads into host memory, from any thread, without calling the device's driver.
using ExpertReader = std::function<void(std::span<const ExpertRead>)>;

}  // namespace sluice::experts
