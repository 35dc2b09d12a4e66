#include "api/turns.h"

#include <utility>

namespace sluice {

void append_block(std::string& text, std::string_view block) {
  if (!text.empty() && !block.empty() && !text.ends_with('\n') && !block.starts_with('\n')) text += '\n';
  text += block;
}

void Turns::add_message(Role role, std::string text) {
  if (text.empty() && role != Role::kUser) return;
  end_assistant_turn();
  messages_.push_back({.role = role, .content = {{std::move(text)}}});
}

void Turns::add_reasoning(std::string_view text) { append_block(*assistant_turn().reasoning, text); }

void Turns::add_reply_text(std::string text) { assistant_turn().content.push_back({std::move(text)}); }

void Turns::add_call(ToolCall call) { assistant_turn().tool_calls.push_back(std::move(call)); }

void Turns::add_result(const std::string& call_id, std::string text) {
  end_assistant_turn();
  const auto [match, past] = unanswered_.equal_range(call_id);
  if (match == past) {
    add_message(Role::kUser, "[The result of an earlier tool call:]\n" + text);
    return;
  }
  messages_[match->second].content = {{std::move(text)}};
  unanswered_.erase(match);
}

std::vector<Message> Turns::finish() && {
  end_assistant_turn();
  return std::move(messages_);
}

Message& Turns::assistant_turn() {
  if (!std::exchange(in_assistant_turn_, true)) {
    unanswered_.clear();
    messages_.push_back({.role = Role::kAssistant, .reasoning = ""});
  }
  return messages_.back();
}

void Turns::end_assistant_turn() {
  if (!std::exchange(in_assistant_turn_, false)) return;
  const size_t turn = messages_.size() - 1;
  for (size_t call = 0; call < messages_[turn].tool_calls.size(); ++call) {
    std::string id = messages_[turn].tool_calls[call].id;
    unanswered_.emplace(id, messages_.size());
    messages_.push_back(
        {.role = Role::kTool, .content = {{"[This call has no result.]"}}, .tool_call_id = std::move(id)});
  }
}

}  // namespace sluice
