#pragma once

#include <span>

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
  const std::byte* staged = nullptr;  // its down matrix, if the device has that already
};

// When the CPU and the link should have finished the work that all the lanes have given them, in seconds.
struct MissBacklog {
  double cpu = 0;
  double link = 0;
};

// Chooses the ways that let a layer's misses end soonest, and sorts them by way. At most kMostSharedMisses are
// shared, which include all the staged ones. One may be kPromoted already, and stays so. Returns `backlog` with their
// work added; the link's begins no sooner than the CPU's. Leaving every miss to the CPU makes decode a tenth slower.
MissBacklog split_misses(std::span<Miss> misses, const ops::ExpertShape& shape, const MissRates& rates,
                         MissBacklog backlog = {});

// The part of a shared miss's gate and up that the link should take from the CPU, so that `backlog` ends together. It
// is negative if the link ends last.
double part_to_divide(const Miss& miss, const ops::ExpertShape& shape, const MissRates& rates, MissBacklog backlog);

}  // namespace sluice::experts
