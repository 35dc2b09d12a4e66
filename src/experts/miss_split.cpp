#include "experts/miss_split.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <utility>

namespace sluice::experts {
namespace {

constexpr double kNever = 1e9;  // seconds

double seconds(size_t bytes, double rate) { return rate > 0 ? static_cast<double>(bytes) / rate : kNever; }

double cpu_seconds(const Miss& miss, size_t bytes, const MissRates& rates) {
  return seconds(bytes, rates.cpu) + (miss.rows - 1) * seconds(bytes, rates.cpu_more_rows);
}

double link_seconds(const Miss& miss, size_t bytes, const MissRates& rates) {
  return ceil_div(miss.rows, ops::kRowsPerExpertRead) * seconds(bytes, rates.link);
}

MissBacklog choose_ways(std::span<Miss> misses, int most_shared, const ops::ExpertShape& shape, const MissRates& rates,
                        MissBacklog backlog) {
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
      const double time = std::max(ends.cpu, linked + shared > 0 ? ends.link : 0);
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
                         MissBacklog backlog) {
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
      --most_shared;
    }
  }
  backlog = choose_ways(undecided, most_shared, shape, rates, backlog);
  std::ranges::sort(misses, {}, [](const Miss& miss) { return std::pair(miss.way, -miss.rows); });
  return backlog;
}

double part_to_divide(const Miss& miss, const ops::ExpertShape& shape, const MissRates& rates, MissBacklog backlog) {
  const size_t bytes = shape.gate_up.bytes();
  return (backlog.cpu - backlog.link) / (cpu_seconds(miss, bytes, rates) + link_seconds(miss, bytes, rates));
}

}  // namespace sluice::experts
