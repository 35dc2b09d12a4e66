// What every back end's Device promises: copies between any two kinds of memory, and the order of queues and graphs.

#include <future>

#include "base/units.h"
#include "ops/support/checks.h"

namespace sluice::ops {
namespace {

std::vector<uint32_t> random_words(size_t count, uint64_t seed) {
  std::vector<uint32_t> words(count);
  Random random(seed);
  for (uint32_t& word : words) word = random.bits();
  return words;
}

class Devices : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped()) backend().reserve(kLeastOpLimits);
  }

  // By a kernel, as rows of 16 bytes.
  void copy_by_kernel(void* to, const void* from, int rows) {
    backend().copy_rows({{static_cast<const std::byte*>(from), rows, 16}, {static_cast<std::byte*>(to), rows, 16}});
  }
};

TEST_P(Devices, CopyLargeUnalignedRangesOfOrdinaryMemoryFromManyThreads) {
  constexpr size_t kBytes = 9 * kMiB + 5;
  std::vector<std::future<bool>> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) {
    threads.push_back(std::async(std::launch::async, [this, thread] {
      const std::vector<uint32_t> words = random_words(kBytes / 4 + 1, thread);
      const device::Buffer first = device().allocate(kBytes + 3);
      const device::Buffer second = device().allocate(kBytes + 1);
      std::vector<std::byte> back(kBytes);
      device().copy_now(first.get() + 3, words.data(), kBytes);
      device().copy_now(second.get() + 1, first.get() + 3, kBytes);
      device().copy_now(back.data(), second.get() + 1, kBytes);
      return std::memcmp(back.data(), words.data(), kBytes) == 0;
    }));
  }
  for (std::future<bool>& same : threads) EXPECT_TRUE(same.get());
}

TEST_P(Devices, KernelsReadPinnedMemoryThatStartsWithinAPage) {
  std::vector<uint32_t> words = random_words(8192, 1);
  const std::span part = std::span(words).subspan(260, 4000);
  const device::Pinning pinned = device().pin(std::as_writable_bytes(part));
  const device::DeviceArray<uint32_t> copy(device(), part.size());
  copy_by_kernel(copy.data(), pinned.on_device, 1000);
  EXPECT_TRUE(std::ranges::equal(download(copy), part));
}

TEST_P(Devices, ALaunchMayHaveMoreWorkgroupsThanOneDispatch) {
  constexpr int kRows = 70000;
  const std::vector<uint32_t> words = random_words(4 * kRows, 2);
  const device::DeviceArray<uint32_t> from = upload(words);
  const device::DeviceArray<uint32_t> to = upload(std::vector<uint32_t>(words.size()));
  copy_by_kernel(to.data(), from.data(), kRows);
  EXPECT_TRUE(download(to) == words);
}

// Small aligned copies and the others may take different ways.
TEST_P(Devices, AMirroredArrayCopiesJustItsRangeBothWays) {
  device::MirroredArray<uint8_t> array(device(), kMiB);
  const std::span host(array.host(), kMiB);
  for (const auto& [first, count] : {std::pair<size_t, size_t>{4, 4}, {8, 1028}, {1, 8}, {4, 7}, {4, kMiB - 8}}) {
    std::ranges::fill(host, 0);
    array.upload(0, kMiB);
    device().synchronize();
    Random random(count);
    for (uint8_t& byte : host) byte = 1 + random.below(255);
    std::vector<uint8_t> expected(kMiB);
    std::ranges::copy(host.subspan(first, count), &expected[first]);
    array.upload(first, count);
    EXPECT_TRUE(download(array.data(), kMiB) == expected) << count << " from " << first;
    device().copy_now(array.data(), host.data(), kMiB);
    std::ranges::fill(host, 0);
    array.download(first, count);
    device().synchronize();
    EXPECT_TRUE(std::ranges::equal(host, expected)) << count << " from " << first;
  }
}

TEST_P(Devices, EventsOrderOneQueueBehindAnother) {
  constexpr int kWords = 1 << 14;
  device::MirroredArray<uint32_t> input(device(), kWords);
  device::MirroredArray<uint32_t> output(device(), kWords);
  const std::unique_ptr<device::Queue> copies = device().open_queue();
  const std::unique_ptr<device::Event> event = device().create_event();
  event->wait();  // with no signal there is nothing to wait for
  for (int round = 0; round < 20; ++round) {
    const std::vector<uint32_t> words = random_words(kWords, round);
    std::ranges::copy(words, input.host());
    copies->copy(input.data(), input.host(), sizeof(uint32_t) * kWords);
    copies->signal(*event);
    device().await(*event);
    copy_by_kernel(output.data(), input.data(), kWords / 4);
    device().signal(*event);
    copies->await(*event);
    copies->copy(output.host(), output.data(), sizeof(uint32_t) * kWords);
    copies->signal(*event);
    event->wait();
    ASSERT_TRUE(std::equal(words.begin(), words.end(), output.host())) << "round " << round;
  }
}

TEST_P(Devices, AGraphRunsAfterEarlierWorkAndMayBeDroppedWhileItDoes) {
  device::MirroredArray<uint32_t> values(device(), 12);
  device::Graph graph = device().capture([&] {
    copy_by_kernel(values.data() + 8, values.data() + 4, 1);
    copy_by_kernel(values.data() + 4, values.data(), 1);
  });
  std::iota(values.host(), values.host() + 12, 0);
  values.upload(0, 12);
  graph();
  graph();
  graph = nullptr;
  values.download(0, 12);
  device().synchronize();
  EXPECT_EQ(std::vector(values.host(), values.host() + 12),
            (std::vector<uint32_t>{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3}));
}

TEST_P(Devices, MemoryMayBeFreedWhileWorkOnItIsQueued) {
  const std::vector<uint32_t> words = random_words(4096, 3);
  const device::DeviceArray<uint32_t> to(device(), words.size());
  copy_by_kernel(to.data(), upload(words).data(), 1024);
  const device::DeviceArray<uint32_t> in_its_place = upload(std::vector<uint32_t>(words.size()));
  EXPECT_TRUE(download(to) == words);
}

INSTANTIATE_TEST_SUITE_P(, Devices, testing::Values("cpu", "cuda", "hip", "vulkan"), backend_case_name);

}  // namespace
}  // namespace sluice::ops
