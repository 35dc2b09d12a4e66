#include "memory/arena_layout.h"

#include <algorithm>

#include "base/bump_allocator.h"

namespace sluice::memory {
namespace {

uint64_t bytes_of_slots(const ArenaLayout& layout, int slots) {
  return layout.tiers.device_bytes(slots, layout.layer_experts, layout.slot_bytes);
}

// How many slots lie wholly at or after this offset.
int slots_from(const ArenaLayout& layout, uint64_t offset) {
  if (layout.tiers.device_slots == 0) return 0;
  const uint64_t slots = layout.tiers.device_slots_in(layout.bytes() - offset, layout.layer_experts, layout.slot_bytes);
  return static_cast<int>(std::min<uint64_t>(slots, layout.tiers.device_slots));
}

int first_slot_beyond_scratch(const ArenaLayout& layout, uint64_t scratch) {
  return scratch == 0 ? layout.tiers.fewest_device_slots : slots_from(layout, layout.scratch_offset(scratch) + 1) + 1;
}

int slots_between(const ArenaLayout& layout, int used_pages, uint64_t scratch) {
  return std::max(slots_from(layout, used_pages * layout.page_bytes) - first_slot_beyond_scratch(layout, scratch), 0);
}

}  // namespace

uint64_t ArenaLayout::bytes() const {
  return std::max(bytes_of_slots(*this, tiers.device_slots),
                  pages * page_bytes + scratch_bytes + bytes_of_slots(*this, tiers.fewest_device_slots));
}

uint64_t ArenaLayout::scratch_offset(uint64_t scratch) const {
  const uint64_t offset = bytes() - bytes_of_slots(*this, tiers.fewest_device_slots) - scratch;
  return offset - offset % BumpAllocator::kAlignment;
}

std::vector<bool> ArenaLayout::lent_slots(int used_pages, uint64_t scratch) const {
  const int beyond_scratch = first_slot_beyond_scratch(*this, scratch);
  const int beside_pages = slots_from(*this, used_pages * page_bytes);
  std::vector<bool> lent(tiers.device_slots);
  for (int slot = tiers.fewest_device_slots; slot < tiers.device_slots; ++slot) {
    lent[slot] = slot < beyond_scratch || slot >= beside_pages;
  }
  return lent;
}

int ArenaLayout::spare_slots(int used_pages) const { return slots_between(*this, used_pages, scratch_bytes); }

bool ArenaLayout::has_room_for(uint64_t scratch, int used_pages, int lent_host_slots) const {
  return scratch <= scratch_bytes ||
         (scratch <= scratch_offset(0) && used_pages * page_bytes <= scratch_offset(scratch) &&
          lent_host_slots <= slots_between(*this, used_pages, scratch));
}

}  // namespace sluice::memory
