#include "experts/staging_slots.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace sluice::experts {

uint64_t StagingSlots::device_bytes(const ExpertLayout& layout) {
  uint64_t widest = 0;
  for (const ops::ExpertShape& shape : layout.layers) {
    if (shape.decodes_in_integers()) widest = std::max<uint64_t>(widest, shape.down.bytes());
  }
  return kCount * widest;
}

StagingSlots::StagingSlots(const ExpertLayout& layout, std::byte* memory) {
  const uint64_t slot_bytes = device_bytes(layout) / kCount;
  for (int index = 0; index < kCount; ++index) slots_[index].memory = memory + index * slot_bytes;
}

std::optional<StagedMatrix> StagingSlots::hold(ExpertId expert) {
  const auto slot =
      std::ranges::find_if(slots_, [&](const Slot& one) { return one.lacking != kEmpty && one.expert == expert; });
  if (slot == slots_.end()) return std::nullopt;
  ++slot->holders;
  slot->last_use = ++uses_;
  return StagedMatrix{slot->memory, slot->lacking};
}

std::byte* StagingSlots::take(ExpertId expert) {
  Slot& slot =
      *std::ranges::min_element(slots_, {}, [](const Slot& one) { return std::pair(one.holders, one.last_use); });
  if (slot.holders > 0) fail("every staging slot of the expert store is in use");
  slot = {.memory = slot.memory, .expert = expert, .holders = 1, .last_use = ++uses_};
  return slot.memory;
}

void StagingSlots::release(const StagedMatrix& matrix) {
  Slot& slot = *std::ranges::find(slots_, matrix.memory, &Slot::memory);
  --slot.holders;
  slot.lacking = std::min(slot.lacking, matrix.lacking);
}

}  // namespace sluice::experts
