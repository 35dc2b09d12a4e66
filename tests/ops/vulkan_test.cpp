// What only the Vulkan back end has: unified memory, submissions of bounded length, and its own faults.

#include "base/units.h"
#include "ops/support/checks.h"
#include "ops/vulkan/device.h"
#include "ops/vulkan/shader_code.h"
#include "support/errors.h"

namespace sluice::ops::vulkan {
namespace {

class Vulkan : public BackendTest {
 protected:
  Stream& stream() { return dynamic_cast<VulkanDevice&>(device()).stream(); }
};

TEST_P(Vulkan, TheHostReachesUnifiedMemoryWithoutTheGpu) {
  VulkanDevice unified(Gpu::current(), /*unified=*/true, /*graphs=*/true);
  const std::vector<int> numbers = counting(1000);
  const device::DeviceArray<int> array(unified, numbers);
  const Place place = locate(array.data() + 10, sizeof(int));
  ASSERT_NE(place.on_host, nullptr);
  EXPECT_EQ(*reinterpret_cast<const int*>(place.on_host), 10);

  const device::DeviceArray<int> copy(device(), numbers.size());
  backend().copy_rows({View<const int>{array.data(), 1, 1000}.bytes(), View<int>{copy.data(), 1, 1000}.bytes()});
  EXPECT_EQ(download(copy), numbers);
}

TEST_P(Vulkan, CostlyWorkIsSubmittedInPiecesInGraphsToo) {
  const auto work = [&] {
    for (int command = 0; command < 10; ++command)
      stream().dispatch(0.4 * kSubmissionCost, std::nullopt, [](vk::CommandBuffer) {});
  };
  for (const device::Graph& run : {device::Graph(work), device().capture(work)}) {
    const uint64_t before = stream().submissions();
    run();
    device().synchronize();
    EXPECT_EQ(stream().submissions() - before, 5);
  }
}

TEST(VulkanFootprint, OnlyWritesConflict) {
  std::array<std::byte, 64> memory{};
  const Footprint::Region all{memory.data(), 4, 16};
  const Footprint first({all.columns(0, 4)}, {all.columns(4, 4)});
  EXPECT_FALSE(first.conflicts_with({{all.columns(0, 4)}, {all.columns(8, 8)}}));
  EXPECT_TRUE(first.conflicts_with({{all.columns(7, 1)}, {}}));
  EXPECT_TRUE(first.conflicts_with({{}, {all.columns(7, 1)}}));
  EXPECT_TRUE(first.conflicts_with({{}, {all.slice(3, 1).columns(0, 1)}}));
}

TEST_P(Vulkan, BadMemoryIsRefusedByName) {
  const device::Buffer memory = device().allocate(64);
  std::array<std::byte, 128> on_host{};
  EXPECT_TRUE(fails_with([&] { device().copy_now(memory.get() + 1, on_host.data(), 64); }, {"leaves its allocation"}));
  EXPECT_TRUE(
      fails_with([&] { backend().copy_rows({{on_host.data(), 1, 16}, {memory.get(), 1, 16}}); }, {"not pinned"}));
  EXPECT_TRUE(
      fails_with([&] { device().allocate(device().info().largest_allocation + kMiB); }, {"at most", "at once"}));
}

TEST_P(Vulkan, AFailedCaptureLeavesTheQueueUsable) {
  EXPECT_TRUE(fails_with([&] { device().capture([&] { device().synchronize(); }); }, {"captured"}));
  EXPECT_EQ(download(upload(counting(5))), counting(5));
}

TEST_P(Vulkan, ALostGpuIsNamedAsSuch) {
  EXPECT_TRUE(fails_with([] { check(vk::Result::eErrorDeviceLost, "submit work"); }, {"GPU was lost", "submit work"}));
}

TEST_P(Vulkan, AutoTakesOnlyARealGpu) {
  std::string passed_over;
  const bool on_gpu = open_backend("auto", {}, &passed_over)->device().is_gpu();
  if (!Gpu::current().traits().is_software()) {
    EXPECT_TRUE(on_gpu);
  } else if (!on_gpu) {
    EXPECT_NE(passed_over.find("is not a GPU"), std::string::npos) << passed_over;
  } else {
    EXPECT_EQ(passed_over, "") << "only CUDA may have been taken";
  }
}

TEST(ShaderCode, EveryFmaAndNothingElseIsMarkedAsPrecise) {
  const std::vector<uint32_t> header{0x07230203, 0x10500, 0, 9, 0};
  const std::vector<uint32_t> decoration{3 << 16 | 71, 2, 0};
  const std::vector<uint32_t> fma_then_max{8 << 16 | 12, 1, 7, 3, 50, 4, 5, 6, 7 << 16 | 12, 1, 8, 3, 40, 50, 50};
  const auto joined = [](std::initializer_list<std::vector<uint32_t>> parts) {
    std::vector<uint32_t> words;
    for (const std::vector<uint32_t>& part : parts) words.insert(words.end(), part.begin(), part.end());
    return words;
  };
  EXPECT_EQ(with_precise_fmas(joined({header, decoration, fma_then_max})),
            joined({header, {3 << 16 | 71, 7, 42}, decoration, fma_then_max}));
}

INSTANTIATE_TEST_SUITE_P(, Vulkan, testing::Values("vulkan"), backend_case_name);

}  // namespace
}  // namespace sluice::ops::vulkan
