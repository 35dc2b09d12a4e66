#pragma once

// A Messages request's `context_management` and `compaction`. The client keeps its whole history, and these shorten
// what the model reads of it.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/request/field.h"
#include "text/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::api {

struct AppliedEdit {
  std::string type;
  std::string counted;  // the name under which `count` is reported
  int64_t count = 0;
  int64_t tokens = 0;
};

// When and how the server is to write a summary.
struct SummaryRule {
  int64_t trigger_tokens = 0;
  bool pauses = true;
  std::string instructions;
};

struct ManagedContext {
  std::optional<std::vector<AppliedEdit>> applied;  // unset if the request has no `context_management`
  std::optional<SummaryRule> summary;
};

// Clears thinking and tool uses from the conversation, in the order of the edits.
ManagedContext manage_context(const Field& body, text::Conversation& conversation, const text::Tokenizer& tokenizer);

}  // namespace sluice::api
