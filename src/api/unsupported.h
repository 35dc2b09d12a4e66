#pragma once

// Fields that change a reply on other servers, and that Sluice does not implement yet. Ignoring one would give a reply
// that only looks right, so each is refused by name, unless its value asks for what happens anyway.

#include "api/field.h"

namespace sluice {

void refuse_unsupported_generation(const Field& body);    // on either generating route
void refuse_unsupported_conversation(const Field& body);  // wherever there are `messages`

}  // namespace sluice
