#include "platform/machine.h"

#include <mach/mach.h>
#include <malloc/malloc.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include "base/fail.h"
#include "platform/memory_nodes.h"

namespace sluice::platform {

// Only the performance cores, since a parallel loop would wait for its threads on the others.
int usable_cores(const std::filesystem::path& /*root*/) {
  int cores = 0;
  size_t bytes = sizeof cores;
  if (sysctlbyname("hw.perflevel0.logicalcpu", &cores, &bytes, nullptr, 0) == 0 && cores > 0) return cores;
  return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
}

// Free pages, and the file cache and purgeable memory, which the system gives up on demand.
uint64_t available_host_memory(const std::filesystem::path& /*root*/) {
  static const mach_port_t kHost = mach_host_self();
  vm_statistics64 pages{};
  mach_msg_type_number_t words = HOST_VM_INFO64_COUNT;
  if (host_statistics64(kHost, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &words) != KERN_SUCCESS) {
    fail("macOS does not say how much memory is free");
  }
  const uint64_t free = pages.free_count - pages.speculative_count;  // those are in the file cache's count too
  return (free + pages.external_page_count + pages.purgeable_count) * vm_kernel_page_size;
}

// Apple's allocator unmaps large blocks as they are freed.
void limit_kept_memory() {}

void return_freed_memory() { malloc_zone_pressure_relief(nullptr, 0); }

bool has_arm_dot_products() { return true; }

// A Mac has one memory node, and one size of page.
std::vector<int> usable_memory_nodes(const std::filesystem::path& /*root*/) { return {0}; }

void advise_large_array(std::span<std::byte> /*memory*/) {}

void fault_in(std::span<std::byte> /*memory*/) {}

MemoryNodes::MemoryNodes(const std::filesystem::path& /*root*/) {}

int MemoryNodes::of_this_thread() const { return 0; }

void MemoryNodes::spread(std::span<std::byte> /*memory*/) const {}

}  // namespace sluice::platform
