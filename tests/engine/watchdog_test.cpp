#include "engine/watchdog.h"

#include <gmock/gmock.h>

#include <atomic>
#include <future>

namespace sluice {
namespace {

using namespace std::chrono_literals;

TEST(Watchdog, EndsEachRequestOnceWhenTheEngineIsStuck) {
  Watchdog watchdog([] { return uint64_t{0}; }, 5ms);
  std::promise<GenerationUpdate> ending;
  int updates_of_finished = 0;
  const auto stuck = watchdog.guard([&](GenerationUpdate update) { ending.set_value(std::move(update)); });
  const auto finished = watchdog.guard([&](const GenerationUpdate&) { ++updates_of_finished; });
  finished({.finish = FinishReason::kStop});
  watchdog.set_busy(true);

  const GenerationUpdate update = ending.get_future().get();
  EXPECT_EQ(update.finish, FinishReason::kError);
  EXPECT_THAT(update.error, testing::HasSubstr("no progress"));
  EXPECT_EQ(watchdog.fault(), update.error);
  stuck({.finish = FinishReason::kStop});  // the promise would throw if this arrived
  EXPECT_EQ(updates_of_finished, 1);

  std::string later;
  watchdog.guard([&](const GenerationUpdate& refusal) { later = refusal.error; });
  EXPECT_EQ(later, update.error);
}

TEST(Watchdog, LeavesAnIdleOrAdvancingEngineAlone) {
  std::atomic<uint64_t> looks = 0;
  Watchdog watchdog([&] { return ++looks; }, 1ms);
  std::this_thread::sleep_for(20ms);
  EXPECT_EQ(looks, 0);
  watchdog.set_busy(true);
  while (looks < 10) std::this_thread::sleep_for(1ms);
  EXPECT_FALSE(watchdog.fault());
}

}  // namespace
}  // namespace sluice
