#include "experts/miss_handler.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/trace.h"

namespace sluice::experts {
namespace {

// The rates drift with the machine's other work, so a divided miss moves the next one's part towards whichever side
// ended first.
constexpr double kCorrectionStep = 1.0 / 256;
constexpr double kMostCorrection = 0.25;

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
  std::memset(buffers_.plan.words, 0, buffers_.plan.bytes());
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
  const ops::ExpertShape& shape = cache_.layout.layers[layer];
  choose_ways(lock, layer);
  ops::Fetch* next_fetch = buffers_.plan.fetched();
  for (const Miss& miss : misses_) {
    const ExpertId id = cache_.layout.id(layer, miss.expert);
    const std::byte* place = cache_.host_slot(directory[id].host);
    places_[miss.expert] = place;
    if (miss.way != MissWay::kCpu) place = cache_.host_memory().on_device(place);
    if (miss.way == MissWay::kPromoted) {
      *buffers_.plan.promoted() = {place, cache_.device_slot(promotion_->slot)};
      buffers_.plan.whole()[miss.expert] = buffers_.plan.promoted()->to;
      ++counters.over_link;
      ++counters.promoted_misses;
    } else if (miss.way == MissWay::kLink) {
      buffers_.plan.whole()[miss.expert] = place;
      ++counters.over_link;
    } else if (miss.staged != nullptr) {
      buffers_.plan.down()[miss.expert] = miss.staged;
      ++counters.shared;
      ++counters.staged;
    } else if (miss.way == MissWay::kShared) {
      *next_fetch = {place + shape.down_offset(), cache_.staging.take(id)};
      buffers_.plan.down()[miss.expert] = held_staging_.emplace_back(next_fetch++->to);
      ++counters.shared;
    } else {
      ++counters.on_cpu;
    }
  }
  divide(lock, layer);
}

void MissHandler::divide(const Lock& /*lock*/, int layer) {
  const ops::ExpertShape& shape = cache_.layout.layers[layer];
  const auto shared = std::ranges::find(misses_, MissWay::kShared, &Miss::way);
  if (!step_.divides || buffers_.signals->adapted || !shape.divides() || shared == misses_.end()) return;
  const double part = part_to_divide(*shared, shape, rates_, cache_.backlog) + divided_correction_;
  const auto columns = static_cast<int>(std::clamp(part, 0.0, 1.0) * shape.inner_width());
  divided_ = {cache_.host_memory().on_device(places_[shared->expert]), shared->expert,
              columns - columns % ops::kDividedColumns};
  std::memcpy(buffers_.plan.divided(), &*divided_, sizeof *divided_);
  if (divided_->columns == 0) return;
  ++cache_.counters.divided;
  cache_.backlog.cpu = cache_.backlog.link = std::midpoint(cache_.backlog.cpu, cache_.backlog.link);
}

void MissHandler::choose_ways(const Lock& /*lock*/, int layer) {
  const auto id_of = [&](const Miss& miss) { return cache_.layout.id(layer, miss.expert); };
  const double now = cache_.clock.seconds();
  const MissBacklog backlog{std::max(cache_.backlog.cpu, now), cache_.backlog.link};
  // A promotion puts the link behind, and the CPU takes whole experts until it has caught up.
  if (step_.promotes_misses && rates_.fetch > 0 && backlog.link <= backlog.cpu) {
    Miss& hottest =
        *std::ranges::max_element(misses_, {}, [&](const Miss& miss) { return cache_.directory.heat()[id_of(miss)]; });
    promotion_ = cache_.directory.promote_miss(id_of(hottest));
    if (promotion_) hottest.way = MissWay::kPromoted;
  }
  for (Miss& miss : misses_) {
    if (miss.way == MissWay::kPromoted || std::ssize(held_staging_) == ops::kMostSharedMisses) continue;
    miss.staged = cache_.staging.hold(id_of(miss));
    if (miss.staged != nullptr) held_staging_.push_back(miss.staged);
  }
  MissRates rates = rates_;
  if (step_.link_is_busy) {
    rates.link /= 2;
    rates.fetch /= 2;
  }
  cache_.backlog = split_misses(misses_, cache_.layout.layers[layer], rates, backlog);
}

void MissHandler::compute(int layer, int rows, ops::Swiglu swiglu, const std::function<void()>& between_tasks) {
  if (!needs_cpu()) return;
  const TraceRange range("compute misses");
  const ExpertLayout& layout = cache_.layout;
  const auto run_part = [&](ops::ExpertPart part, const Bf16* input, Bf16* out, MissWay first_way, size_t offset) {
    std::ranges::fill(cpu_slots_, nullptr);
    for (const Miss& miss : misses_) {
      if (miss.way >= first_way) cpu_slots_[miss.expert] = places_[miss.expert] + offset;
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
                                                   .divided = divided_ ? &*divided_ : nullptr},
                                                  layer, cpu_slots_.data()),
                                  between_tasks);
  };
  try {
    run_part(ops::ExpertPart::kGated, buffers_.input, buffers_.inner, MissWay::kShared, 0);
    if (misses_.back().way == MissWay::kCpu) {
      run_part(ops::ExpertPart::kDown, buffers_.inner, buffers_.out, MissWay::kCpu, layout.layers[layer].down_offset());
    }
  } catch (const std::exception& error) {
    record_fault(error.what());
  }
  if (divided_) {
    const bool link_ended = std::atomic_ref(buffers_.signals->whole_done) == std::atomic_ref(buffers_.signals->posted);
    divided_correction_ = std::clamp(divided_correction_ + (link_ended ? kCorrectionStep : -kCorrectionStep),
                                     -kMostCorrection, kMostCorrection);
  }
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
  for (const std::byte* slot : held_staging_) cache_.staging.release(slot);
  held_staging_.clear();
  held_on_device_.clear();
  held_on_host_.clear();
}

}  // namespace sluice::experts
