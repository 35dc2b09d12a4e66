#pragma once

#include <fmt/format.h>

#include <utility>

#include "base/error.h"

namespace sluice {

// Kept apart from error.h because nvcc cannot compile fmt.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace sluice
