#pragma once

#include <optional>

#include "api/field.h"
#include "api/served_model.h"
#include "text/reply_rules.h"

namespace sluice {

// From `response_format`, or from any of vLLM's and SGLang's fields for it. For chat and completions.
OutputFormat read_output_format(const Field& body);

// Sets the rules that only chat has: from `tool_choice`, `parallel_tool_calls`, `strict` and the thinking budgets.
void read_chat_rules(const Field& body, const ServedModel& model, ReplyRules& rules);

// For chat and Responses.
std::optional<int> read_thinking_budget(const Field& body, const ServedModel& model);

}  // namespace sluice
