#pragma once

// Predicts which experts the sequences that are decoding will pick for their next few tokens.
//
// Picks are rare events, so their count is a noisy measure, and an expert's ranks can tell of it sooner. How much they
// tell depends on the router: on some, an expert is often close and seldom picked. So a regression learns, while the
// server runs, how to weigh an expert's mean ranks against its counts of picks. docs/routing-traces.md has the replays
// behind the constants.

#include <functional>
#include <span>
#include <vector>

#include "experts/expert_layout.h"
#include "experts/online_regression.h"
#include "ops/rows.h"

namespace sluice::experts {

class PickForecaster {
 public:
  explicit PickForecaster(const ExpertLayout& layout);

  // Gives recent picks by ExpertId, a prompt's above all, as a new sequence's starting point.
  using TakeCounts = std::function<std::vector<float>()>;
  // Takes a step, with a run for each of its sequences. `rankings` is [layers][rows][experts], written as picks are, so
  // other ranks' experts are past the layout's. Returns, by ExpertId, the sum over those sequences of its chance of
  // being picked for a token. That lasts until the next call.
  std::span<const float> forecast(std::span<const ops::RowRun> runs, std::span<const int32_t> rankings,
                                  const TakeCounts& take_counts);

 private:
  // One sequence's moving averages for one expert, each over few tokens and over more.
  struct Averages {
    std::array<float, 2> score;
    std::array<float, 2> picks;
  };
  struct Example {
    OnlineRegression::Features features;
    float picks = 0;  // since those were taken
  };
  struct Sequence {
    ops::RowRun last_run;
    int rows = 0;
    int rows_at_examples = 0;
    std::vector<Averages> averages;  // by ExpertId, as are the examples
    std::vector<Example> examples;
  };

  float log_odds(float rate) const;
  Sequence start_sequence(std::span<const float> counts) const;
  void observe_row(Sequence& sequence, std::span<const int32_t> rankings, int row);
  void add_forecast(Sequence& sequence);

  const ExpertLayout& layout_;
  std::vector<int> layers_;  // that have experts
  std::vector<float> score_of_rank_;
  float even_rate_;  // at which each expert would be picked, if all were alike
  float even_log_odds_;
  std::vector<float> long_run_rates_;  // by ExpertId, over all sequences
  int long_run_tokens_;
  std::vector<Sequence> sequences_;  // of the last step
  OnlineRegression regression_;
  std::vector<float> chances_;
};

}  // namespace sluice::experts
