#include "experts/expert_store.h"

namespace sluice {

uint64_t ExpertStore::bytes_needed(std::span<const std::optional<ExpertShape>> layers, int experts) {
  uint64_t bytes = 0;
  for (const auto& shape : layers) bytes += shape ? shape->bytes() * experts : 0;
  return bytes;
}

ExpertStore::ExpertStore(Backend& backend, std::span<const std::optional<ExpertShape>> layers, int experts)
    : backend_(backend), experts_(experts) {
  for (const auto& shape : layers) {
    Layer& layer = layers_.emplace_back();
    if (!shape) continue;
    layer.shape = *shape;
    layer.memory = backend.device().allocate(shape->bytes() * experts);
    std::vector<const std::byte*> slots(experts);
    for (int expert = 0; expert < experts; ++expert)
      slots[expert] = place(static_cast<int>(layers_.size()) - 1, expert);
    layer.slots = {backend.device(), slots};
  }
}

std::byte* ExpertStore::place(int layer, int expert) const {
  return layers_[layer].memory.get() + expert * layers_[layer].shape.bytes();
}

void ExpertStore::run(int layer, ExpertMlpArgs args) const {
  args.slots = layers_[layer].slots.data();
  args.experts = experts_;
  args.shape = layers_[layer].shape;
  backend_.expert_mlp(args);
}

}  // namespace sluice
