#include "api/schema_types.h"

#include "api/errors.h"

namespace sluice {
namespace {

void check_name(const Field& type) {
  if (type.is_string() && type.string().find_first_of(" |,") != std::string::npos) {
    type.reject("must be one type's name, or a list of names, not " + in_quotes(type.string()));
  }
}

// For keywords that take either one value or a list of them.
void check_each(const Field& field, void (*check)(const Field&)) {
  if (!field.is_list()) return check(field);
  for (size_t index = 0; index < field.size(); ++index) check(field.item(index));
}

}  // namespace

void check_schema_types(const Field& schema) {
  if (!schema.is_object()) return;
  check_each(schema["type"], check_name);
  for (const char* key : {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}) {
    check_each(schema[key], check_schema_types);
  }
  for (const char* key : {"properties", "patternProperties", "$defs", "definitions"}) {
    const Field named = schema[key];
    if (!named.is_object()) continue;
    for (const Field& member : named.members()) check_schema_types(member);
  }
}

}  // namespace sluice
