#pragma once

// Where each expert is, how hot it is, and which should give way. It is plain data: it moves no byte and has no lock.
//
// An expert on the device is `clean` if the host has a copy too. Only a clean one can be evicted without going to the
// disk. Where host memory is short there are few of those, and two kinds of move keep them the right ones: a promotion
// replaces the coldest clean expert with the hottest absent one, and a write-back gives the host slot of the hottest
// clean expert to the coldest that has none. Together they make a swap, during which both experts stay usable.
//
// Where a few layers' experts are wider than the rest (memory/expert_tiers.h), only the first device slots fit them.
// The experts in those slots keep their host copies, so that a prefill can always clear them for such a layer.

#include <array>
#include <climits>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "experts/expert_layout.h"
#include "memory/expert_tiers.h"
#include "ops/rows.h"

namespace sluice::experts {

inline constexpr int kNoSlot = -1;
inline constexpr int kObservedPrefillRows = 256;  // the last of each run
// Between a step's misses, the link has time for one promotion to about so many picks of a token.
inline constexpr int kPicksPerPromotion = 16;
// Once misses take this much of a step's time, there is next to none between them.
inline constexpr double kBusyMissFraction = 0.8;

struct ExpertPlace {
  int device = kNoSlot;
  int host = kNoSlot;
  // A copy that has readers, even one that has yet to arrive, is not evicted.
  int device_readers = 0;
  int host_readers = 0;
  bool moving = false;

  bool on_device() const { return device != kNoSlot; }
  bool on_host() const { return host != kNoSlot; }
};

// A copy under way. Until it is finished, its source is held and its slot belongs to nobody.
struct Move {
  enum class Kind { kUpload, kWriteBack, kRead, kShift };  // kRead is from the file, and kShift within the device
  Kind kind = Kind::kUpload;
  ExpertId expert = 0;
  int slot = kNoSlot;
  bool urgent = false;  // worth delaying a step's own misses for

  bool to_device() const { return kind == Kind::kUpload || kind == Kind::kShift; }
};

class Directory {
 public:
  // Starts with every layer equally spread. Device slots that will hold copies of the host's experts start free.
  Directory(const ExpertLayout& layout, const memory::ExpertTiers& tiers);

  // The reference must not be kept across another call.
  ExpertPlace& operator[](ExpertId expert);
  const ExpertPlace& operator[](ExpertId expert) const { return places_[expert]; }

  // Heat estimates how many of 100 steps will use an expert. `experts` are one step's, within the layer, once each.
  // Routing drifts with the text, so heat decays by the step's `tokens` for each sequence, which drafts make several.
  // A `ranked` step's picks count in full only until set_forecast() allows for them.
  void observe(int layer, std::span<const int32_t> experts, float tokens = 1, bool ranked = false);
  // For experts/forecaster.h. Heat becomes the forecast, plus the counts of picks that no forecast allows for.
  void set_forecast(std::span<const float> chances);
  std::vector<float> take_counts();
  // The last rows of each run count as steps, since they foretell its reply. With no runs, the rows are one. That is
  // how a conversation that returns gets its experts back: keeping its own heat as well saved no misses in a replay.
  void observe_prefill(int layer, std::span<const int32_t> picks, std::span<const ops::RowRun> runs = {});
  const std::vector<float>& heat() const { return heat_; }
  void warm(std::span<const float> heat);

  // The part of recent steps' time that went on misses. The more it is, the more a move must gain.
  void set_miss_fraction(double fraction);

  // Between these two calls the device may read any slot that had an expert at the first, and only promote() may evict.
  // The slots that it frees meanwhile wait for the second call, so it keeps spare ones for so many promotions.
  void hold_device_slots(int promotions);
  void release_device_slots();

