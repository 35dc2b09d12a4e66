#pragma once

#include <cstdint>
#include <filesystem>

namespace sluice {

// What this process may use, within its container's limits. `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");
uint64_t available_host_memory(const std::filesystem::path& root = "/");

}  // namespace sluice
