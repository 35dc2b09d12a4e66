#include "experts/expert_cache.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/progress.h"

namespace sluice::experts {
namespace {

// Two are being read while the others wait for a reader, or for the link.
constexpr int kMostPrefillReads = 4;

}  // namespace

ExpertCache::ExpertCache(ExpertLayout experts, const memory::ExpertTiers& tiers, const device::DeviceInfo& device,
                         const device::Arena* arena, ExpertReader reader)
    : layout(std::move(experts)),
      directory(layout, tiers),
      slot_bytes_(layout.slot_bytes()),
      tiers_(tiers),
      most_prefill_reads_(std::min(1 + tiers.host_slots - memory::fewest_host_slots(layout.count(), layout.experts),
                                   kMostPrefillReads)),
      arena_(arena),
      host_(device::Arena::on_host(device, directory.host_slot_bytes())),
      host_offsets_(tiers.host_slots),
      reader_(std::move(reader)) {
  const std::span<const uint64_t> sizes = directory.host_slot_bytes();
  std::exclusive_scan(sizes.begin(), sizes.end(), host_offsets_.begin(), uint64_t{0});
  host_.spread_over_nodes();
}

std::pair<const std::byte*, std::byte*> ExpertCache::ends_of(const Move& move) const {
  const ExpertPlace& place = directory[move.expert];
  return {move.kind == Move::Kind::kUpload ? host_slot(place.host) : device_slot(place.device),
          move.to_device() ? device_slot(move.slot) : host_slot(move.slot)};
}

std::vector<ExpertRead> ExpertCache::first_reads() const {
  std::vector<ExpertRead> reads;
  for (ExpertId id = 0; id < layout.id_count(); ++id) {
    const ExpertPlace& place = directory[id];
    if (!place.on_device() && !place.on_host()) continue;
    reads.push_back({layout.layer_of(id), id % layout.experts,
                     place.on_host() ? host_slot(place.host) : device_slot(place.device), place.on_host()});
  }
  return reads;
}

ExpertMap ExpertCache::map() const {
  ExpertMap map;
  for (int layer = layout.next_layer(0); layer >= 0; layer = layout.next_layer(layer + 1)) {
    map.layers.push_back({layer, std::vector<ExpertHome>(layout.experts), std::vector<float>(layout.experts)});
    ExpertMap::Layer& row = map.layers.back();
    const Lock lock(mutex);  // a layer at a time, since a step may be waiting for it
    for (int expert = 0; expert < layout.experts; ++expert) {
      const ExpertId id = layout.id(layer, expert);
      const ExpertPlace& place = directory[id];
      row.homes[expert] = place.on_device() ? ExpertHome::kDevice
                          : place.on_host() ? ExpertHome::kHost
                                            : ExpertHome::kDisk;
      row.heat[expert] = directory.heat()[id];
    }
  }
  return map;
}

double ExpertCache::bring_to_host(Lock& lock, std::span<const ExpertId> experts) {
  const auto arrived = [&] {
    return std::ranges::all_of(experts, [&](ExpertId id) { return directory[id].on_host(); });
  };
  throw_if_faulty(lock);
  if (arrived()) return 0;

  const Stopwatch watch;
  std::vector<Move> moves;
  std::vector<ExpertRead> reads;
  for (const ExpertId id : experts) {
    if (directory[id].on_host() || directory[id].moving) continue;
    moves.push_back(directory.read(id));
    reads.push_back({layout.layer_of(id), id % layout.experts, host_slot(moves.back().slot), true});
  }
  lock.unlock();
  try {
    reader_(reads);
  } catch (const std::exception& error) {
    lock.lock();
    record_fault(lock, error.what());
    throw;
  }
  lock.lock();
  for (const Move& move : moves) directory.finish(move);
  counters.disk_reads += std::ssize(moves);
  changed.notify_all();
  await(lock, arrived);  // another thread may be reading some
  return watch.seconds();
}

void ExpertCache::begin_misses(const Lock& /*lock*/) {
  if (serving_misses++ == 0) miss_watch_ = {};
}

void ExpertCache::end_misses(const Lock& /*lock*/) {
  if (--serving_misses == 0) counters.miss_seconds += miss_watch_.seconds();
}

void ExpertCache::record_fault(const Lock& /*lock*/, const std::string& message) {
  if (!fault_) fault_ = message;
  changed.notify_all();
}

void ExpertCache::throw_if_faulty(const Lock& /*lock*/) const {
  if (fault_) throw Error(*fault_);
}

}  // namespace sluice::experts
