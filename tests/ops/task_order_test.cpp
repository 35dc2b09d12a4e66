#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/thread_pool.h"
#include "ops/cpu/node_queues.h"
#include "ops/cpu/thread_runs.h"

namespace sluice::ops::cpu {
namespace {

TEST(NodeQueues, ANodeTakesItsOwnTasksAndThenHelps) {
  const auto node_of = [](int64_t task) { return static_cast<int>(task / 2 % 2); };
  NodeQueues queues(2, 7, node_of);
  std::vector<int64_t> taken;
  for (const int node : {1, 0, 1, 1, 1, 0, 1}) taken.push_back(queues.take(node));
  EXPECT_EQ(taken, (std::vector<int64_t>{2, 0, 3, 6, 1, 4, 5}));
}

TEST(NodeQueues, EachTaskIsTakenOnceWhereverTheThreadsRun) {
  constexpr int kTasks = 20000;
  const auto node_of = [](int64_t task) { return static_cast<int>(task / 19 % 3); };  // the fourth node has none
  NodeQueues queues(4, kTasks, node_of);
  std::vector<int> times(kTasks);
  ThreadPool(5).for_each(kTasks, [&](int64_t /*index*/, int thread) { ++times[queues.take(thread % 4)]; });
  EXPECT_EQ(std::ranges::count(times, 1), kTasks);
}

TEST(ThreadRuns, AThreadTakesItsOwnRunAndThenHelps) {
  ThreadRuns runs(3, 8);
  std::vector<int64_t> taken;
  for (const int thread : {2, 0, 2, 2, 2, 2, 1, 0}) taken.push_back(runs.take(thread));
  EXPECT_EQ(taken, (std::vector<int64_t>{5, 0, 6, 7, 1, 2, 3, 4}));
}

TEST(ThreadRuns, EachTaskIsTakenOnceByAnyNumberOfThreads) {
  for (const auto& [threads, tasks] : {std::pair(5, 20000), {100, 20000}, {100, 3}}) {
    ThreadRuns runs(threads, tasks);
    std::vector<int> times(tasks);
    ThreadPool(5).for_each(tasks, [&](int64_t /*index*/, int thread) { ++times[runs.take(thread * threads / 5)]; });
    EXPECT_EQ(std::ranges::count(times, 1), tasks);
  }
}

}  // namespace
}  // namespace sluice::ops::cpu
