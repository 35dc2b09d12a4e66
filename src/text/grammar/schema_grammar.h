#pragma once

#include "text/grammar/ebnf.h"
#include "text/json.h"

namespace sluice {

// Both add rules to `grammar`, and throw Error if the schema is malformed, too complex, or fitted by nothing.
// docs/structured-output.md says which keywords are enforced.

// For a value as JSON text.
std::string json_rule(const Json& schema, Ebnf& grammar);

// For an object as the elements of a tool call, which text/call_parser.h reads back as a value that fits.
std::string arguments_rule(const Json& schema, Ebnf& grammar);

}  // namespace sluice
