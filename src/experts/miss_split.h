#pragma once

#include <span>

#include "experts/staging_slots.h"
#include "ops/miss_report.h"

namespace sluice::experts {

// In bytes of weights a second, with the CPU and the link both at work. A way whose rate is 0 is not used.
struct MissRates {
  double cpu = 0;
  double cpu_more_rows = 0;  // for each row after the first
  double link = 0;           // for an expert that the device computes from host memory
  double fetch = 0;          // for a down matrix that it copies
  double prefill = 0;        // the CPU's, for an expert with one prefill row
  double prefill_more_rows = 0;
};

enum class MissWay { kPromoted, kLink, kShared, kCpu };  // see ops/miss_report.h

struct Miss {
  int expert = 0;
  int rows = 0;
  MissWay way = MissWay::kCpu;
  std::optional<StagedMatrix> staged;  // if the device has its down matrix already
};

// When the CPU and the link should have finished the work that all the lanes have given them, in seconds.
struct MissBacklog {
  double cpu = 0;
  double link = 0;
};

// Chooses the ways that let a layer's misses end soonest, and sorts them by way, the staged ones last. At most
// kMostSharedMisses are shared, which include all the staged ones. One may be kPromoted already, and stays so. Returns
// `backlog` with their work added; the link's begins no sooner than the CPU's. With `will_divide`, it allows for
// divide_miss(). Leaving every miss to the CPU makes decode a tenth slower.
MissBacklog split_misses(std::span<Miss> misses, const ops::ExpertShape& shape, const MissRates& rates,
                         MissBacklog backlog = {}, bool will_divide = false);

// Divides a shared miss, if that lets `backlog` end sooner, and then has it end together. The link takes strips of gate
// and up from the CPU, or the CPU takes strips of a down matrix that is not staged from the link. Returns the device's
// side of that, without `weights`.
ops::DividedExpert divide_miss(const Miss& miss, const ops::ExpertShape& shape, const MissRates& rates,
                               MissBacklog& backlog);

}  // namespace sluice::experts
