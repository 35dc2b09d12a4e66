#include "experts/miss_handler.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/trace.h"

namespace sluice::experts {
namespace {

// The link's rate beside the CPU drifts with the machine's other work, and in a miss it can be a third below what
// start-up measured. So it is moved a step after each miss, until the link is late for half of them.
// In a simulation of four streams, overrating the link by a quarter cost a tenth, and underrating it next to nothing.
constexpr double kLinkStep = 1 + 1.0 / 128;
constexpr double kLeastLinkFactor = 0.5;
constexpr double kMostLinkFactor = 1.25;

}  // namespace

MissHandler::MissHandler(ExpertCache& cache, ops::HostBackend& cpu, const ops::HostMissBuffers& report,
                         const MissRates& rates)
    : cache_(cache),
      cpu_(cpu),
      buffers_(report),
      rates_(rates),
      histogram_(cache.layout.experts),
      places_(cache.layout.experts),
      cpu_slots_(cache.layout.slots_per_layer()) {}

void MissHandler::end_step() {
  const Lock lock(cache_.mutex);
  cache_.throw_if_faulty(lock);
  release(lock);
  count_hits(lock);
}

void MissHandler::count_hits(const Lock& /*lock*/) {
  for (int layer = 0; layer < buffers_.hits.rows; ++layer) {
    int32_t* hits = buffers_.hits.row(layer);
    if (*hits == 0) continue;
    histogram_.count({hits + 1, static_cast<size_t>(std::exchange(*hits, 0))});
    cache_.directory.observe(layer, histogram_.experts(), step_.tokens_per_sequence, step_.ranked);
    for (const int32_t expert : histogram_.experts()) cache_.counters.hits += histogram_.rows(expert);
    ++cache_.counters.layers_without_host;
  }
}

void MissHandler::plan(int layer, int rows) {
  const TraceRange range("plan misses");
  std::memset(static_cast<void*>(buffers_.plan.words), 0, buffers_.plan.bytes());
  try {
    histogram_.count({buffers_.picks, static_cast<size_t>(rows) * cache_.layout.picks_per_row});
    place_experts(layer);
  } catch (const std::exception& error) {
    misses_.clear();
    record_fault(error.what());
  }
}

void MissHandler::place_experts(int layer) {
  Directory& directory = cache_.directory;
  ExpertCounters& counters = cache_.counters;
  Lock lock(cache_.mutex);
  cache_.throw_if_faulty(lock);
  release(lock);
  directory.observe(layer, histogram_.experts(), step_.tokens_per_sequence, step_.ranked);
  misses_.clear();
  divided_.reset();
  for (const int32_t expert : histogram_.experts()) {
    const ExpertId id = cache_.layout.id(layer, expert);
    ExpertPlace& place = directory[id];
    if (place.on_device()) {
      ++place.device_readers;
      held_on_device_.push_back(id);
      buffers_.plan.whole()[expert] = cache_.device_slot(place.device);
      counters.hits += histogram_.rows(expert);
    } else {
      ++place.host_readers;
      held_on_host_.push_back(id);
      misses_.push_back({expert, histogram_.rows(expert)});
      counters.misses += histogram_.rows(expert);
    }
  }
  if (misses_.empty()) return;

  serving_ = true;
  cache_.begin_misses(lock);
  counters.disk_seconds += cache_.bring_to_host(lock, held_on_host_);
  choose_ways(lock, layer);
  write_plan(lock, layer);
}

void MissHandler::choose_ways(const Lock& /*lock*/, int layer) {
  const ops::ExpertShape& shape = cache_.layout.layers[layer];
  const auto id_of = [&](const Miss& miss) { return cache_.layout.id(layer, miss.expert); };
  const double now = cache_.clock.seconds();
  const MissBacklog backlog{std::max(cache_.backlog.cpu, now), cache_.backlog.link};
  MissRates rates = rates_;
  const double link_factor = cache_.link_factor * (step_.link_is_busy ? 0.5 : 1);
  rates.link *= link_factor;
  rates.fetch *= link_factor;
  // A promotion puts the link behind, and the CPU takes whole experts until it has nearly caught up.
  if (step_.promotes_misses && rates.fetch > 0 &&
      backlog.link <= backlog.cpu + static_cast<double>(shape.down.bytes()) / rates.fetch) {
    Miss& hottest =
        *std::ranges::max_element(misses_, {}, [&](const Miss& miss) { return cache_.directory.heat()[id_of(miss)]; });
    promotion_ = cache_.directory.promote_miss(id_of(hottest));
    if (promotion_) hottest.way = MissWay::kPromoted;
  }
  for (int staged = 0; Miss& miss : misses_) {
    if (miss.way != MissWay::kPromoted && staged < ops::kMostSharedMisses)
      miss.staged = cache_.staging.hold(id_of(miss));
    staged += miss.staged ? 1 : 0;
  }
  const bool divides = step_.divides && !buffers_.signals->adapted && shape.divides();
  cache_.backlog = split_misses(misses_, shape, rates, backlog, divides);
  const auto shared = std::ranges::find(misses_, MissWay::kShared, &Miss::way);
  if (divides && shared != misses_.end()) divided_ = divide_miss(*shared, shape, rates, cache_.backlog);
}

void MissHandler::write_plan(const Lock& /*lock*/, int layer) {
  const ops::ExpertShape& shape = cache_.layout.layers[layer];
  const ops::ExpertPlan plan = buffers_.plan;
  ExpertCounters& counters = cache_.counters;
  ops::Fetch* next_fetch = plan.fetched();
  for (const Miss& miss : misses_) {
    const ExpertId id = cache_.layout.id(layer, miss.expert);
    places_[miss.expert] = cache_.host_slot(cache_.directory[id].host);
    if (miss.way == MissWay::kCpu) {
      ++counters.on_cpu;
      continue;
    }
    const std::byte* place = cache_.host_memory().on_device(places_[miss.expert]);
    if (miss.way == MissWay::kPromoted) {
      *plan.promoted() = {place, cache_.device_slot(promotion_->slot), shape.bytes()};
      place = plan.promoted()->to;
      ++counters.promoted_misses;
    }
    if (miss.way != MissWay::kShared) {
      plan.whole()[miss.expert] = place;
      ++counters.over_link;
      continue;
    }
    uint64_t first = 0;  // of the down matrix's bytes that the device needs
    if (divided_ && divided_->expert == miss.expert) {
      divided_->weights = place;
      std::memcpy(plan.divided(), &*divided_, sizeof *divided_);
      first = divided_->end_skipped / ops::kStripRows * shape.down.strip_bytes();
      counters.divided += divided_->columns > 0 || first > 0 ? 1 : 0;
    }
    const auto [slot, end] = miss.staged ? *miss.staged : StagedMatrix{cache_.staging.take(id), shape.down.bytes()};
    held_staging_.push_back({slot, first});
    plan.down()[miss.expert] = slot;
    if (end > first) *next_fetch++ = {place + shape.down_offset() + first, slot + first, end - first};
    ++counters.shared;
    counters.staged += miss.staged ? 1 : 0;
  }
}

void MissHandler::compute(int layer, int rows, ops::Swiglu swiglu, const std::function<void()>& between_tasks) {
  if (!needs_cpu()) return;
  const TraceRange range("compute misses");
  const ExpertLayout& layout = cache_.layout;
  // The CPU's side of a divided down matrix is the rows that the device skips.
  std::optional<ops::DividedExpert> divided = divided_;
  const bool shares_down = divided && divided->end_skipped > 0;
  if (shares_down) divided->first_skipped = std::exchange(divided->end_skipped, layout.layers[layer].hidden_width());
  const auto run_part = [&](ops::ExpertPart part, const Bf16* input, Bf16* out, MissWay first_way, size_t offset) {
    std::ranges::fill(cpu_slots_, nullptr);
    for (const Miss& miss : misses_) {
      if (miss.way >= first_way || (shares_down && miss.expert == divided->expert))
        cpu_slots_[miss.expert] = places_[miss.expert] + offset;
    }
    cpu_.interruptible_expert_mlp(layout.complete({.part = part,
                                                   .rows = rows,
                                                   .input = input,
                                                   .picks = buffers_.picks,
                                                   .picks_per_row = layout.picks_per_row,
                                                   .swiglu = swiglu,
                                                   .out = out,
                                                   .update = buffers_.signals->adapted ? buffers_.update : nullptr,
                                                   .sums = buffers_.sums,
                                                   .divided = divided ? &*divided : nullptr},
                                                  layer, cpu_slots_.data()),
                                  between_tasks);
  };
  try {
    run_part(ops::ExpertPart::kGated, buffers_.input, buffers_.inner, MissWay::kShared, 0);
    if (misses_.back().way == MissWay::kCpu || shares_down) {
      run_part(ops::ExpertPart::kDown, buffers_.inner, buffers_.out, MissWay::kCpu, layout.layers[layer].down_offset());
    }
  } catch (const std::exception& error) {
    record_fault(error.what());
  }
  if (divided_) correct_link_rate();
}

// As the CPU ends a plan whose link was meant to end with it.
void MissHandler::correct_link_rate() {
  const bool link_ended = std::atomic_ref(buffers_.signals->whole_done) == std::atomic_ref(buffers_.signals->posted);
  const Lock lock(cache_.mutex);
  cache_.link_factor =
      std::clamp(cache_.link_factor * (link_ended ? kLinkStep : 1 / kLinkStep), kLeastLinkFactor, kMostLinkFactor);
}

void MissHandler::stop_serving(const Lock& lock) {
  if (std::exchange(serving_, false)) cache_.end_misses(lock);
}

void MissHandler::release(const Lock& lock) {
  stop_serving(lock);
  if (promotion_) {
    cache_.directory.finish(*std::exchange(promotion_, std::nullopt));
    ++cache_.counters.promotions;
  }
  for (const ExpertId id : held_on_device_) --cache_.directory[id].device_readers;
  for (const ExpertId id : held_on_host_) --cache_.directory[id].host_readers;
  for (const StagedMatrix& matrix : held_staging_) cache_.staging.release(matrix);
  held_staging_.clear();
  held_on_device_.clear();
  held_on_host_.clear();
}

}  // namespace sluice::experts
