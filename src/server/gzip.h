#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace sluice {

// Throws ApiError: a 400 if the data is damaged, and a 413 as soon as it unpacks to more than `most_bytes`.
// `on_growth` hears of each new size, and may throw.
std::string gunzip(std::string_view packed, size_t most_bytes, const std::function<void(size_t)>& on_growth);

}  // namespace sluice
