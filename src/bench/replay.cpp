#include "bench/replay.h"

#include <algorithm>
#include <climits>
#include <deque>
#include <list>

#include "base/fail.h"
#include "experts/directory.h"
#include "experts/expert_store.h"

namespace sluice::bench {
namespace {

class LruCache {
 public:
  // It starts full, with every layer equally spread, as the Directory does.
  LruCache(const experts::ExpertLayout& layout, int slots) : places_(layout.id_count()) {
    const int layers = static_cast<int>(layout.layers.size());
    for (int slot = 0; slot < slots; ++slot) {
      const experts::ExpertId expert = layout.id(slot % layers, slot / layers);
      places_[expert] = by_age_.insert(by_age_.begin(), expert);
    }
  }

  // Returns whether it was a miss.
  bool use(experts::ExpertId expert) {
    const auto place = places_[expert];
    const auto leaving = place.value_or(by_age_.begin());
    places_[*leaving].reset();
    by_age_.erase(leaving);
    places_[expert] = by_age_.insert(by_age_.end(), expert);
    return !place;
  }

 private:
  std::list<experts::ExpertId> by_age_;  // oldest first
  std::vector<std::optional<std::list<experts::ExpertId>::iterator>> places_;
};

// One size of cache.
class CacheReplay {
 public:
  CacheReplay(const experts::ExpertLayout& layout, int percent, int slots)
      : layout_(layout),
        directory_(layout, {slots, slots, layout.count()}),
        lru_(layout, slots),
        result_{percent, slots} {}

  void prefill(const experts::TraceRecord& record) {
    directory_.observe_prefill(record.layer, record.picks);
    for (const int32_t expert : record.picks) lru_.use(layout_.id(record.layer, expert));
  }

  // As in the server, a step's rankings come during the next.
  void decode(int layer, std::span<const int32_t> used, const experts::StepSize& step,
              std::span<const int32_t> last_rankings) {
    if (!last_rankings.empty()) directory_.observe_rankings(layer, last_rankings);
    directory_.observe(layer, used, step.tokens_per_sequence(), step.ranked);
    for (const int32_t expert : used) {
      result_.misses += directory_[layout_.id(layer, expert)].on_device() ? 0 : 1;
      result_.lru_misses += lru_.use(layout_.id(layer, expert)) ? 1 : 0;
    }
  }

  void settle() { promote(INT_MAX); }
  void end_step(int most_promotions) { result_.promotions += promote(most_promotions); }
  const ReplayResult& result() const { return result_; }

 private:
  int promote(int most) {
    int count = 0;
    for (; count < most; ++count) {
      const std::optional<experts::Move> move = directory_.promote();
      if (!move) break;
      directory_.finish(*move);
    }
    return count;
  }

  const experts::ExpertLayout& layout_;
  experts::Directory directory_;
  LruCache lru_;
  ReplayResult result_;
};

std::vector<int32_t> rankings_of(const experts::TraceRecord& record, const experts::TraceShape& shape) {
  const size_t size = experts::ranking_size(shape.experts, shape.picks);
  const size_t rows = record.margins.size() / shape.experts;
  std::vector<int32_t> rankings(rows * size);
  std::vector<float> scores(shape.experts);
  for (size_t row = 0; row < rows; ++row) {
    const std::span margins = std::span(record.margins).subspan(row * shape.experts, shape.experts);
    std::ranges::transform(margins, scores.begin(), [](Bf16 margin) { return to_float(margin); });
    experts::rank_experts(scores, std::span(rankings).subspan(row * size, size));
  }
  return rankings;
}

}  // namespace

ReplayReport replay_trace(const std::filesystem::path& path, std::span<const int> percents,
                          std::optional<int> most_promotions) {
  experts::TraceReader reader(path);
  const experts::TraceShape& shape = reader.shape();
  // Only a layer whose experts have a size has any. The policy does not look at that size.
  constexpr ops::ExpertShape kAnyExpert{{WeightFormat::kNvfp4, 256, 128}, {WeightFormat::kNvfp4, 128, 128}};
  const experts::ExpertLayout layout{std::vector(shape.layers, kAnyExpert), shape.experts, shape.picks};
  ReplayReport report{shape,
                      most_promotions.value_or(std::max(shape.layers * shape.picks / experts::kPicksPerPromotion, 1))};

  std::deque<CacheReplay> caches;
  for (const int percent : percents) {
    const int fewest_slots = std::min(shape.experts, memory::kMovingExperts);
    caches.emplace_back(layout, percent, std::max(layout.count() * percent / 100, fewest_slots)).settle();
  }
  experts::ExpertHistogram histogram(shape.experts);
  std::vector<std::vector<int32_t>> last_rankings(shape.layers);
  for (experts::TraceRecord record; reader.read(record);) {
    const bool last_layer = record.layer + 1 == shape.layers;
    if (record.kind == ops::RowKind::kPrefill) {
      for (CacheReplay& cache : caches) {
        cache.prefill(record);
        if (last_layer) cache.settle();
      }
      continue;
    }
    histogram.count(record.picks);
    const int rows = static_cast<int>(record.picks.size()) / shape.picks;
    const experts::StepSize step{
        .rows = rows, .sequences = record.sequences, .ranked = rows <= experts::kMostRankedRows};
    report.uses += std::ssize(histogram.experts());
    report.steps += last_layer ? 1 : 0;
    for (CacheReplay& cache : caches) {
      cache.decode(record.layer, histogram.experts(), step, last_rankings[record.layer]);
      if (last_layer) cache.end_step(report.most_promotions);
    }
    last_rankings[record.layer] = step.ranked ? rankings_of(record, shape) : std::vector<int32_t>();
  }
  if (report.steps == 0) fail("{} has no decode step: record a reply of several tokens", path.string());
  for (const CacheReplay& cache : caches) report.results.push_back(cache.result());
  return report;
}

}  // namespace sluice::bench
