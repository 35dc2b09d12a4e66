#include "bench/replay.h"

#include <algorithm>
#include <climits>
#include <deque>
#include <list>
#include <utility>

#include "base/fail.h"
#include "experts/directory.h"
#include "experts/expert_store.h"
#include "experts/forecaster.h"
#include "experts/ranking.h"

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

  void decode(int layer, std::span<const int32_t> used, const experts::StepSize& step) {
    directory_.observe(layer, used, step.tokens_per_sequence(), step.ranked);
    for (const int32_t expert : used) {
      result_.misses += directory_[layout_.id(layer, expert)].on_device() ? 0 : 1;
      result_.lru_misses += lru_.use(layout_.id(layer, expert)) ? 1 : 0;
    }
  }

  void settle() { promote(INT_MAX); }
  void end_step(int most_promotions) { result_.promotions += promote(most_promotions); }
  experts::Directory& directory() { return directory_; }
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

// A trace does not tell its sequences apart. So a step's rows are dealt evenly to those of the step before, and all of
// them count as new after a prompt, or once their number has changed.
class ForecastReplay {
 public:
  explicit ForecastReplay(const experts::ExpertLayout& layout) : layout_(layout), forecaster_(layout) {}

  void restart_sequences() { restarts_ = true; }

  void add_layer(const experts::TraceRecord& record, const experts::StepSize& step) {
    if (step.sequences != step_.sequences || !step.ranked) restart_sequences();
    step_ = step;
    if (!step.ranked) return;
    std::vector<float> scores(layout_.experts);
    for (std::span margins = record.margins; !margins.empty(); margins = margins.subspan(scores.size())) {
      std::ranges::transform(margins.first(scores.size()), scores.begin(),
                             [](Bf16 margin) { return to_float(margin); });
      rankings_.resize(rankings_.size() + scores.size());
      experts::rank_experts(scores, std::span(rankings_).last(scores.size()));
    }
  }

  // Every cache has the same counts, since those do not depend on where the experts are.
  void end_step(std::deque<CacheReplay>& caches) {
    const std::vector<int32_t> rankings = std::exchange(rankings_, {});
    if (!step_.ranked || std::ssize(rankings) != int64_t{step_.rows} * layout_.id_count()) return;
    if (std::exchange(restarts_, false)) first_sequence_ = experts::kMostRankedRows - first_sequence_;
    std::vector<ops::RowRun> runs;
    for (int sequence = 0; sequence < step_.sequences; ++sequence) {
      const int first = sequence * step_.rows / step_.sequences;
      runs.push_back({first, (sequence + 1) * step_.rows / step_.sequences - first, 0, first_sequence_ + sequence});
    }
    chances_ = forecaster_.forecast(runs, rankings, [&] {
      std::vector<float> counts;
      for (CacheReplay& cache : caches) counts = cache.directory().take_counts();
      return counts;
    });
  }

  // As in the server, a step's forecast comes only during the next.
  void begin_step(std::deque<CacheReplay>& caches) {
    if (chances_.empty()) return;
    for (CacheReplay& cache : caches) cache.directory().set_forecast(chances_);
    chances_ = {};
  }

 private:
  const experts::ExpertLayout& layout_;
  experts::PickForecaster forecaster_;
  experts::StepSize step_;
  bool restarts_ = false;
  int first_sequence_ = 0;  // which alternates, since the forecaster knows only the last step's sequences
  std::vector<int32_t> rankings_;
  std::span<const float> chances_;
};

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
  ForecastReplay forecasts(layout);
  for (experts::TraceRecord record; reader.read(record);) {
    const bool last_layer = record.layer + 1 == shape.layers;
    if (record.kind == ops::RowKind::kPrefill) {
      for (CacheReplay& cache : caches) {
        cache.prefill(record);
        if (last_layer) cache.settle();
      }
      if (last_layer) forecasts.restart_sequences();
      continue;
    }
    histogram.count(record.picks);
    const int rows = static_cast<int>(record.picks.size()) / shape.picks;
    const experts::StepSize step{
        .rows = rows, .sequences = record.sequences, .ranked = rows <= experts::kMostRankedRows};
    report.uses += std::ssize(histogram.experts());
    report.steps += last_layer ? 1 : 0;
    if (record.layer == 0) forecasts.begin_step(caches);
    for (CacheReplay& cache : caches) {
      cache.decode(record.layer, histogram.experts(), step);
      if (last_layer) cache.end_step(report.most_promotions);
    }
    forecasts.add_layer(record, step);
    if (last_layer) forecasts.end_step(caches);
  }
  if (report.steps == 0) fail("{} has no decode step: record a reply of several tokens", path.string());
  for (const CacheReplay& cache : caches) report.results.push_back(cache.result());
  return report;
}

}  // namespace sluice::bench
