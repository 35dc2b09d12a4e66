#pragma once

#include <cstdint>

namespace sluice {

// What the expert store has done since it was loaded.
struct ExpertCounters {
  // Reply rows' picks that were in the device's memory, and those that were not.
  int64_t hits = 0;
  int64_t misses = 0;
  // The experts behind those misses, by how they were computed.
  int64_t on_cpu = 0;
  int64_t shared = 0;
  int64_t over_link = 0;

  int64_t prompt_copies = 0;
  int64_t promotions = 0;
  int64_t write_backs = 0;
  int64_t displaced = 0;  // by cache pages
  int64_t disk_reads = 0;

  // How long steps spent on layers' misses, and the part of that spent reading the disk.
  double miss_seconds = 0;
  double disk_seconds = 0;

  ExpertCounters operator-(const ExpertCounters& earlier) const {
    return {hits - earlier.hits,
            misses - earlier.misses,
            on_cpu - earlier.on_cpu,
            shared - earlier.shared,
            over_link - earlier.over_link,
            prompt_copies - earlier.prompt_copies,
            promotions - earlier.promotions,
            write_backs - earlier.write_backs,
            displaced - earlier.displaced,
            disk_reads - earlier.disk_reads,
            miss_seconds - earlier.miss_seconds,
            disk_seconds - earlier.disk_seconds};
  }
};

}  // namespace sluice
