#include "experts/miss_split.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <tuple>

namespace sluice::experts {
namespace {

constexpr double kNever = 1e9;  // seconds
// For the CPU's threads to meet, and to quantize the inputs of a second matmul.
constexpr double kSecondMatmulSeconds = 10e-6;
// Dividing brings several choices of ways to about the same time. A shared miss also leaves its down matrix staged,
// which later saves about this part of its fetch.
constexpr double kStagingWorth = 0.04;

double seconds(size_t bytes, double rate) { return rate > 0 ? static_cast<double>(bytes) / rate : kNever; }

double cpu_seconds(const Miss& miss, size_t bytes, const MissRates& rates) {
  return seconds(bytes, rates.cpu) + (miss.rows - 1) * seconds(bytes, rates.cpu_more_rows);
}

double link_seconds(const Miss& miss, size_t bytes, const MissRates& rates) {
  return ceil_div(miss.rows, ops::kRowsPerExpertRead) * seconds(bytes, rates.link);
}

MissBacklog choose_ways(std::span<Miss> misses, int most_shared, const ops::ExpertShape& shape, const MissRates& rates,
                        MissBacklog backlog, bool will_divide) {
  // Only the integers are an arithmetic that the CPU and the GPU share.
  if (!shape.decodes_in_integers()) {
    for (Miss& miss : misses) miss.way = MissWay::kLink;
    return backlog;
  }
  // Further rows cost the CPU more than they cost the link, so the link takes the experts with most.
  std::ranges::sort(misses, std::greater(), &Miss::rows);
  const int count = static_cast<int>(misses.size());
  double cpu_time = backlog.cpu;
  for (const Miss& miss : misses) cpu_time += cpu_seconds(miss, shape.bytes(), rates);
  double link_time = backlog.link;

  double best_time = std::numeric_limits<double>::infinity();
  int best_linked = 0;
  int best_shared = 0;
  for (int linked = 0; linked <= count; ++linked) {
    double cpu_saved = 0;
    for (int shared = 0; shared <= std::min(most_shared, count - linked); ++shared) {
      if (shared > 0) cpu_saved += cpu_seconds(misses[linked + shared - 1], shape.down.bytes(), rates);
      const MissBacklog ends{cpu_time - cpu_saved, link_time + shared * seconds(shape.down.bytes(), rates.fetch)};
      MissBacklog divided = ends;
      if (will_divide && shared > 0) divide_miss(misses[linked], shape, rates, divided);
      const double worth =
          will_divide && rates.fetch > 0 ? shared * kStagingWorth * seconds(shape.down.bytes(), rates.fetch) : 0;
      const double time = std::max(divided.cpu, linked + shared > 0 ? divided.link : 0) - worth;
      if (time >= best_time) continue;
      backlog = ends;
      best_time = time;
      best_linked = linked;
      best_shared = shared;
    }
    if (linked == count) break;
    cpu_time -= cpu_seconds(misses[linked], shape.bytes(), rates);
    link_time += link_seconds(misses[linked], shape.bytes(), rates);
  }
  for (int index = 0; index < count; ++index) {
    misses[index].way = index < best_linked                 ? MissWay::kLink
                        : index < best_linked + best_shared ? MissWay::kShared
                                                            : MissWay::kCpu;
  }
  return backlog;
}

}  // namespace

MissBacklog split_misses(std::span<Miss> misses, const ops::ExpertShape& shape, const MissRates& rates,
                         MissBacklog backlog, bool will_divide) {
  backlog.link = std::max(backlog.link, backlog.cpu);
  int most_shared = ops::kMostSharedMisses;
  const std::span<Miss> undecided =
      std::ranges::partition(misses, [](const Miss& miss) { return miss.way == MissWay::kPromoted || miss.staged; });
  for (Miss& miss : misses.first(misses.size() - undecided.size())) {
    if (miss.way == MissWay::kPromoted) {
      backlog.link += seconds(shape.bytes(), rates.fetch);
    } else {
      miss.way = MissWay::kShared;
      backlog.cpu += cpu_seconds(miss, shape.gate_up.bytes(), rates);
      if (miss.staged->lacking > 0) backlog.link += seconds(miss.staged->lacking, rates.fetch);
      --most_shared;
    }
  }
  backlog = choose_ways(undecided, most_shared, shape, rates, backlog, will_divide);
  std::ranges::sort(misses, {},
                    [](const Miss& miss) { return std::tuple(miss.way, miss.staged.has_value(), -miss.rows); });
  return backlog;
}

ops::DividedExpert divide_miss(const Miss& miss, const ops::ExpertShape& shape, const MissRates& rates,
                               MissBacklog& backlog) {
  const auto part_of = [](int count, int multiple, double part) {
    return static_cast<int>(std::clamp(part, 0.0, 1.0) * count) / multiple * multiple;
  };
  ops::DividedExpert divided{.expert = miss.expert};
  if (backlog.cpu > backlog.link) {
    const double on_cpu = cpu_seconds(miss, shape.gate_up.bytes(), rates);
    const double on_link = link_seconds(miss, shape.gate_up.bytes(), rates);
    divided.columns =
        part_of(shape.inner_width(), ops::kDividedColumns, (backlog.cpu - backlog.link) / (on_cpu + on_link));
    const double part = static_cast<double>(divided.columns) / shape.inner_width();
    backlog = {backlog.cpu - part * on_cpu, backlog.link + part * on_link};
  } else if (!miss.staged) {
    const double on_cpu = cpu_seconds(miss, shape.down.bytes(), rates);
    const double on_link = seconds(shape.down.bytes(), rates.fetch);
    const double lead = backlog.link - backlog.cpu - kSecondMatmulSeconds;
    // The last strips stay with the link, so that there is a matrix to stage.
    divided.end_skipped = part_of(shape.hidden_width() - 1, ops::kDividedRows, lead / (on_cpu + on_link));
    const double part = static_cast<double>(divided.end_skipped) / shape.hidden_width();
    if (part > 0) backlog = {backlog.cpu + kSecondMatmulSeconds + part * on_cpu, backlog.link - part * on_link};
  }
  return divided;
}

}  // namespace sluice::experts
