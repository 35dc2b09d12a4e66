#pragma once

#include <string>
#include <string_view>

#include "api/wire.h"

namespace sluice {

inline Json with_type(std::string_view type, const Json& fields) {
  Json object = {{"type", type}};
  object.update(fields);
  return object;
}

// Messages and Responses name each server-sent event twice: on its `event:` line, and as its data's `type`.
inline std::string to_typed_event(std::string_view type, const Json& fields) {
  return std::string("event: ").append(type).append("\n").append(to_event(with_type(type, fields)));
}

}  // namespace sluice
