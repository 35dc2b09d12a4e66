#pragma once

#include "api/field.h"
#include "text/conversation.h"

namespace sluice {

// From a chat request's `messages`, `tools`, `tool_choice` and `chat_template_kwargs`, and its thinking fields.
Conversation read_conversation(const Field& body);

// False for `tool_choice: "none"`.
bool allows_tool_calls(const Field& body);

}  // namespace sluice
