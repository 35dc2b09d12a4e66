#include "memory/arena_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "memory/borrowed_pages.h"

namespace sluice::memory {
namespace {

TEST(ArenaLayout, LendsExactlyTheSlotsThatPagesOrScratchOverlap) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    const auto below = [&](uint64_t bound) { return static_cast<int>(random() % bound); };
    const int fewest = 4 + below(20);
    const uint64_t slot = 16 * (20 + below(100));
    const ArenaLayout layout{.pages = below(30),
                             .page_bytes = 256 * uint64_t{1 + random() % 8},
                             .scratch_bytes = 256 * uint64_t{random() % 40},
                             .tiers = {fewest + below(60), fewest, 0, below(2) * (slot - 64)},
                             .layer_experts = 4,
                             .slot_bytes = slot};
    const int pages = below(layout.pages + 1);
    const uint64_t scratch = 256 * below(layout.scratch_bytes / 256 + 1);
    const uint64_t offset = layout.scratch_offset(scratch);
    EXPECT_GE(offset, layout.pages * layout.page_bytes);
    EXPECT_EQ(offset % 256, 0);

    const std::vector<bool> lent = layout.lent_slots(pages, scratch);
    for (int index = 0; index < layout.tiers.device_slots; ++index) {
      const uint64_t start = layout.bytes() - layout.tiers.device_bytes(index + 1, 4, slot);
      const uint64_t end = layout.bytes() - layout.tiers.device_bytes(index, 4, slot);
      const bool has_scratch = scratch > 0 && start < offset + scratch && offset < end;
      EXPECT_EQ(lent[index], has_scratch || start < pages * layout.page_bytes) << "slot " << index;
      EXPECT_FALSE(lent[index] && index < fewest);
    }
    EXPECT_EQ(std::ranges::count(layout.lent_slots(pages, layout.scratch_bytes), false),
              fewest + layout.spare_slots(pages));
  }
}

// Ten pages of 1,024 bytes, the planned scratch of 2,048, and four slots of 512 that are never lent.
TEST(ArenaLayout, ALargerScratchFitsOnlyInRoomThatNeitherPagesNorTheirDisplacedExpertsNeed) {
  const ArenaLayout layout{.pages = 10,
                           .page_bytes = 1024,
                           .scratch_bytes = 2048,
                           .tiers = {28, 4, 40},
                           .layer_experts = 4,
                           .slot_bytes = 512};
  EXPECT_TRUE(layout.has_room_for(2048, 10, 0));
  EXPECT_FALSE(layout.has_room_for(2304, 10, 0));
  EXPECT_TRUE(layout.has_room_for(5120, 7, 0));
  EXPECT_FALSE(layout.has_room_for(5120, 8, 0));
  EXPECT_TRUE(layout.has_room_for(5120, 5, 4));
  EXPECT_FALSE(layout.has_room_for(5120, 5, 5));
  EXPECT_TRUE(layout.has_room_for(12288, 0, 0));
  EXPECT_FALSE(layout.has_room_for(20480, 0, 0));
}

// A page is five ninths of a slot, as the release's is. The host's slots are in pieces of seven.
class Borrowing : public testing::Test {
 protected:
  const ArenaLayout layout_{
      .pages = 36, .page_bytes = 1280, .tiers = {28, 8, 40}, .layer_experts = 4, .slot_bytes = 2304};
  const device::Arena host_{*device::open_cpu_device(), std::vector(40, layout_.slot_bytes), 7 * layout_.slot_bytes};
  BorrowedPages pages_{layout_, host_};
};

TEST_F(Borrowing, PagesTakeNoMoreHostSlotsThanTheyLeaveOnTheDevice) {
  EXPECT_FALSE(pages_.find_free(36));
  EXPECT_TRUE(pages_.displaces_experts(1));
  std::vector<std::byte*> taken;
  for (const auto& [device_pages, borrowed] : {std::pair{27, 9}, {18, 17}, {0, 34}}) {
    while (const std::optional<int> page = pages_.find_free(device_pages)) {
      pages_.take(*page);
      taken.push_back(pages_.address(*page));
      std::fill_n(taken.back(), layout_.page_bytes, static_cast<std::byte>(*page));
    }
    EXPECT_EQ(pages_.pages_taken(), borrowed);
    EXPECT_EQ(std::ranges::count(pages_.lent_slots(), true), layout_.spare_slots(device_pages));
    EXPECT_TRUE(pages_.leaves_room_for(device_pages));
    EXPECT_FALSE(pages_.leaves_room_for(device_pages + 1));
  }
  for (size_t index = 1; index < taken.size(); ++index) {
    EXPECT_NE(taken[index - 1][layout_.page_bytes - 1], taken[index][0]) << "page " << index << " overlaps another";
  }
}

TEST_F(Borrowing, ASlotComesBackWithTheLastPageInIt) {
  for (const int page : {0, 1, 2}) pages_.take(page);
  const int64_t changes = pages_.changes();
  pages_.give_back(0);
  EXPECT_EQ(pages_.changes(), changes);
  pages_.give_back(1);
  EXPECT_GT(pages_.changes(), changes);
  const std::vector<bool> lent = pages_.lent_slots();
  EXPECT_EQ(std::vector(lent.begin(), lent.begin() + 3), (std::vector{false, true, false}));
  EXPECT_EQ(pages_.find_free(32), 0);
  EXPECT_FALSE(pages_.find_free(34));
}

}  // namespace
}  // namespace sluice::memory
