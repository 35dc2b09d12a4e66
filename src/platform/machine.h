#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace sluice::platform {

// What this process may use, within its container's limits. `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");
uint64_t available_host_memory(const std::filesystem::path& root = "/");

// glibc's allocator keeps what is freed, in an arena for each thread, so a server with dozens of threads would come to
// hold its largest request dozens of times over.
void limit_kept_memory();    // from now on
void return_freed_memory();  // gives the rest back to the system

// Whether an Arm processor has the instructions that add products of four bytes.
bool has_arm_dot_products();

// The NUMA nodes that this process may use. `root` is where /proc is found.
std::vector<int> usable_memory_nodes(const std::filesystem::path& root = "/");

// Asks for untouched, page-aligned memory to have huge pages, and to be spread evenly over those nodes so that threads
// on every socket read it through all the memory controllers. A policy of the user's own, such as numactl's, is kept.
// hwloc is not used for this one call: its static build needs libudev, and loads the system's X11 and OpenCL plugins.
void advise_large_array(std::span<std::byte> memory);

// Gives page-aligned memory its pages now, on every core, and changes no byte. A driver that pins untouched memory
// does that on one thread.
void fault_in(std::span<std::byte> memory);

}  // namespace sluice::platform
