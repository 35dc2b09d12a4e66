#include "api/prompt/history.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <span>
#include <utility>

#include "api/errors.h"
#include "base/strings.h"

namespace sluice::api {
namespace {

// Only a message that is being continued may leave its reasoning open.
void part_reasoning(text::Message& message, bool may_be_open) {
  message.reasoning.emplace();
  std::vector<text::ContentPart>& content = message.content;
  const auto first_medium =
      std::ranges::find_if(content, [](const text::ContentPart& part) { return part.media != nullptr; });
  std::string lead;
  for (const text::ContentPart& part : std::span(content.begin(), first_medium)) lead += part.text;
  const auto keep = [&](std::string_view rest) {
    content.insert(content.erase(content.begin(), first_medium), text::ContentPart{std::string(rest)});
  };

  const std::string_view text = without_leading_space(lead);
  if (text.starts_with(kMarkerFrame.close)) return keep(text.substr(kMarkerFrame.close.size()));
  for (const ReasoningFrame& frame : {kMarkerFrame, kHostedFrame, ReasoningFrame{"<think>", "</think>"}}) {
    if (!text.starts_with(frame.open)) continue;
    const std::string_view rest = text.substr(frame.open.size());
    const size_t close = rest.find(frame.close);
    if (rest.find(trimmed(frame.close)) == std::string_view::npos ? !may_be_open : close == std::string_view::npos) {
      continue;
    }
    message.reasoning = rest.substr(0, close);
    return keep(close == std::string_view::npos ? "" : rest.substr(close + frame.close.size()));
  }
}

bool is_empty_reply(const text::Message& message) {
  return message.role == text::Role::kAssistant && message.text().empty() && message.reasoning->empty() &&
         message.tool_calls.empty();
}

bool is_instruction(const text::Message& message) {
  return message.role == text::Role::kSystem || message.role == text::Role::kDeveloper;
}

bool needs_line_break(std::string_view before, std::string_view after) {
  return !before.empty() && !after.empty() && !before.ends_with('\n') && !after.starts_with('\n');
}

}  // namespace

std::string_view medium_named_in(std::string_view kind) {
  for (const std::string_view known : {"file", "document", "audio", "video", "image"}) {
    if (kind.find(known) != std::string_view::npos) return known;
  }
  return {};
}

text::ContentPart note_for_unusable(std::string_view kind) {
  const std::string_view medium = medium_named_in(kind);
  return {fmt::format("[{} omitted: this server cannot show it to you]",
                      medium.empty() ? in_quotes(kind) : std::string(medium))};
}

void settle_history(text::Conversation& conversation) {
  std::vector<text::Message>& messages = conversation.messages;
  for (text::Message& message : messages) {
    if (message.role == text::Role::kAssistant && message.reasoning.value_or("").empty()) {
      part_reasoning(message, conversation.continue_final_message && &message == &messages.back());
    }
  }
  if (conversation.continue_final_message && !messages.empty() && is_empty_reply(messages.back())) {
    messages.pop_back();
    conversation.continue_final_message = false;
    conversation.add_generation_prompt = true;
  }
}

void add_instruction(std::vector<text::Message>& messages, std::string text) {
  const auto first = std::ranges::find_if(messages, [](const auto& one) { return one.role != text::Role::kRoot; });
  if (first != messages.end() && is_instruction(*first)) {
    first->content.push_back({'\n' + text});
  } else {
    messages.insert(first, {.role = text::Role::kSystem, .content = {{std::move(text)}}});
  }
}

void append_block(std::string& text, std::string_view block) {
  if (needs_line_break(text, block)) text += '\n';
  text += block;
}

void Blocks::add(Blocks more) {
  if (!empty() && !more.empty() && needs_line_break(parts_.back().text, more.parts_.front().text)) {
    // Beside a medium, the break goes into its text, which is shown only in its place.
    if (text::ContentPart& next = more.parts_.front(); next.media) {
      next.text.insert(0, 1, '\n');
    } else {
      parts_.back().text += '\n';
    }
  }
  std::ranges::move(more.parts_, std::back_inserter(parts_));
}

void Turns::add_message(text::Role role, Blocks content) {
  if (content.empty() && role != text::Role::kUser) return;
  end_assistant_turn();
  messages_.push_back({.role = role, .content = std::move(content).parts()});
}

void Turns::add_reasoning(std::string_view text) { append_block(*assistant_turn().reasoning, text); }

void Turns::add_reply_content(Blocks content) {
  std::ranges::move(std::move(content).parts(), std::back_inserter(assistant_turn().content));
}

void Turns::add_call(text::ToolCall call) { assistant_turn().tool_calls.push_back(std::move(call)); }

void Turns::add_result(const std::string& call_id, Blocks content) {
  end_assistant_turn();
  if (const std::optional<size_t> call = open_calls_.answer(call_id)) {
    messages_[first_result_ + *call].content = std::move(content).parts();
  } else {
    content.prefix("[The result of an earlier tool call:]\n");
    add_message(text::Role::kUser, std::move(content));
  }
}

void Turns::add_summary(std::string_view summary, std::string tools) {
  Blocks content(fmt::format("[Earlier turns were replaced by this summary, which you wrote:]\n{}", summary));
  content.add(std::move(tools));
  add_message(text::Role::kUser, std::move(content));
}

void Turns::drop_turns() {
  const auto dropped =
      std::ranges::remove_if(messages_.begin() + instructions_, messages_.end(), std::not_fn(is_instruction));
  messages_.erase(dropped.begin(), dropped.end());
  instructions_ = std::ssize(messages_);
  in_assistant_turn_ = false;
  open_calls_ = OpenCalls();
}

std::vector<text::Message> Turns::finish() && {
  end_assistant_turn();
  return std::move(messages_);
}

text::Message& Turns::assistant_turn() {
  if (!std::exchange(in_assistant_turn_, true)) {
    messages_.push_back({.role = text::Role::kAssistant, .reasoning = ""});
  }
  return messages_.back();
}

void Turns::end_assistant_turn() {
  if (!std::exchange(in_assistant_turn_, false)) return;
  const size_t turn = messages_.size() - 1;
  open_calls_ = OpenCalls(messages_[turn].tool_calls);
  first_result_ = turn + 1;
  for (size_t call = 0; call < messages_[turn].tool_calls.size(); ++call) {
    std::string id = messages_[turn].tool_calls[call].id;
    messages_.push_back(
        {.role = text::Role::kTool, .content = {{std::string(kNoResult)}}, .tool_call_id = std::move(id)});
  }
}

}  // namespace sluice::api
