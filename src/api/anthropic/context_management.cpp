#include "api/anthropic/context_management.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "api/errors.h"
#include "api/prompt/truncation.h"

namespace sluice::api {
namespace {

// Anthropic's defaults.
constexpr int64_t kClearingTriggerTokens = 100'000;
constexpr int64_t kKeptToolUses = 3;
constexpr int64_t kKeptThinkingTurns = 1;
constexpr int64_t kSummaryTriggerTokens = 150'000;

constexpr std::string_view kClearedResult = "[This result was cleared to save room.]";

// From {"type": unit, "value": N}.
int64_t read_amount(const Field& amount, std::string_view unit, int64_t fallback, int64_t least = 0) {
  if (!amount) return fallback;
  if (const Field type = amount["type"]; type.string() != unit)
    type.refuse(fmt::format("must be {}, not {}", unit, in_quotes(type.string())));
  return amount["value"].integer64(least);
}

std::set<std::string> read_tool_names(const Field& list) {
  std::set<std::string> names;
  for (const Field& name : list.items()) names.insert(name.string());
  return names;
}

// A turn is all that the assistant writes between two messages of the user, however many tools it calls.
AppliedEdit clear_thinking(const Field& edit, text::Conversation& conversation, const text::Tokenizer& tokenizer) {
  AppliedEdit applied{.counted = "cleared_thinking_turns"};
  const Field keep = edit["keep"];
  if (keep.equals(R"("all")") || (keep.is_object() && keep["type"].string() == "all")) return applied;
  const int64_t kept = read_amount(keep, "thinking_turns", kKeptThinkingTurns, 1);
  int64_t turns = 0;
  bool counted = false;
  for (text::Message& message : conversation.messages | std::views::reverse) {
    if (message.role == text::Role::kUser) counted = false;
    if (!message.reasoning || message.reasoning->empty()) continue;
    if (!std::exchange(counted, true)) ++turns;
    if (turns > kept) applied.tokens += std::ssize(tokenizer.encode(std::exchange(*message.reasoning, {})));
  }
  applied.count = std::max<int64_t>(turns - kept, 0);
  return applied;
}

struct ToolUse {
  text::ToolCall* call;
  text::Message* result;
};

// Turns has put a result for each call right after its message.
std::vector<ToolUse> tool_uses_in(std::vector<text::Message>& messages) {
  std::vector<ToolUse> uses;
  for (size_t turn = 0; turn < messages.size(); ++turn) {
    size_t result = turn;
    for (text::ToolCall& call : messages[turn].tool_calls) uses.push_back({&call, &messages.at(++result)});
  }
  return uses;
}

AppliedEdit clear_tool_uses(const Field& edit, text::Conversation& conversation, const text::Tokenizer& tokenizer) {
  const Field trigger = edit["trigger"];
  const bool by_uses = trigger["type"].string_or_empty() == "tool_uses";
  const int64_t most = read_amount(trigger, by_uses ? "tool_uses" : "input_tokens", kClearingTriggerTokens);
  const int64_t kept = read_amount(edit["keep"], "tool_uses", kKeptToolUses);
  const int64_t least_tokens = read_amount(edit["clear_at_least"], "input_tokens", 0);
  const std::set<std::string> excluded = read_tool_names(edit["exclude_tools"]);
  const Field inputs = edit["clear_tool_inputs"];
  const std::set<std::string> named_inputs = inputs.is_list() ? read_tool_names(inputs) : std::set<std::string>();
  const bool all_inputs = !inputs.is_list() && inputs.flag();
  const auto clears_input = [&](const ToolUse& use) { return all_inputs || named_inputs.contains(use.call->name); };

  std::vector<ToolUse> uses = tool_uses_in(conversation.messages);
  if ((by_uses ? std::ssize(uses) : rough_tokens(conversation, tokenizer)) <= most) return {};
  std::erase_if(uses, [&](const ToolUse& use) { return excluded.contains(use.call->name); });
  uses.resize(std::max<int64_t>(std::ssize(uses) - kept, 0));

  const text::Message cleared{.content = {{std::string(kClearedResult)}}};
  int64_t tokens = -std::ssize(uses) * rough_tokens(cleared, tokenizer);
  for (const ToolUse& use : uses) {
    tokens += rough_tokens(*use.result, tokenizer);
    if (clears_input(use)) tokens += std::ssize(tokenizer.encode(use.call->arguments_json));
  }
  tokens = std::max<int64_t>(tokens, 0);
  if (tokens < least_tokens) return {};
  for (const ToolUse& use : uses) {
    use.result->content = cleared.content;
    if (clears_input(use)) use.call->arguments_json = "{}";
  }
  return {.counted = "cleared_tool_uses", .count = std::ssize(uses), .tokens = tokens};
}

}  // namespace

ManagedContext manage_context(const Field& body, text::Conversation& conversation, const text::Tokenizer& tokenizer) {
  ManagedContext managed;
  const Field management = body["context_management"];
  if (const Field compaction = body["compaction"]) {
    if (management) compaction.refuse("cannot be combined with context_management");
    if (compaction["type"].string() != "summarize") compaction["type"].refuse("must be summarize");
    managed.summary = SummaryRule{.instructions = std::string(compaction["instructions"].string_or_empty())};
  }
  if (!management) return managed;

  std::vector<AppliedEdit>& all_applied = managed.applied.emplace();
  std::set<std::string> seen;
  for (const Field& edit : management["edits"].items()) {
    const Field type = edit.object()["type"];
    if (!seen.insert(type.string()).second) type.refuse("repeats " + in_quotes(type.string()));
    AppliedEdit applied;
    if (type.string() == "clear_thinking_20251015") {
      applied = clear_thinking(edit, conversation, tokenizer);
    } else if (type.string() == "clear_tool_uses_20250919") {
      applied = clear_tool_uses(edit, conversation, tokenizer);
    } else if (type.string() == "compact_20260112") {
      SummaryRule rule{read_amount(edit["trigger"], "input_tokens", kSummaryTriggerTokens),
                       edit["pause_after_compaction"].flag(), std::string(edit["instructions"].string_or_empty())};
      // A reply that the client has begun would be lost in a summary.
      if (!conversation.continue_final_message) managed.summary = std::move(rule);
    } else {
      type.refuse_unsupported("this server has no edit of the type " + in_quotes(type.string()));
    }
    applied.type = type.string();
    if (applied.count > 0) all_applied.push_back(std::move(applied));
  }
  return managed;
}

}  // namespace sluice::api
