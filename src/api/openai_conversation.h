#pragma once

#include "api/field.h"
#include "text/conversation.h"

namespace sluice {

// From a chat request's `messages`, `tools`, `tool_choice`, `reasoning_effort` and `chat_template_kwargs`.
Conversation read_conversation(const Field& body);

}  // namespace sluice
