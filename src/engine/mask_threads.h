#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

// Runs constraints while the engine's thread runs the model. A job that finds every thread busy gets a new one, so a
// quick mask does not queue behind a slow one. There are no threads until the first job.
class MaskThreads {
 public:
  MaskThreads() = default;
  // Waits for the jobs that have started, and drops the others.
  ~MaskThreads();
  MaskThreads(const MaskThreads&) = delete;
  MaskThreads& operator=(const MaskThreads&) = delete;

  // `job` must not throw.
  void post(std::function<void()> job);
  // Tests `done` now and after each job, for no longer than `limit`, and returns its last answer.
  bool wait(const std::function<bool()>& done, std::chrono::microseconds limit);

 private:
  void serve();

  std::mutex mutex_;  // guards the three below
  std::deque<std::function<void()>> jobs_;
  size_t busy_ = 0;
  bool stopping_ = false;

  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<std::thread> threads_;
};

}  // namespace sluice
