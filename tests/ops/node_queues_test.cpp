#include "ops/cpu/node_queues.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "base/thread_pool.h"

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

}  // namespace
}  // namespace sluice::ops::cpu
