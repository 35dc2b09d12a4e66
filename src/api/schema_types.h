#pragma once

#include "api/field.h"

namespace sluice {

// Refuses a JSON Schema in which a `type` is more than a name, such as "string | number". A name that JSON Schema
// lacks, such as "int", passes: tools in the wild have those, and the agent that offers one cannot mend it.
void check_schema_types(const Field& schema);

}  // namespace sluice