  // Each of these begins a move, if it is possible and worth while.
  std::optional<Move> promote();
  // For an expert that a step has missed and that must cross the link anyway, so that it need gain only a little.
  std::optional<Move> promote_miss(ExpertId expert);
  // A prefill gives the layer that it has reached, so that what it used most in those before stays on the device.
  std::optional<Move> write_back(int end_layer = INT_MAX, bool only_urgent = false);
  // Uploads an expert for a prefill that has reached `layer`. A guess evicts nothing that is about to be used.
  std::optional<Move> stage(ExpertId expert, int layer, bool guess);
  // The same, but only into a free slot or that of a clean expert before `end_layer`.
  std::optional<Move> stage_behind(ExpertId expert, int end_layer);
  // Throws if every host slot is held, which the tiers' least sizes rule out.
  Move read(ExpertId expert);
  void finish(const Move& move);

  // Clears these slots and takes back all others, by moves that `copy` has made when it returns. No other move may be
  // under way, and no expert held. Returns how many device slots were not lent before.
  int lend(memory::LentSlots lent, const std::function<void(const Move&)>& copy);
  int device_slots() const { return device_slots_; }  // that are not lent
  std::span<const uint64_t> host_slot_bytes() const { return host_slot_bytes_; }

 private:
  enum Candidate {
    kHottestAbsent,
    kColdestClean,
    kHottestClean,
    kColdestWithoutCopy,
    kColdestInWideSlot,
    kCandidateKinds
  };
  using Candidates = std::array<std::optional<ExpertId>, kCandidateKinds>;

  template <typename Eligible, typename Key>
  std::optional<ExpertId> least(const Eligible& eligible, const Key& key) const;
  void offer(std::optional<ExpertId>& best, Candidate kind, ExpertId expert) const;
  const Candidates& candidates_in(int layer);
  std::optional<ExpertId> find(Candidate kind, int end_layer = INT_MAX, std::optional<int> size = {});
  bool is_wide(ExpertId expert) const;
  bool may_hold(int slot, ExpertId expert) const;
  int take_free_slot(ExpertId expert);  // or gives kNoSlot
  std::optional<Move> promote(ExpertId hottest, float least_gain);
  void evict_for(ExpertId hottest, float least_gain);
  std::optional<ExpertId> coldest_clean_for(ExpertId taker);
  size_t unused_slots() const { return free_device_.size() + freed_while_held_.size(); }
  std::optional<Move> leave_lent_slots(ExpertId expert);
  template <typename Rank>
  int take_device_slot(ExpertId taker, const Rank& rank, int worst_rank);
  Move begin(Move::Kind kind, ExpertId expert, int slot);

  const ExpertLayout& layout_;
  bool uses_disk_;
  int device_slots_;
  memory::LentSlots lent_;
  float least_gain_;
  float gain_factor_ = 1;
  uint64_t usual_slot_bytes_;
  int wide_slots_;  // 0 if every device slot has one size
  // A host slot passes only between experts of one size. Sizes are numbered from 0.
  std::vector<int> size_of_layer_;
  std::vector<uint64_t> bytes_of_size_;
  std::vector<uint64_t> host_slot_bytes_;
  std::vector<ExpertPlace> places_;
  std::vector<float> heat_;
  std::vector<float> counts_;
  // For each layer, until it changes. A step waits for the lock meanwhile, so a search must not visit every expert.
  std::vector<std::optional<Candidates>> candidates_;
  std::set<int> free_device_;
  bool holding_ = false;
  std::vector<int> freed_while_held_;
  size_t spare_slots_ = 0;
};

// Which of a layer's experts some rows picked, and how often. Other ranks' picks do not count.
class ExpertHistogram {
 public:
  explicit ExpertHistogram(int experts) : counts_(experts) { experts_.reserve(experts); }

  void count(std::span<const int32_t> picks) {
    for (const int32_t expert : experts_) counts_[expert] = 0;
    experts_.clear();
    for (const int32_t expert : picks) {
      if (expert != std::ssize(counts_) && counts_.at(expert)++ == 0) experts_.push_back(expert);
    }
  }

  std::span<const int32_t> experts() const { return experts_; }
  int rows(int expert) const { return counts_[expert]; }

 private:
  std::vector<int> counts_;
  std::vector<int32_t> experts_;
};

}  // namespace sluice::experts
