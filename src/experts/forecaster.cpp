#include "experts/forecaster.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace sluice::experts {
namespace {

// The lengths of the moving averages, in tokens.
constexpr std::array kScoreTokens{4, 32};
constexpr std::array kPickTokens{16, 100};
constexpr int kLongRunTokens = 1000;
// An average's starting value weighs as much as so many tokens.
constexpr int kStartingTokens = 4;
constexpr int kLongRunStartingTokens = 100;
// A new sequence starts from the recent picks, and so many tokens at the long-run rates.
constexpr float kPriorTokens = 30;
constexpr float kScorePerLogOdds = 0.4F;
// Keeps a rate, which shrinks at every token, out of the slow subnormal range.
constexpr float kLeastRate = 1e-6F;

// How far ahead the regression learns to look. A shorter time moves more experts, and a longer one misses more.
constexpr int kHorizonTokens = 12;
// For the features in add_forecast(). Until it has learned, the regression goes by picks alone.
constexpr OnlineRegression::Features kFirstWeights{0, 0, 0, 0, 0.5F, 0.5F};

// A rank stands for the score, whose scale differs from router to router. This is near the quantile of a unit Gaussian.
std::vector<float> scores_of_ranks(int experts) {
  std::vector<float> scores(experts);
  for (float rank = 0.5F; float& score : scores) {
    score = 0.6F * std::log((static_cast<float>(experts) - rank) / rank);
    rank += 1;
  }
  return scores;
}

float newest_weight(int tokens, int seen) { return 1.0F / static_cast<float>(std::min(tokens, seen)); }

// Rejected drafts and a dropped draw make a sequence go back over some of its positions.
bool continues(const ops::RowRun& last, const ops::RowRun& run) {
  const int advance = run.first_position - last.first_position;
  return run.sequence == last.sequence && advance >= 0 && advance <= last.rows;
}

}  // namespace

PickForecaster::PickForecaster(const ExpertLayout& layout)
    : layout_(layout),
      score_of_rank_(scores_of_ranks(layout.experts + layout.foreign_experts)),
      even_rate_(static_cast<float>(layout.picks_per_row) / static_cast<float>(score_of_rank_.size())),
      even_log_odds_(log_odds(even_rate_)),
      long_run_rates_(layout.id_count(), even_rate_),
      long_run_tokens_(kLongRunStartingTokens),
      regression_(kFirstWeights, even_log_odds_),
      chances_(layout.id_count()) {
  for (int layer = layout.next_layer(0); layer >= 0; layer = layout.next_layer(layer + 1)) layers_.push_back(layer);
}

// The margin keeps it finite for an expert that is never picked, or always.
float PickForecaster::log_odds(float rate) const {
  const float margin = even_rate_ / 5;
  return std::log((rate + margin) / (1 - rate + margin));
}

std::span<const float> PickForecaster::forecast(std::span<const ops::RowRun> runs, std::span<const int32_t> rankings,
                                                const TakeCounts& take_counts) {
  std::vector<Sequence> earlier = std::exchange(sequences_, {});
  std::vector<float> counts;
  std::ranges::fill(chances_, 0);
  for (const ops::RowRun& run : runs) {
    const auto known = std::ranges::find_if(earlier, [&](const Sequence& one) { return continues(one.last_run, run); });
    if (known == earlier.end() && counts.empty()) counts = take_counts();
    Sequence& sequence = sequences_.emplace_back(known == earlier.end() ? start_sequence(counts) : std::move(*known));
    if (known != earlier.end()) earlier.erase(known);
    sequence.last_run = run;
    for (int row = run.first_row; row < run.first_row + run.rows; ++row) observe_row(sequence, rankings, row);
    add_forecast(sequence);
  }
  return chances_;
}

// A prompt's own ranks would be a better start on synthetic routing, but were a worse one on a trained router.
PickForecaster::Sequence PickForecaster::start_sequence(std::span<const float> counts) const {
  Sequence sequence{.averages = std::vector<Averages>(counts.size()), .examples = std::vector<Example>(counts.size())};
  for (const int layer : layers_) {
    const std::span own = counts.subspan(layout_.id(layer, 0), layout_.experts);
    const float tokens = std::reduce(own.begin(), own.end()) / (even_rate_ * static_cast<float>(layout_.experts));
    for (ExpertId id = layout_.id(layer, 0); id < layout_.id(layer + 1, 0); ++id) {
      const float rate = std::min((counts[id] + kPriorTokens * long_run_rates_[id]) / (tokens + kPriorTokens), 1.0F);
      const float score = kScorePerLogOdds * (log_odds(rate) - even_log_odds_);
      sequence.averages[id] = {{score, score}, {rate, rate}};
    }
  }
  return sequence;
}

void PickForecaster::observe_row(Sequence& sequence, std::span<const int32_t> rankings, int row) {
  const int seen = ++sequence.rows + kStartingTokens;
  const std::array score_weights{newest_weight(kScoreTokens[0], seen), newest_weight(kScoreTokens[1], seen)};
  const std::array pick_weights{newest_weight(kPickTokens[0], seen), newest_weight(kPickTokens[1], seen)};
  long_run_tokens_ = std::min(long_run_tokens_ + 1, kLongRunTokens);
  const float long_run_weight = 1.0F / static_cast<float>(long_run_tokens_);
  const size_t width = score_of_rank_.size();
  for (const int layer : layers_) {
    const std::span ranking = rankings.subspan(layer * (rankings.size() / layout_.layers.size()) + row * width, width);
    for (int rank = 0; rank < std::ssize(ranking); ++rank) {
      if (ranking[rank] >= layout_.experts) continue;
      const ExpertId id = layout_.id(layer, ranking[rank]);
      const float picked = rank < layout_.picks_per_row ? 1 : 0;
      auto& [score, picks] = sequence.averages[id];
      for (const int length : {0, 1}) {
        score[length] += (score_of_rank_[rank] - score[length]) * score_weights[length];
        picks[length] = std::max(picks[length] + (picked - picks[length]) * pick_weights[length], kLeastRate);
      }
      long_run_rates_[id] =
          std::max(long_run_rates_[id] + (picked - long_run_rates_[id]) * long_run_weight, kLeastRate);
      sequence.examples[id].picks += picked;
    }
  }
}

// Once the horizon has passed, the features that were kept are examples to learn from, and the new ones take their
// place.
void PickForecaster::add_forecast(Sequence& sequence) {
  const int tokens = sequence.rows - sequence.rows_at_examples;
  const bool has_examples = sequence.rows_at_examples > 0;
  const bool renews = !has_examples || tokens >= kHorizonTokens;
  const auto above_even = [this](float rate) { return log_odds(rate) - even_log_odds_; };
  for (const int layer : layers_) {
    for (ExpertId id = layout_.id(layer, 0); id < layout_.id(layer + 1, 0); ++id) {
      const auto& [score, picks] = sequence.averages[id];
      const OnlineRegression::Features features{
          1, score[0], score[1], above_even(picks[0]), above_even(picks[1]), above_even(long_run_rates_[id])};
      chances_[id] += regression_.chance(features);
      if (!renews) continue;
      const Example ended = std::exchange(sequence.examples[id], {features});
      if (has_examples) regression_.add_example(ended.features, ended.picks / static_cast<float>(tokens));
    }
  }
  if (renews) sequence.rows_at_examples = sequence.rows;
  if (renews && has_examples) regression_.end_batch();
}

}  // namespace sluice::experts
