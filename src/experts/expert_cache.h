#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "base/progress.h"
#include "device/arena.h"
#include "experts/directory.h"
#include "experts/miss_split.h"
#include "experts/router_clock.h"
#include "experts/staging_slots.h"
#include "types/placement.h"

namespace sluice::experts {

using Lock = std::unique_lock<std::mutex>;

// The slots and their directory, as a store's threads share them.
class ExpertCache {
 public:
  // `arena` is null if there are no device slots.
  ExpertCache(ExpertLayout experts, const memory::ExpertTiers& tiers, const device::DeviceInfo& device,
              const device::Arena* arena, ExpertReader reader);

  std::byte* device_slot(int slot) const {
    return arena_->at(arena_->size() - tiers_.device_bytes(slot + 1, layout.experts, slot_bytes_));
  }
  std::byte* host_slot(int slot) const { return host_.at(host_offsets_[slot]); }
  device::Arena& host_memory() { return host_; }
  // How many experts may be read for a prefill at once, without holding host slots that a step could need.
  int most_prefill_reads() const { return most_prefill_reads_; }
  uint64_t bytes_of(ExpertId expert) const { return layout.layers[layout.layer_of(expert)].bytes(); }
  // The move's source, which needs the lock, and its destination.
  std::pair<const std::byte*, std::byte*> ends_of(const Move& move) const;
  std::vector<ExpertRead> first_reads() const;
  ExpertMap map() const;  // takes the lock

  // Reads those of `experts` that are only in their files, with the lock released meanwhile. The caller holds them all
  // as a host reader. Returns how long that took.
  double bring_to_host(Lock& lock, std::span<const ExpertId> experts);

  // Each lane says when it begins and ends serving a layer's misses.
  void begin_misses(const Lock& lock);
  void end_misses(const Lock& lock);

  // The first fault is kept, and ends every wait.
  void record_fault(const Lock& lock, const std::string& message);
  void throw_if_faulty(const Lock& lock) const;
  template <typename Ready>
  void await(Lock& lock, const Ready& ready) {
    changed.wait(lock, [&] { return fault_ || ready(); });
    throw_if_faulty(lock);
  }

  const ExpertLayout layout;
  mutable std::mutex mutex;  // guards the fault, and what follows up to `clock`
  std::condition_variable changed;
  Directory directory;
  StagingSlots staging;  // only a store that shares misses with a device has any
  ExpertCounters counters;
  MissBacklog backlog;     // counted from `clock`'s start
  double link_factor = 1;  // corrects the link's rates, by how late its misses have been
  const Stopwatch clock;
  std::atomic<int> serving_misses = 0;  // background copies make way meanwhile
  RouterClock routers;                  // counted from `clock`'s start too

 private:
  uint64_t slot_bytes_;
  memory::ExpertTiers tiers_;
  int most_prefill_reads_;
  const device::Arena* arena_;
  device::Arena host_;
  std::vector<uint64_t> host_offsets_;
  ExpertReader reader_;
  std::optional<std::string> fault_;
  Stopwatch miss_watch_;
};

}  // namespace sluice::experts
