#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/prompt/tool_set.h"
#include "api/request/field.h"
#include "text/conversation.h"

namespace sluice::api {

// What a Messages request's `system`, `messages`, `tools` and `tool_choice` come to.
struct AnthropicHistory {
  std::vector<text::Message> messages;
  OfferedTools offered;
  std::optional<Field> effort;  // from the latest system message that has one
};

// A `summary` is read as a compaction block after the last message.
AnthropicHistory read_anthropic_history(const Field& body, const std::optional<std::string>& summary);

}  // namespace sluice::api
