#include "memory/expert_tiers.h"

namespace sluice::memory {

std::vector<SizeCount> host_slots_by_size(std::span<const SizeCount> experts, int layer_experts, int host_slots) {
  std::vector<SizeCount> slots;
  uint64_t largest = 0;
  int64_t spare_slots = host_slots;
  int64_t other_experts = 0;
  for (const auto [bytes, count] : experts) {
    const int fewest = std::min(count, layer_experts + 2 * kMovingExperts);
    slots.push_back({bytes, fewest});
    largest = std::max(largest, bytes);
    spare_slots -= fewest;
    other_experts += count - fewest;
  }
  if (spare_slots < 0) return {{largest, host_slots}};
  for (size_t size = 0; size < slots.size() && other_experts > 0; ++size) {
    const int64_t others = experts[size].count - slots[size].count;
    const int64_t share = spare_slots * others / other_experts;
    slots[size].count += static_cast<int>(share);
    spare_slots -= share;
    other_experts -= others;
  }
  return slots;
}

}  // namespace sluice::memory
