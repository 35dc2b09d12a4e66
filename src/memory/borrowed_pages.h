#pragma once

// Host memory for KV pages, borrowed from the experts' host slots.
//
// The plan gives the host enough slots for the experts that a full KV cache would push off the GPU. While pages take
// less of the GPU, that many slots hold only second copies. So a page that leaves the GPU can lie in such slots, and an
// expert gets its room on the GPU. Experts never have fewer slots in all than the plan's fewest.

#include <optional>
#include <vector>

#include "device/arena.h"
#include "memory/arena_layout.h"

namespace sluice::memory {

class BorrowedPages {
 public:
  // `host_slots` all have the size of the device's.
  BorrowedPages(const ArenaLayout& device, const device::Arena& host_slots);

  std::byte* address(int page) const { return host_slots_.at(offsets_[page]); }

  // Whether pages that span so much of the device cost the experts any slot.
  bool displaces_experts(int device_pages) const { return device_.spare_slots(device_pages) < device_.spare_slots(0); }
  // Whether the experts can do without the slots that are lent, if pages span so much of the device.
  bool leaves_room_for(int device_pages) const { return lent_count_ <= device_.spare_slots(device_pages); }
  // The lowest free page whose slots they can do without too.
  std::optional<int> find_free(int device_pages) const;
  // The expert store must have been told of lent_slots() before the page is written.
  void take(int page) { count_use(page, 1); }
  void give_back(int page) { count_use(page, -1); }

  int pages_taken() const { return pages_taken_; }
  int lent_count() const { return lent_count_; }
  std::vector<bool> lent_slots() const { return {pages_in_slot_.begin(), pages_in_slot_.end()}; }
  int64_t changes() const { return changes_; }  // to lent_slots()

 private:
  int first_slot(int page) const { return static_cast<int>(offsets_[page] / device_.slot_bytes); }
  int last_slot(int page) const {
    return static_cast<int>((offsets_[page] + device_.page_bytes - 1) / device_.slot_bytes);
  }
  void count_use(int page, int change);

  ArenaLayout device_;
  const device::Arena& host_slots_;
  std::vector<uint64_t> offsets_;
  std::vector<bool> taken_;
  std::vector<int> pages_in_slot_;
  int pages_taken_ = 0;
  int lent_count_ = 0;
  int64_t changes_ = 0;
};

}  // namespace sluice::memory
