#pragma once

// Writing JSON and server-sent events. This header is slow to compile: include it only from sources that write them.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <string>
#include <string_view>

#include "text/json/json.h"

namespace sluice::api {

// A token's text may be part of a character; such bytes become U+FFFD.
inline std::string to_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

inline std::string to_event(const Json& value) { return "data: " + to_text(value) + "\n\n"; }

// Reopens the text of an object that has some members already, up to the value of one more. `key` needs no escapes.
inline std::string& open_member(std::string& object, std::string_view key) {
  object.pop_back();
  return object.append(",\"").append(key).append("\":");
}

// Adds the whole member. `value` is JSON text.
inline void append_member(std::string& object, std::string_view key, std::string_view value) {
  object.reserve(object.size() + key.size() + value.size() + sizeof R"(,"":})");
  open_member(object, key).append(value).push_back('}');
}

inline Json null_if_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

inline Json with_type(std::string_view type, const Json& fields) {
  Json object = {{"type", type}};
  object.update(fields);
  return object;
}

// Messages and Responses name each server-sent event twice: on its `event:` line, and as its data's `type`.
inline std::string frame_typed_event(std::string_view type, std::string_view data) {
  return std::string("event: ").append(type).append("\ndata: ").append(data).append("\n\n");
}
inline std::string to_typed_event(std::string_view type, const Json& fields) {
  return frame_typed_event(type, to_text(with_type(type, fields)));
}

// From the system, never from a request's seed.
uint64_t random_bits();

// The prefix and 32 random hexadecimal digits.
std::string random_id(std::string_view prefix);

// Some clients send back only the opaque field of a piece of reasoning or of a compaction: Messages' `signature`, or
// Responses' `encrypted_content`. That must outlast a restart, so the field carries the text itself. A prefix tells it
// from another provider's.

inline constexpr std::string_view kCarriedPrefix = "sluice:";

inline std::string carry_text(std::string_view text) { return std::string(kCarriedPrefix).append(text); }

// Empty if another provider wrote the field.
inline std::string_view carried_text(std::string_view field) {
  return field.starts_with(kCarriedPrefix) ? field.substr(kCarriedPrefix.size()) : std::string_view();
}

}  // namespace sluice::api
