#pragma once

// How KV pages, a prefill batch's scratch and offloaded experts share one arena of device memory:
//
//   | pages ->                   |        <- scratch | slots that are never lent |
//   |               <- slots that are lent on demand |
//
// Slots count from the arena's end. The scratch lies beyond the last possible page, since pages go on growing between a
// batch's layers. A larger scratch may reach into the room of unused pages, but must shrink before they are used.

#include <cstdint>
#include <vector>

#include "memory/expert_tiers.h"

namespace sluice::memory {

struct ArenaLayout {
  int pages = 0;
  uint64_t page_bytes = 0;
  uint64_t scratch_bytes = 0;  // of the largest batch; 0 if the scratch is elsewhere
  ExpertTiers tiers;           // with no device slots if the experts are elsewhere
  int layer_experts = 0;
  uint64_t slot_bytes = 0;

  uint64_t bytes() const;
  uint64_t scratch_offset(uint64_t scratch) const;
  // For each slot, whether so many pages, or so much scratch, lie in it.
  std::vector<bool> lent_slots(int used_pages, uint64_t scratch) const;
  // How many slots, beyond the fewest, experts have beside so many pages and the largest batch.
  int spare_slots(int used_pages) const;
  // Whether so much scratch fits beside those pages, and leaves room for the experts of the host slots that are lent.
  bool has_room_for(uint64_t scratch, int used_pages, int lent_host_slots) const;
};

}  // namespace sluice::memory
