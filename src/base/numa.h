#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

namespace sluice {

// The memory nodes that this process may use. `root` is where /proc is found.
std::vector<int> usable_memory_nodes(const std::filesystem::path& root = "/");

// Asks for untouched, page-aligned memory to be spread evenly over those nodes, so that threads on every socket read it
// through all the memory controllers. It does nothing under a policy of the user's own, such as numactl's.
void interleave_over_nodes(std::span<std::byte> memory);

}  // namespace sluice
