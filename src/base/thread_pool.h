#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace sluice {

// Runs loops over a fixed set of threads, the caller's included. Workers spin briefly between loops, because a decode
// step is hundreds of short ones, and then sleep, so an idle pool costs nothing.
class ThreadPool {
 public:
  using Task = std::function<void(int64_t index, int thread)>;

  static constexpr std::chrono::microseconds kBriefSpin{100};

  // Besides `threads`, so many `helpers` may join a loop: threads of the caller's that would otherwise spin.
  explicit ThreadPool(int threads, std::chrono::microseconds spin = kBriefSpin, int helpers = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1 + helpers_; }

  // Calls `task` for each index below `count` (under 2^31), with `thread` below size(), and returns when all are done.
  // If a task throws, those not yet started are skipped and the first exception is thrown here. One loop runs at a
  // time.
  void for_each(int64_t count, const Task& task);
  // Takes tasks of the loop that is running, if one is. Each `helper`, from 0, is one thread at a time.
  void help(int helper);

 private:
  void stop();
  void serve(int thread);
  void take_tasks(int thread);

  std::chrono::microseconds spin_;
  int helpers_;
  const Task* task_ = nullptr;
  int32_t count_ = 0;
  alignas(64) std::atomic<int32_t> unclaimed_{0};
  alignas(64) std::atomic<int32_t> unfinished_{0};
  alignas(64) std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace sluice
