#pragma once

// On a host with several sockets, a core reads its own node's memory about twice as fast as another's. A lone missed
// expert is computed by every core, so it cannot live on one node. Weights are therefore striped over the nodes by
// address, and each thread first takes the work whose stripe is on the node where it is running. No worker is pinned.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace sluice::platform {

class MemoryNodes {
 public:
  static constexpr size_t kStripeBytes = size_t{2} << 20;  // a huge page
  static constexpr int kMost = 16;

  // The NUMA nodes on which this process may both run and allocate. `root` is where /proc and /sys are found.
  explicit MemoryNodes(const std::filesystem::path& root);
  static const MemoryNodes& of_this_host() {
    static const MemoryNodes kNodes("/");
    return kNodes;
  }

  // Nodes are numbered from 0 here. The count is 1 if the user has set a policy, as numactl does, or past kMost.
  int count() const { return count_; }
  int of_this_thread() const;
  int of_address(const void* address) const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(address) / kStripeBytes % count_);
  }

  // Puts each stripe of untouched memory on its node, by writing a zero to each page from there. That needs no
  // privilege, and a node that is full only costs speed. With one node it does nothing.
  void spread(std::span<std::byte> memory) const;

 private:
  int count_ = 1;
  std::vector<int> node_of_core_;  // -1 for a core that may not be used
};

}  // namespace sluice::platform
