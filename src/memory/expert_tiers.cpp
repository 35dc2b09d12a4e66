#include "memory/expert_tiers.h"

namespace sluice::memory {
namespace {

constexpr int kExpertsPerWideExpert = 8;

int total_count(std::span<const SizeCount> sizes) {
  int total = 0;
  for (const SizeCount& size : sizes) total += size.count;
  return total;
}

std::vector<SizeCount> fewest_by_size(std::span<const SizeCount> experts, int layer_experts) {
  const uint64_t usual = usual_expert_bytes(experts);
  std::vector<SizeCount> slots;
  for (const auto [bytes, count] : experts) {
    slots.push_back({bytes, bytes > usual ? count : std::min(count, layer_experts + 2 * kMovingExperts)});
  }
  return slots;
}

}  // namespace

uint64_t usual_expert_bytes(std::span<const SizeCount> experts) {
  std::vector sizes(experts.begin(), experts.end());
  std::ranges::sort(sizes, std::greater(), &SizeCount::bytes);
  for (int wider = 0; const auto [bytes, count] : sizes) {
    wider += count;
    if (wider * kExpertsPerWideExpert > total_count(experts)) return bytes;
  }
  return 0;
}

int fewest_sized_host_slots(std::span<const SizeCount> experts, int layer_experts) {
  return total_count(fewest_by_size(experts, layer_experts));
}

std::vector<SizeCount> host_slots_by_size(std::span<const SizeCount> experts, int layer_experts, int host_slots) {
  std::vector<SizeCount> slots = fewest_by_size(experts, layer_experts);
  int64_t spare_slots = host_slots - total_count(slots);
  int64_t other_experts = total_count(experts) - total_count(slots);
  if (spare_slots < 0) return {{std::ranges::max(experts, {}, &SizeCount::bytes).bytes, host_slots}};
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
