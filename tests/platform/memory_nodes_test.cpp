#include "platform/memory_nodes.h"

#include <gtest/gtest.h>

#ifdef __linux__
#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>

#include "support/files.h"

namespace sluice::platform {
namespace {

std::vector<int> allowed_cores() {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) cores.push_back(core);
  }
  return cores;
}

// A host whose nodes 0 and 2 have one core each.
MemoryNodes two_nodes(int first_core, int second_core) {
  const TempFolder root;
  write_bytes(root.path() / "proc/self/status", "Mems_allowed_list:\t0,2\n");
  write_bytes(root.path() / "sys/devices/system/node/node0/cpulist", std::to_string(first_core) + "\n");
  write_bytes(root.path() / "sys/devices/system/node/node2/cpulist", std::to_string(second_core) + "\n");
  return MemoryNodes(root.path());
}

TEST(MemoryNodes, AThreadBelongsToTheNodeOfItsCore) {
  const std::vector<int> cores = allowed_cores();
  if (cores.size() < 2) GTEST_SKIP() << "it takes two cores";
  const MemoryNodes nodes = two_nodes(cores[1], cores[0]);
  ASSERT_EQ(nodes.count(), 2);
  for (const int index : {0, 1}) {
    std::thread([&] {
      cpu_set_t one{};
      CPU_SET(cores[index], &one);
      ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
      EXPECT_EQ(nodes.of_this_thread(), 1 - index);
    }).join();
  }
}

TEST(MemoryNodes, ANodeWithNoUsableCoreLeavesMemoryInterleaved) {
  EXPECT_EQ(two_nodes(allowed_cores().front(), CPU_SETSIZE - 1).count(), 1);
}

TEST(MemoryNodes, SpreadingWritesToEveryPageAndLeavesTheCallerFree) {
  const std::vector<int> cores = allowed_cores();
  if (cores.size() < 2) GTEST_SKIP() << "it takes two cores";
  constexpr size_t kStripe = MemoryNodes::kStripeBytes;
  const std::unique_ptr<void, void (*)(void*)> owned(std::aligned_alloc(kStripe, 20 * kStripe), std::free);
  const std::span all(static_cast<std::byte*>(owned.get()), 20 * kStripe);
  std::ranges::fill(all, std::byte{1});
  const MemoryNodes nodes = two_nodes(cores[0], cores[1]);
  nodes.spread(all.first(19 * kStripe + 1));
  EXPECT_EQ(std::ranges::count(all, std::byte{0}), 19 * kStripe / sysconf(_SC_PAGESIZE) + 1);
  EXPECT_NE(nodes.of_address(&all[kStripe - 1]), nodes.of_address(&all[kStripe]));
  EXPECT_EQ(allowed_cores(), cores);
}

}  // namespace
}  // namespace sluice::platform
#endif
