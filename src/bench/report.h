#pragma once

#include <string>
#include <vector>

#include "bench/ceilings.h"
#include "bench/runs.h"

namespace sluice::bench {

// In bytes a second.
struct DiskRates {
  double achieved = 0;  // over the whole run
  double ceiling = 0;
};

struct BenchResult {
  std::string test;
  int streams = 1;
  int prompt_tokens = 0;
  int new_tokens = 0;
  std::vector<double> rates;  // ascending

  // The rest describe the middle run.
  Timing timing;
  double least_seconds = 0;  // 0 if it is not known
  std::optional<SharedTiming> shared;
  std::optional<VisionTiming> vision;
  std::optional<TurnTiming> turns;
  std::optional<DiskRates> disk;
  DraftMode mode;
  double times_plain = 1;
  std::optional<double> share_of_base;  // of its speed, for a run with an adapter

  double median() const { return (rates[(rates.size() - 1) / 2] + rates[rates.size() / 2]) / 2; }
};

struct BenchReport {
  std::string model;
  std::string device;
  bool random_weights = false;  // which also means synthetic routing
  std::string cache_format;
  Ceilings ceilings;
  std::string drafter;  // or empty
  std::vector<BenchResult> results;
  std::vector<AgentTurn> agent_turns;
};

// One line, for the log: a long benchmark may be stopped before its table.
std::string summary_of(const BenchResult& result);
void print_table(const BenchReport& report);
void print_json(const BenchReport& report);

}  // namespace sluice::bench
