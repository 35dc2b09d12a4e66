#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "api/field.h"

namespace sluice {

inline std::vector<Field> items_of(const Field& list) {
  std::vector<Field> items;
  items.reserve(list.size());
  for (size_t index = 0; index < list.size(); ++index) items.push_back(list.item(index));
  return items;
}

inline std::string_view string_or_empty(const Field& field) { return field ? field.string() : std::string_view(); }

inline const std::string& read_name(const Field& field) {
  if (field.string().empty()) field.reject("must not be empty");
  return field.string();
}

}  // namespace sluice
