#include <array>
#include <set>

#include "base/units.h"
#include "memory/kv_cache.h"
#include "memory/plan.h"
#include "support/errors.h"

namespace sluice {
namespace {

// 20 GiB are left for pages, of 128 tokens and 16 MiB each.
MemoryNeeds roomy() {
  return {.device = "Card",
          .is_gpu = true,
          .free_bytes = 80 * kGiB,
          .weight_bytes = 58 * kGiB,
          .scratch_bytes = 1536 * kMiB,
          .page_bytes = 16 * kMiB,
          .longest_window = 1 << 20,
          .sequences = 4};
}

TEST(Plan, TheDefaultWindowLeavesSomeMemoryToOthers) {
  MemoryNeeds needs = roomy();
  EXPECT_EQ(plan_memory(needs).pages, 18 * 64);
  EXPECT_EQ(plan_memory(needs).window, 18 * 64 * 128);
  needs.is_gpu = false;
  EXPECT_EQ(plan_memory(needs).pages, 10 * 64);
}

TEST(Plan, AChosenWindowMayTakeAllOfItButNoMore) {
  MemoryNeeds needs = roomy();
  needs.window = 20 * 64 * 128;
  EXPECT_EQ(plan_memory(needs).pages, 20 * 64);
  ++*needs.window;
  EXPECT_TRUE(fails_with([&] { plan_memory(needs); }, {"Card", "16.0 MiB short", "--max-model-len to 163840 "}));
}

TEST(Plan, TakesNoMorePagesThanTheSequencesCanFill) {
  MemoryNeeds needs = roomy();
  needs.window = 129;
  EXPECT_EQ(plan_memory(needs).pages, 8);
}

TEST(Plan, NamesTheShortfallOfAModelThatIsTooLarge) {
  MemoryNeeds needs = roomy();
  needs.weight_bytes = 231 * kGiB;
  EXPECT_TRUE(fails_with([&] { plan_memory(needs); },
                         {"weights 231.0 GiB", "80.0 GiB free", "153.0 GiB short", "--device cpu"}));
}

TEST(Plan, RefusesAWindowBeyondTheModels) {
  MemoryNeeds needs = roomy();
  needs.window = needs.longest_window + 1;
  EXPECT_TRUE(fails_with([&] { plan_memory(needs); }, {"--max-model-len 1048577", "1048576"}));
}

TEST(KvCache, PlanesNeverOverlapAndTheLowestFreePageIsTaken) {
  const std::unique_ptr<Device> device = open_cpu_device();
  PageLayout layout(CacheFormat::kBf16, 2);
  layout.add_layer(false);
  layout.add_layer(true);
  const Buffer memory = device->allocate(4 * layout.bytes());
  KvCache cache(*device, layout, memory.get(), 4, 2, 3);
  for (int page = 0; page < 4; ++page) ASSERT_EQ(cache.take_page(), page);
  EXPECT_TRUE(fails_with([&] { cache.take_page(); }, {"4 pages"}));
  cache.map(0, 0, std::array{0, 3});
  cache.map(1, 0, std::array{1, 2});
  EXPECT_TRUE(fails_with([&] { cache.map(0, 2, std::array{0, 1}); }, {"3 pages"}));

  std::set<const std::byte*> planes;
  for (int index = 0; index < 4 * 9; ++index) {
    const int plane = index % 9;
    planes.insert(cache.layer(plane < 4 ? 0 : 1).plane(index / 18, index / 9 % 2, plane < 4 ? plane : plane - 4));
  }
  ASSERT_EQ(planes.size(), 36);
  EXPECT_EQ(*planes.rbegin() - *planes.begin(), 35 * plane_bytes(CacheFormat::kBf16));

  cache.free_page(2);
  cache.free_page(0);
  EXPECT_EQ(cache.pages_spanned(), 4);
  EXPECT_EQ(cache.take_page(), 0);
  cache.free_page(3);
  EXPECT_EQ(cache.pages_spanned(), 2);
  EXPECT_EQ(cache.free_pages(), 2);
  EXPECT_EQ(cache.take_page(), 2);
}

}  // namespace
}  // namespace sluice
