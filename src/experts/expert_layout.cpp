#include "experts/expert_layout.h"

#include <algorithm>

namespace sluice::experts {

int ExpertLayout::count() const {
  return experts * static_cast<int>(std::ranges::count_if(layers, &ops::ExpertShape::bytes));
}

uint64_t ExpertLayout::bytes() const {
  uint64_t total = 0;
  for (const ops::ExpertShape& shape : layers) total += shape.bytes() * experts;
  return total;
}

uint64_t ExpertLayout::slot_bytes() const { return std::ranges::max(layers, {}, &ops::ExpertShape::bytes).bytes(); }

std::vector<memory::SizeCount> ExpertLayout::sizes() const {
  std::vector<memory::SizeCount> sizes;
  for (const ops::ExpertShape& shape : layers) {
    if (shape.bytes() == 0) continue;
    auto known = std::ranges::find(sizes, shape.bytes(), &memory::SizeCount::bytes);
    if (known == sizes.end()) known = sizes.insert(known, {shape.bytes()});
    known->count += experts;
  }
  return sizes;
}

int ExpertLayout::next_layer(int layer) const {
  while (layer < std::ssize(layers) && layers[layer].bytes() == 0) ++layer;
  return layer < std::ssize(layers) ? layer : -1;
}

}  // namespace sluice::experts
