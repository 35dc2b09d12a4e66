#pragma once

#include <cstdint>
#include <string>

namespace sluice {

inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

// For people: "512 B", "3.2 MiB", "231.3 GiB".
std::string format_bytes(uint64_t bytes);

}  // namespace sluice
