#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "text/conversation.h"

namespace sluice {

// Matches results to the calls of one assistant turn. Calls that share an id are answered in their order.
class OpenCalls {
 public:
  explicit OpenCalls(std::span<const ToolCall> calls = {}) {
    for (size_t index = 0; index < calls.size(); ++index) open_.emplace(calls[index].id, index);
  }

  // The index of the call that a result with this id answers, which is then no longer open.
  std::optional<size_t> answer(const std::string& id) {
    const auto [match, past] = open_.equal_range(id);
    return match == past ? std::nullopt : std::optional(open_.extract(match).mapped());
  }

  std::optional<size_t> any() const { return open_.empty() ? std::nullopt : std::optional(open_.begin()->second); }

 private:
  std::multimap<std::string, size_t> open_;
};

}  // namespace sluice
