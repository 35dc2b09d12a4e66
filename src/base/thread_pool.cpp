#include "base/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/fail.h"

namespace sluice {
namespace {

// Returns the new value. A long spin gives way to any thread that wants the core.
template <typename T>
T await_change(const std::atomic<T>& value, T old, std::chrono::microseconds spin) {
  const auto start = std::chrono::steady_clock::now();
  while (value.load() == old) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > spin) {
      value.wait(old);
    } else if (waited > ThreadPool::kBriefSpin) {
      std::this_thread::yield();
    }
  }
  return value.load();
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::chrono::microseconds spin, int helpers) : spin_(spin), helpers_(helpers) {
  workers_.reserve(std::max(threads, 1) - 1);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (const std::system_error& error) {
    stop();
    fail("the system allowed only {} of {} threads ({}); lower --threads", workers_.size() + 1, threads,
         error.code().message());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::for_each(int64_t count, const Task& task) {
  if (count <= 1 || size() == 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  task_ = &task;
  count_ = static_cast<int32_t>(count);
  unfinished_ = count_;
  unclaimed_ = count_;
  ++generation_;
  generation_.notify_all();
  take_tasks(0);
  // This waits for tasks, not for workers, so a worker that the system never scheduled holds nothing up.
  for (int32_t left = unfinished_; left != 0;) left = await_change(unfinished_, left, spin_);
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::help(int helper) {
  if (unclaimed_ > 0) take_tasks(size() - 1 - helper);
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    seen = await_change(generation_, seen, spin_);
    take_tasks(thread);
  }
}

void ThreadPool::take_tasks(int thread) {
  // A loop cannot end while an index is claimed, so task_ and count_ are read only after a claim. Late workers push
  // unclaimed_ below zero.
  for (int32_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      if (!failed_) (*task_)(count_ - left, thread);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) unfinished_.notify_one();
  }
}

}  // namespace sluice
