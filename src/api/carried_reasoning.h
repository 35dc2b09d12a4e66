#pragma once

// Some clients send back only the opaque field of a piece of reasoning: Messages' `signature`, or Responses'
// `encrypted_content`. The model needs its reasoning in the history, and the server keeps nothing, so the field carries
// the text itself. A prefix tells it from another provider's.

#include <string>
#include <string_view>

namespace sluice {

inline constexpr std::string_view kCarriedPrefix = "sluice:";

inline std::string carry_reasoning(std::string_view text) { return std::string(kCarriedPrefix).append(text); }

// Empty if another provider wrote the field.
inline std::string_view carried_reasoning(std::string_view field) {
  return field.starts_with(kCarriedPrefix) ? field.substr(kCarriedPrefix.size()) : std::string_view();
}

}  // namespace sluice
