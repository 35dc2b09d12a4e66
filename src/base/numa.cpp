#include "base/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace sluice {
namespace {

constexpr int kMaxNodes = 1024;
constexpr int kWordBits = 64;

bool has_default_policy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode == MPOL_DEFAULT;
}

}  // namespace

std::vector<int> usable_memory_nodes(const std::filesystem::path& root) {
  std::vector<int> nodes;
  std::ifstream status(root / "proc/self/status");
  for (std::string line; std::getline(status, line);) {
    std::istringstream words(line);
    std::string key;
    if (!(words >> key) || key != "Mems_allowed_list:") continue;
    // Such as 0-1,4.
    for (int first = 0; words >> first; words.ignore()) {
      int last = first;
      if (words.peek() == '-') words.ignore() >> last;
      for (int node = first; node <= last && node < kMaxNodes; ++node) nodes.push_back(node);
    }
  }
  return nodes;
}

void interleave_over_nodes(std::span<std::byte> memory) {
  static const std::vector<int> kNodes = usable_memory_nodes();
  if (kNodes.size() < 2 || !has_default_policy()) return;
  std::array<uint64_t, kMaxNodes / kWordBits> mask{};
  for (const int node : kNodes) mask[node / kWordBits] |= uint64_t{1} << (node % kWordBits);
  // A refusal, which containers often give, costs only speed.
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_INTERLEAVE, mask.data(), kMaxNodes + 1, 0);
}

}  // namespace sluice
