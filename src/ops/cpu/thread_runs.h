#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace sluice::ops::cpu {

// Hands out a loop's tasks, each once. A thread gets a run of neighbouring ones, so that what it prefetches past the
// end of a task is its own next, and then helps the threads after it.
class ThreadRuns {
 public:
  ThreadRuns(int threads, int64_t tasks) : runs_(std::min(threads, kMostRuns)), tasks_(tasks) {
    for (int run = 0; run < runs_; ++run) cursors_[run].next.store(start_of(run), std::memory_order_relaxed);
  }

  // Any thread may call this, but all of them together only once for each task.
  int64_t take(int thread) {
    for (int run = thread % runs_;; run = (run + 1) % runs_) {
      std::atomic<int64_t>& next = cursors_[run].next;
      const int64_t end = start_of(run + 1);
      if (next >= end) continue;
      if (const int64_t task = next++; task < end) return task;
    }
  }

 private:
  static constexpr int kMostRuns = 64;
  struct alignas(64) Cursor {
    std::atomic<int64_t> next = 0;
  };

  int64_t start_of(int run) const { return tasks_ * run / runs_; }

  int runs_;
  int64_t tasks_;
  std::array<Cursor, kMostRuns> cursors_;
};

}  // namespace sluice::ops::cpu
