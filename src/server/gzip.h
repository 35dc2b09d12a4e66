#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace sluice {

// Throws ApiError: a 400 if the data is damaged, and a 413 as soon as it unpacks to more than `most_bytes`.
std::string gunzip(std::string_view packed, size_t most_bytes);

}  // namespace sluice
