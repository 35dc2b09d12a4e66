#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/numeric.h"
#include "base/thread_pool.h"
#include "support/errors.h"

namespace sluice {
namespace {

TEST(ThreadPool, RunsEachIndexOnceInEveryLoop) {
  ThreadPool pool(4);
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<std::atomic<int>> runs(loop % 23);
    pool.for_each(static_cast<int64_t>(runs.size()),
                  [&](int64_t index, int thread) { runs[index] += thread < 4 ? 1 : 9; });
    ASSERT_TRUE(std::ranges::all_of(runs, [](const auto& count) { return count == 1; })) << "loop " << loop;
  }
}

TEST(ThreadPool, AHelperTakesTasksUnderItsOwnNumber) {
  ThreadPool pool(1, ThreadPool::kBriefSpin, /*helpers=*/1);
  std::atomic<bool> ended = false;
  std::thread helper([&] {
    for (; !ended; std::this_thread::yield()) pool.help(0);
  });
  // Each task waits for the other to begin.
  std::array<std::atomic<int>, 2> runs_by_thread{};
  pool.for_each(2, [&](int64_t /*index*/, int thread) {
    ++runs_by_thread.at(thread);
    while (runs_by_thread[0] + runs_by_thread[1] < 2) std::this_thread::yield();
  });
  ended = true;
  helper.join();
  EXPECT_EQ(pool.size(), 2);
  EXPECT_EQ(runs_by_thread[0], 1);
  EXPECT_EQ(runs_by_thread[1], 1);
}

TEST(ThreadPool, PassesOnAFailureAndGoesOnWorking) {
  ThreadPool pool(3);
  EXPECT_TRUE(fails_with([&] { pool.for_each(100, [](int64_t, int) { throw Error("bad piece"); }); }, {"bad piece"}));
  std::atomic<int64_t> sum = 0;
  pool.for_each(100, [&](int64_t index, int) { sum += index; });
  EXPECT_EQ(sum, 4950);
}

TEST(Bf16, RoundsToNearestEven) {
  EXPECT_EQ(to_bf16(float_from_bits(0x3F808000)).bits, 0x3F80);
  EXPECT_EQ(to_bf16(float_from_bits(0x3F808001)).bits, 0x3F81);
  EXPECT_EQ(to_bf16(float_from_bits(0xBF818000)).bits, 0xBF82);
  EXPECT_TRUE(std::isnan(to_float(to_bf16(float_from_bits(0xFFFFFFFF)))));
}

TEST(Log, KeepsAMessageOnOneLine) {
  testing::internal::CaptureStderr();
  log_warning("a\nb\x1b[2J");
  EXPECT_TRUE(testing::internal::GetCapturedStderr().ends_with(" warning: a\\x0ab\\x1b[2J\n"));
}

}  // namespace
}  // namespace sluice
