#include "platform/machine.h"

#include <linux/mempolicy.h>
#include <malloc.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "base/numeric.h"
#include "base/thread_pool.h"
#include "platform/memory_nodes.h"

namespace sluice::platform {
namespace {

namespace fs = std::filesystem;

// Empty where the file is missing or says "max".
std::optional<int64_t> read_number(const fs::path& file) {
  int64_t value = 0;
  if (std::ifstream(file) >> value) return value;
  return std::nullopt;
}

// The number that follows `key` at the start of a line.
std::optional<int64_t> read_field(const fs::path& file, std::string_view key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    std::istringstream words(line);
    std::string name;
    int64_t value = 0;
    if (words >> name >> value && name == key) return value;
  }
  return std::nullopt;
}

// This process's cgroup (version 2) and its ancestors, any of which may set a limit.
std::vector<fs::path> cgroup_folders(const fs::path& root) {
  std::vector<fs::path> folders{root / "sys/fs/cgroup"};
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const fs::path& part : fs::path(line.substr(4))) folders.push_back(folders.back() / part);
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* inactive_cache;
  const char* active_cache;
};

std::optional<int64_t> memory_left(const fs::path& folder, const MemoryFiles& files) {
  const auto limit = read_number(folder / files.limit);
  if (!limit) return std::nullopt;
  const fs::path stat = folder / "memory.stat";
  const int64_t reclaimable =
      read_field(stat, files.inactive_cache).value_or(0) + read_field(stat, files.active_cache).value_or(0);
  const int64_t held = std::max<int64_t>(read_number(folder / files.usage).value_or(0) - reclaimable, 0);
  return std::max<int64_t>(*limit - held, 0);
}

constexpr int kMaxNodes = 1024;
constexpr int kWordBits = 64;

bool has_default_policy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode == MPOL_DEFAULT;
}

// Such as 0-1,4. Cores are listed likewise.
static_assert(kMaxNodes == CPU_SETSIZE);
std::vector<int> read_node_list(std::istream& words) {
  std::vector<int> nodes;
  for (int first = 0; words >> first; words.ignore()) {
    int last = first;
    if (words.peek() == '-') words.ignore() >> last;
    for (int node = first; node <= last && node < kMaxNodes; ++node) nodes.push_back(node);
  }
  return nodes;
}

}  // namespace

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : get_nprocs();
  const auto apply_quota = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  };
  for (const fs::path& folder : cgroup_folders(root)) {
    int64_t quota = 0;
    int64_t period = 0;
    if (std::ifstream(folder / "cpu.max") >> quota >> period) apply_quota(quota, period);
  }
  const fs::path version1 = root / "sys/fs/cgroup/cpu";
  apply_quota(read_number(version1 / "cpu.cfs_quota_us").value_or(0),
              read_number(version1 / "cpu.cfs_period_us").value_or(0));
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

uint64_t available_host_memory(const fs::path& root) {
  const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
  constexpr MemoryFiles kVersion2{"memory.max", "memory.current", "inactive_file", "active_file"};
  constexpr MemoryFiles kVersion1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file",
                                  "total_active_file"};
  for (const fs::path& folder : cgroup_folders(root)) {
    bytes = std::min(bytes, memory_left(folder, kVersion2).value_or(bytes));
  }
  return std::min(bytes, memory_left(root / "sys/fs/cgroup/memory", kVersion1).value_or(bytes));
}

// Left alone, both thresholds grow to 32 MiB and more, and malloc_trim() does not reach the free end of a thread's
// arena.
void limit_kept_memory() {
  constexpr int kKeptBytes = 1 << 20;
  mallopt(M_MMAP_THRESHOLD, kKeptBytes);
  mallopt(M_TRIM_THRESHOLD, kKeptBytes);
}

void return_freed_memory() { malloc_trim(0); }

