#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice {

// From the system, never from a request's seed.
uint64_t random_bits();

// The prefix and 32 random hexadecimal digits.
std::string random_id(std::string_view prefix);

}  // namespace sluice
