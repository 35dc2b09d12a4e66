#pragma once

#include <cstdint>
#include <vector>

namespace sluice {

// How the memory plan spends one kind of memory.
struct MemoryUse {
  bool gpu = false;
  uint64_t budget_bytes = 0;  // what was free, or allowed
  uint64_t dense_bytes = 0;
  uint64_t expert_bytes = 0;
  uint64_t lent_bytes = 0;  // that hold experts until the KV cache or a prefill needs them
  uint64_t cache_bytes = 0;
  uint64_t scratch_bytes = 0;
  uint64_t media_bytes = 0;
  uint64_t request_bytes = 0;
};

// The nearest memory that has an expert. On the CPU, the device's memory is the host's.
enum class ExpertHome : uint8_t { kDevice, kHost, kDisk };

// Where the routed experts are at one moment.
struct ExpertMap {
  struct Layer {
    int number = 0;
    std::vector<ExpertHome> homes;
    std::vector<float> heat;  // in how many of about the last 100 steps each was used; empty if that is not kept
  };
  std::vector<Layer> layers;  // those with experts
};

struct Placement {
  std::vector<MemoryUse> memories;  // the device's first
  ExpertMap experts;
};

// What the expert store has done since it was loaded.
struct ExpertCounters {
  // Decode rows' picks that were in the device's memory, and those that were not.
  int64_t hits = 0;
  int64_t misses = 0;
  // The experts behind those misses, by how they were computed.
  int64_t on_cpu = 0;
  int64_t shared = 0;     // in part by the CPU, and in part by the GPU
  int64_t over_link = 0;  // by the GPU, which read them from host memory
  int64_t divided = 0;    // shared ones of which either side took some of the other's strips too
  int64_t staged = 0;     // shared ones whose down matrix the GPU still had from an earlier miss

  int64_t extra_lanes = 0;          // that steps have had beyond their first
  int64_t layers_without_host = 0;  // of steps, whose experts the device found by itself

  // The absent experts of prefill batches, by who computed them.
  int64_t prefill_copies = 0;
  int64_t prefill_on_cpu = 0;

  int64_t promotions = 0;
  int64_t promoted_misses = 0;    // those of them that a step made, as it fetched a miss
  int64_t staged_promotions = 0;  // those that found their down matrix on the GPU, from a miss
  int64_t write_backs = 0;
  int64_t displaced = 0;  // by KV pages, or by prefill scratch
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
            divided - earlier.divided,
            staged - earlier.staged,
            extra_lanes - earlier.extra_lanes,
            layers_without_host - earlier.layers_without_host,
            prefill_copies - earlier.prefill_copies,
            prefill_on_cpu - earlier.prefill_on_cpu,
            promotions - earlier.promotions,
            promoted_misses - earlier.promoted_misses,
            staged_promotions - earlier.staged_promotions,
            write_backs - earlier.write_backs,
            displaced - earlier.displaced,
            disk_reads - earlier.disk_reads,
            miss_seconds - earlier.miss_seconds,
            disk_seconds - earlier.disk_seconds};
  }
};

}  // namespace sluice