bool has_arm_dot_products() {
#ifdef HWCAP_ASIMDDP
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

std::vector<int> usable_memory_nodes(const std::filesystem::path& root) {
  std::vector<int> nodes;
  std::ifstream status(root / "proc/self/status");
  for (std::string line; std::getline(status, line);) {
    std::istringstream words(line);
    if (std::string key; words >> key && key == "Mems_allowed_list:") nodes = read_node_list(words);
  }
  // A node with no cores is slower memory, or on Grace Hopper the GPU's own.
  std::ifstream list(root / "sys/devices/system/node/has_cpu");
  if (const std::vector<int> with_cores = read_node_list(list); !with_cores.empty()) {
    std::erase_if(nodes, [&](int node) { return !std::ranges::binary_search(with_cores, node); });
  }
  return nodes;
}

// Linux before 5.14 refuses the advice, which costs only time.
void fault_in(std::span<std::byte> memory) {
  constexpr size_t kPieceBytes = size_t{64} << 20;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const auto pieces = static_cast<int>(ceil_div(memory.size(), kPieceBytes));
  ThreadPool(std::clamp(pieces, 1, usable_cores())).for_each(pieces, [&](int64_t piece, int /*thread*/) {
    const std::span rest = memory.subspan(piece * kPieceBytes);
    madvise(rest.data(), std::min(rest.size(), kPieceBytes), kPopulateWrite);
  });
}

void advise_large_array(std::span<std::byte> memory) {
  madvise(memory.data(), memory.size(), MADV_HUGEPAGE);
  static const std::vector<int> kNodes = usable_memory_nodes();
  if (kNodes.size() < 2 || !has_default_policy()) return;
  std::array<uint64_t, kMaxNodes / kWordBits> mask{};
  for (const int node : kNodes) mask[node / kWordBits] |= uint64_t{1} << (node % kWordBits);
  // A refusal, which containers often give, costs only speed.
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_INTERLEAVE, mask.data(), kMaxNodes + 1, 0);
}

MemoryNodes::MemoryNodes(const fs::path& root) : node_of_core_(CPU_SETSIZE, -1) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  // A container may forbid the question, and then no policy could have been set.
  if (int mode = MPOL_DEFAULT; syscall(SYS_get_mempolicy, &mode, nullptr, 0, nullptr, 0) == 0 && mode != MPOL_DEFAULT)
    return;
  const std::vector<int> nodes = usable_memory_nodes(root);
  if (std::ssize(nodes) > kMost) return;
  for (size_t index = 0; index < nodes.size(); ++index) {
    std::ifstream list(root / "sys/devices/system/node" / ("node" + std::to_string(nodes[index])) / "cpulist");
    std::vector<int> cores = read_node_list(list);
    std::erase_if(cores, [&](int core) { return !CPU_ISSET(core, &allowed); });
    if (cores.empty()) return;  // the weights may need its memory, so they stay interleaved
    for (const int core : cores) node_of_core_[core] = static_cast<int>(index);
  }
  count_ = std::max(static_cast<int>(nodes.size()), 1);
}

int MemoryNodes::of_this_thread() const {
  const int core = count_ > 1 ? sched_getcpu() : -1;
  return core >= 0 && core < CPU_SETSIZE ? std::max(node_of_core_[core], 0) : 0;
}

void MemoryNodes::spread(std::span<std::byte> memory) const {
  constexpr int kWritersPerNode = 8;
  if (count_ == 1 || reinterpret_cast<uintptr_t>(memory.data()) % kStripeBytes != 0) return;
  // In place of advise_large_array()'s policy. Unlike the default, this also keeps the system from moving the pages.
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_LOCAL, nullptr, 0, 0);
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const int writers = count_ * kWritersPerNode;
  ThreadPool(writers).for_each(writers, [&](int64_t writer, int /*thread*/) {
    // Every stripe of this writer is on the node of its first.
    const size_t first = writer * kStripeBytes;
    if (first >= memory.size()) return;
    cpu_set_t before;
    cpu_set_t cores{};
    for (int core = 0; core < CPU_SETSIZE; ++core) {
      if (node_of_core_[core] == of_address(&memory[first])) CPU_SET(core, &cores);
    }
    const bool moved =
        sched_getaffinity(0, sizeof before, &before) == 0 && sched_setaffinity(0, sizeof cores, &cores) == 0;
    for (size_t stripe = first; stripe < memory.size(); stripe += writers * kStripeBytes) {
      for (size_t at = stripe; at < std::min(stripe + kStripeBytes, memory.size()); at += page_bytes) memory[at] = {};
    }
    if (moved) sched_setaffinity(0, sizeof before, &before);
  });
}

}  // namespace sluice::platform
