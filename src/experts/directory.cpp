#include "experts/directory.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "base/fail.h"

namespace sluice::experts {
namespace {

// Heat is for this many tokens, so it is about the number of misses that an absent expert will cause. Counted from
// picks alone, it falls to 1/e in as many.
constexpr float kHeatTokens = 100;
// This much of a pick still counts beside a forecast, so that a conversation that waits on a tool keeps some heat.
constexpr float kLastingShare = 0.05F;
// Keeps heat, which is multiplied at every step, out of the slow subnormal range.
constexpr float kLeastHeat = 1e-6F;
// What a move must gain in heat. With these two, counts of synthetic routing give two promotions for every three
// misses, which is what the link can carry between them. Promoting every miss would save only a twentieth of them.
constexpr float kLeastGain = 0.3F;
constexpr float kUrgentGain = 6;
constexpr float kHostCopyGain = 4;
// Once misses keep host memory busy, a swap's two copies take the time of two of them.
constexpr float kLeastBusyGain = 2;
// A forecast follows the text more closely than counts do, so its gains last for fewer tokens. Moves that have a cost
// then need so many times the gains above.
constexpr float kForecastGainFactor = 3;
constexpr double kIdleMissFraction = 0.55;
constexpr int kSlotsPerSpareSlot = 64;

bool evictable(const ExpertPlace& place) { return place.on_device() && place.device_readers == 0 && !place.moving; }
bool droppable(const ExpertPlace& place) { return place.on_host() && place.host_readers == 0 && !place.moving; }

}  // namespace

Directory::Directory(const ExpertLayout& layout, const memory::ExpertTiers& tiers)
    : layout_(layout),
      uses_disk_(memory::host_slots_lacking(layout.count(), layout.experts, tiers) > 0),
      device_slots_(tiers.device_slots),
      lent_{std::vector<bool>(tiers.device_slots), std::vector<bool>(tiers.host_slots)},
      least_gain_(kLeastGain),
      usual_slot_bytes_(tiers.usual_slot_bytes),
      wide_slots_(tiers.usual_slot_bytes > 0 ? layout.experts : 0),
      places_(layout.id_count()),
      heat_(layout.id_count(), kLeastHeat),
      counts_(layout.id_count(), kLeastHeat),
      candidates_(layout.layers.size()) {
  const int all = layout.count();
  if (tiers.host_slots < memory::fewest_host_slots(all, layout.experts) || tiers.host_slots > all ||
      (wide_slots_ > 0 && tiers.host_slots < memory::fewest_sized_host_slots(layout.sizes(), layout.experts)) ||
      tiers.device_slots > all || tiers.fewest_device_slots > tiers.device_slots ||
      (tiers.device_slots > 0 && tiers.fewest_device_slots < std::min(layout.experts, memory::kMovingExperts))) {
    fail("{} to {} device slots and {} host slots cannot serve {} experts, {} to a layer", tiers.fewest_device_slots,
         tiers.device_slots, tiers.host_slots, all, layout.experts);
  }
  const int device_only =
      std::min(all - tiers.host_slots,
               std::max(tiers.device_slots - (wide_slots_ > 0 ? wide_slots_ : memory::kMovingExperts), 0));
  std::vector<memory::SizeCount> free_host =
      memory::host_slots_by_size(layout.sizes(), layout.experts, tiers.host_slots);
  for (const memory::SizeCount& size : free_host) bytes_of_size_.push_back(size.bytes);
  std::vector<int> unplaced(free_host.size());
  for (const ops::ExpertShape& shape : layout.layers) {
    const auto own = std::ranges::find(free_host, shape.bytes(), &memory::SizeCount::bytes);
    size_of_layer_.push_back(own == free_host.end() ? 0 : static_cast<int>(own - free_host.begin()));
    if (shape.bytes() > 0) unplaced[size_of_layer_.back()] += layout.experts;
  }
  int on_device = 0;
  for (int expert = 0; expert < layout.experts; ++expert) {
    for (int layer = layout.next_layer(0); layer >= 0; layer = layout.next_layer(layer + 1)) {
      ExpertPlace& place = places_[layout.id(layer, expert)];
      memory::SizeCount& slots = free_host[size_of_layer_[layer]];
      if (unplaced[size_of_layer_[layer]]-- > slots.count && on_device < device_only) {
        place.device = wide_slots_ + on_device++;
      } else if (slots.count > 0) {
        --slots.count;
        place.host = static_cast<int>(host_slot_bytes_.size());
        host_slot_bytes_.push_back(slots.bytes);
        // A slight preference, so that the free slots are filled evenly too.
        heat_[layout.id(layer, expert)] *= 2 - static_cast<float>(expert) / static_cast<float>(layout.experts);
      }
    }
  }
  for (int slot = 0; slot < tiers.device_slots; ++slot) {
    if (slot < wide_slots_ || slot >= wide_slots_ + device_only) free_device_.insert(slot);
  }
}

bool Directory::is_wide(ExpertId expert) const {
  return wide_slots_ > 0 && bytes_of_size_[size_of_layer_[layout_.layer_of(expert)]] > usual_slot_bytes_;
}

bool Directory::may_hold(int slot, ExpertId expert) const {
  return slot < wide_slots_ ? places_[expert].on_host() || uses_disk_ : !is_wide(expert);
}

int Directory::take_free_slot(ExpertId expert) {
  for (const auto slot : {free_device_.lower_bound(wide_slots_), free_device_.begin()}) {
    if (slot != free_device_.end() && may_hold(*slot, expert)) return free_device_.extract(slot).value();
  }
  return kNoSlot;
}

ExpertPlace& Directory::operator[](ExpertId expert) {
  candidates_[layout_.layer_of(expert)].reset();
  return places_[expert];
}

void Directory::observe(int layer, std::span<const int32_t> experts, float tokens, bool ranked) {
  candidates_[layer].reset();
  gain_factor_ = ranked ? kForecastGainFactor : 1;
  const float decay = std::pow(1 - 1 / kHeatTokens, tokens);
  const auto count = [&](std::vector<float>& all, float weight) {
    const std::span values = std::span(all).subspan(layout_.id(layer, 0), layout_.experts);
    for (float& value : values) value = std::max(value * decay, kLeastHeat);
    for (const int32_t expert : experts) {
      if (expert < layout_.experts) values[expert] += weight;
    }
  };
  count(heat_, 1);
  count(counts_, ranked ? kLastingShare : 1);
}

void Directory::set_forecast(std::span<const float> chances) {
  std::ranges::fill(candidates_, std::nullopt);
  std::ranges::transform(counts_, chances, heat_.begin(),
                         [](float count, float chance) { return std::min(count + kHeatTokens * chance, kHeatTokens); });
}

std::vector<float> Directory::take_counts() {
  std::vector<float> taken = counts_;
  for (float& count : counts_) count = std::max(count * kLastingShare, kLeastHeat);
  return taken;
}

void Directory::observe_prefill(int layer, std::span<const int32_t> picks, std::span<const ops::RowRun> runs) {
  const size_t width = layout_.picks_per_row;
  const ops::RowRun whole{.rows = static_cast<int>(picks.size() / width)};
  if (runs.empty()) runs = {&whole, 1};
  // The runs take turns, as their sequences will when they decode together.
  for (int from_end = kObservedPrefillRows; from_end > 0; --from_end) {
    for (const ops::RowRun& run : runs) {
      if (from_end > run.rows) continue;
      observe(layer, picks.subspan((run.first_row + run.rows - from_end) * width, width),
              1.0F / static_cast<float>(runs.size()));
    }
  }
}

void Directory::warm(std::span<const float> heat) {
  if (heat.size() != heat_.size()) return;
  std::ranges::fill(candidates_, std::nullopt);
  std::ranges::transform(heat, heat_.begin(), [](float value) {
    return std::isnan(value) ? kLeastHeat : std::clamp(value, kLeastHeat, kHeatTokens);
  });
  counts_ = heat_;
}

void Directory::set_miss_fraction(double fraction) {
  const double busy = std::clamp((fraction - kIdleMissFraction) / (kBusyMissFraction - kIdleMissFraction), 0.0, 1.0);
  least_gain_ = std::lerp(kLeastGain, gain_factor_ * kLeastBusyGain, static_cast<float>(busy));
}

template <typename Eligible, typename Key>
std::optional<ExpertId> Directory::least(const Eligible& eligible, const Key& key) const {
  std::optional<ExpertId> best;
  decltype(key(0)) best_key{};
  for (ExpertId expert = 0; expert < std::ssize(places_); ++expert) {
    if (!eligible(places_[expert])) continue;
    if (const auto candidate = key(expert); !best || candidate < best_key) {
      best = expert;
      best_key = candidate;
    }
  }
  return best;
}

void Directory::offer(std::optional<ExpertId>& best, Candidate kind, ExpertId expert) const {
  const bool hottest = kind == kHottestAbsent || kind == kHottestClean;
  if (!best || (hottest ? heat_[expert] > heat_[*best] : heat_[expert] < heat_[*best])) best = expert;
}

const Directory::Candidates& Directory::candidates_in(int layer) {
  std::optional<Candidates>& known = candidates_[layer];
  if (known) return *known;
  Candidates& found = known.emplace();
  for (ExpertId expert = layout_.id(layer, 0); expert < layout_.id(layer + 1, 0); ++expert) {
    const ExpertPlace& place = places_[expert];
    const auto consider = [&](Candidate kind) { offer(found[kind], kind, expert); };
    if (place.moving) continue;
    if (place.on_host() && !place.on_device()) consider(kHottestAbsent);
    if (place.on_host() && evictable(place)) consider(kColdestClean);
    if (place.on_host() && evictable(place) && place.device < wide_slots_) consider(kColdestInWideSlot);
    if (place.device >= wide_slots_ && droppable(place) && !is_wide(expert)) consider(kHottestClean);
    if (place.on_device() && !place.on_host()) consider(kColdestWithoutCopy);
  }
  return found;
}

std::optional<ExpertId> Directory::find(Candidate kind, int end_layer, std::optional<int> size) {
  std::optional<ExpertId> best;
  for (int layer = 0; layer < end_layer && layer < std::ssize(candidates_); ++layer) {
    if (size && size_of_layer_[layer] != size) continue;
    if (const std::optional<ExpertId> expert = candidates_in(layer)[kind]) offer(best, kind, *expert);
  }
  return best;
}

// Takes a free slot, or else evicts by rank and then by heat. Clean experts go first.
template <typename Rank>
int Directory::take_device_slot(ExpertId taker, const Rank& rank, int worst_rank) {
  if (const int slot = take_free_slot(taker); slot != kNoSlot) return slot;
  const std::optional<ExpertId> victim = least(
      [&](const ExpertPlace& place) {
        return evictable(place) && !lent_.device[place.device] && (place.on_host() || uses_disk_) &&
               may_hold(place.device, taker);
      },
      [&](ExpertId expert) {
        const int own_rank = rank(expert);
        return std::tuple(own_rank > worst_rank, !places_[expert].on_host(), own_rank, heat_[expert]);
      });
  if (!victim || rank(*victim) > worst_rank) return kNoSlot;
  return std::exchange((*this)[*victim].device, kNoSlot);
}

Move Directory::begin(Move::Kind kind, ExpertId expert, int slot) {
  (*this)[expert].moving = true;
  return {kind, expert, slot};
}

void Directory::finish(const Move& move) {
  ExpertPlace& place = (*this)[move.expert];
  (move.to_device() ? place.device : place.host) = move.slot;
  place.moving = false;
}

std::optional<Move> Directory::promote() {
  const std::optional<ExpertId> hottest = find(kHottestAbsent);
  if (!hottest) return std::nullopt;
  std::optional<Move> move = promote(*hottest, least_gain_);
  // A wide expert may find no slot where a colder one of another size would.
  for (int size = 0; !move && is_wide(*hottest) && size < std::ssize(bytes_of_size_); ++size) {
    if (const std::optional<ExpertId> other = find(kHottestAbsent, INT_MAX, size)) move = promote(*other, least_gain_);
  }
  return move;
}

std::optional<Move> Directory::promote_miss(ExpertId expert) {
  return places_[expert].moving ? std::nullopt : promote(expert, std::min(least_gain_, kLeastBusyGain));
}

std::optional<ExpertId> Directory::coldest_clean_for(ExpertId taker) {
  return find(is_wide(taker) ? kColdestInWideSlot : kColdestClean);
}

std::optional<Move> Directory::promote(ExpertId hottest, float least_gain) {
  const std::optional<ExpertId> coldest = coldest_clean_for(hottest);
  if (unused_slots() > spare_slots_ || !coldest) {
    if (const int slot = take_free_slot(hottest); slot != kNoSlot) return begin(Move::Kind::kUpload, hottest, slot);
  }
  const float gain = coldest ? heat_[hottest] - heat_[*coldest] : 0;
  if (gain < least_gain) return std::nullopt;
  evict_for(hottest, least_gain);
  const int slot = take_free_slot(hottest);
  if (slot == kNoSlot) return std::nullopt;
  Move move = begin(Move::Kind::kUpload, hottest, slot);
  move.urgent = gain >= gain_factor_ * kUrgentGain;
  return move;
}

// Evicts experts that are colder by `least_gain` until there is a slot beyond the spare ones.
void Directory::evict_for(ExpertId hottest, float least_gain) {
  // The spare slots may all be too narrow for it.
  bool lacks_room = is_wide(hottest) && freed_while_held_.empty();
  while (std::exchange(lacks_room, false) || unused_slots() <= spare_slots_) {
    const std::optional<ExpertId> coldest = coldest_clean_for(hottest);
    if (!coldest || heat_[hottest] - heat_[*coldest] < least_gain) return;
    const int slot = std::exchange((*this)[*coldest].device, kNoSlot);
    holding_ ? freed_while_held_.push_back(slot) : static_cast<void>(free_device_.insert(slot));
  }
}

void Directory::hold_device_slots(int promotions) {
  holding_ = true;
  spare_slots_ = std::min(promotions, ceil_div(device_slots_, kSlotsPerSpareSlot));
}

void Directory::release_device_slots() {
  holding_ = false;
  free_device_.insert(freed_while_held_.begin(), freed_while_held_.end());
  freed_while_held_.clear();
}

std::optional<Move> Directory::write_back(int end_layer, bool only_urgent) {
  for (int size = 0; size < std::ssize(bytes_of_size_); ++size) {
    const std::optional<ExpertId> coldest = find(kColdestWithoutCopy, end_layer, size);
    const std::optional<ExpertId> hottest = find(kHottestClean, end_layer, size);
    if (!coldest || !hottest) continue;
    // Many a promoted expert cools and is evicted again, at no cost while it keeps its host copy. So that copy is given
    // up only if the expert is much hotter, or if the next promotion would otherwise evict a useful one.
    const std::optional<ExpertId> next_evicted = find(kColdestClean, end_layer, size);
    const bool evicts_useful = !next_evicted || heat_[*next_evicted] >= heat_[*coldest] + least_gain_ / 2;
    const float least_gain = only_urgent ? kUrgentGain : evicts_useful ? least_gain_ : gain_factor_ * kHostCopyGain;
    if (heat_[*hottest] < heat_[*coldest] + least_gain) continue;
    Move move = begin(Move::Kind::kWriteBack, *coldest, std::exchange((*this)[*hottest].host, kNoSlot));
    // With no time between misses, promotions would run out of clean experts to evict.
    move.urgent = least_gain_ >= kLeastBusyGain && heat_[*hottest] - heat_[*coldest] >= gain_factor_ * kUrgentGain;
    return move;
  }
  return std::nullopt;
}

std::optional<Move> Directory::stage(ExpertId expert, int layer, bool guess) {
  // The layers that the prefill has passed give way first, and last those up to the one being copied.
  const int horizon = std::max(layout_.layer_of(expert), layout_.next_layer(layer + 1));
  const auto rank = [&](ExpertId victim) {
    const int own_layer = layout_.layer_of(victim);
    if (own_layer < layer) return 0;
    return own_layer > horizon ? 1 : 2;
  };
  const int slot = take_device_slot(expert, rank, guess ? 1 : 2);
  if (slot == kNoSlot) return std::nullopt;
  return begin(Move::Kind::kUpload, expert, slot);
}

std::optional<Move> Directory::stage_behind(ExpertId expert, int end_layer) {
  if (const int slot = take_free_slot(expert); slot != kNoSlot) return begin(Move::Kind::kUpload, expert, slot);
  const std::optional<ExpertId> coldest = find(is_wide(expert) ? kColdestInWideSlot : kColdestClean, end_layer);
  if (!coldest) return std::nullopt;
  return begin(Move::Kind::kUpload, expert, std::exchange((*this)[*coldest].device, kNoSlot));
}

Move Directory::read(ExpertId expert) {
  // A few clean experts are kept, or there could be no promotions.
  const auto clean =
      std::ranges::count_if(places_, [](const auto& place) { return place.on_device() && place.on_host(); });
  const int size = size_of_layer_[layout_.layer_of(expert)];
  const auto frees_a_slot = [&](const ExpertPlace& place) {
    return droppable(place) && host_slot_bytes_[place.host] == bytes_of_size_[size];
  };
  std::optional<ExpertId> victim = clean > memory::kMovingExperts ? find(kHottestClean, INT_MAX, size) : std::nullopt;
  if (!victim)
    victim = least(frees_a_slot, [&](ExpertId other) { return std::pair(places_[other].on_device(), heat_[other]); });
  if (!victim) fail("every host slot of the expert store is in use");
  return begin(Move::Kind::kRead, expert, std::exchange((*this)[*victim].host, kNoSlot));
}

// Every host slot that is not lent always holds an expert, so the count of slots says how many experts are clean.
int Directory::lend(memory::LentSlots lent, const std::function<void(const Move&)>& copy) {
  lent.device.resize(lent_.device.size());
  lent.host.resize(lent_.host.size());
  const memory::LentSlots before = std::exchange(lent_, std::move(lent));
  const auto make = [&](const Move& move) {
    copy(move);
    finish(move);
  };
  int displaced = 0;
  for (int slot = 0; slot < std::ssize(lent_.device); ++slot) {
    if (lent_.device[slot] == before.device[slot]) continue;
    lent_.device[slot] ? static_cast<void>(free_device_.erase(slot)) : static_cast<void>(free_device_.insert(slot));
    displaced += lent_.device[slot] ? 1 : 0;
  }
  device_slots_ = static_cast<int>(std::ranges::count(lent_.device, false));
  for (int slot = 0; slot < std::ssize(lent_.host); ++slot) {
    if (before.host[slot] && !lent_.host[slot])
      make(begin(Move::Kind::kWriteBack, find(kColdestWithoutCopy).value(), slot));
  }
  // First, so that no expert is evicted on the strength of a copy that is about to go.
  for (ExpertId expert = 0; expert < std::ssize(places_); ++expert) {
    const ExpertPlace& place = places_[expert];
    if (place.on_device() && place.on_host() && lent_.host[place.host]) (*this)[expert].host = kNoSlot;
  }
  for (ExpertId expert = 0; expert < std::ssize(places_); ++expert) {
    const std::optional<Move> move = leave_lent_slots(expert);
    if (move) make(*move);
    if (move && move->kind == Move::Kind::kUpload) (*this)[expert].host = kNoSlot;
  }
  return displaced;
}

// An expert that loses its only slot takes that of a clean one. So does a clean one, from a colder: a copy within the
// device takes a thirtieth of the time of promoting it again.
std::optional<Move> Directory::leave_lent_slots(ExpertId expert) {
  const ExpertPlace place = places_[expert];
  if (place.on_device() ? !lent_.device[place.device] : !place.on_host() || !lent_.host[place.host])
    return std::nullopt;
  const bool is_clean = place.on_device() && place.on_host();
  const auto rank = [&](ExpertId other) {
    return !is_clean || (places_[other].on_host() && heat_[other] < heat_[expert]) ? 0 : 1;
  };
  const int slot = take_device_slot(expert, rank, 0);
  if (slot != kNoSlot) return begin(place.on_device() ? Move::Kind::kShift : Move::Kind::kUpload, expert, slot);
  if (!is_clean && !uses_disk_) fail("more of the expert store's slots are lent than its experts can spare");
  (*this)[expert].device = kNoSlot;
  return std::nullopt;
}

}  // namespace sluice::experts
