#pragma once

// What every API does to a conversation's past, so that it reads as the model wrote it and nothing in it is a dead end.

#include <cstddef>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/conversation.h"

namespace sluice::api {

// How reasoning is set off where it travels inside the content.
struct ReasoningFrame {
  std::string_view open, close;
};
inline constexpr ReasoningFrame kHostedFrame{"<think>\n", "\n</think>\n"};  // as MiniMax's hosted API writes it
inline constexpr ReasoningFrame kMarkerFrame{"<mm:think>", "</mm:think>"};

// Stands in for a block that the model cannot be shown, so that it knows of the gap. `kind` is the block's type as the
// client spelled it, such as "image_url" or "document".
text::ContentPart note_for_unusable(std::string_view kind);
// "image" for "image_url", and so on. Empty if `kind` names no medium or file.
std::string_view medium_named_in(std::string_view kind);

inline constexpr std::string_view kNoResult = "[This call has no result.]";

// - Moves reasoning that leads an assistant's content out of it. A closing marker later in the content stays text.
// - Drops a final message that is to be continued but is empty, and asks for a new reply instead.
// chat_prompt() and chat_jobs() call it.
void settle_history(text::Conversation& conversation);

// Adds a text to the instructions that open a conversation, so that the model reads it at the same place in each turn.
void add_instruction(std::vector<text::Message>& messages, std::string text);

// Matches results to the calls of one assistant turn. Calls that share an id are answered in their order.
class OpenCalls {
 public:
  explicit OpenCalls(std::span<const text::ToolCall> calls = {}) {
    for (size_t index = 0; index < calls.size(); ++index) open_.emplace(calls[index].id, index);
  }

  // The index of the call that a result with this id answers, which is then no longer open.
  std::optional<size_t> answer(const std::string& id) {
    const auto [match, past] = open_.equal_range(id);
    return match == past ? std::nullopt : std::optional(open_.extract(match).mapped());
  }

 private:
  std::multimap<std::string, size_t> open_;
};

// Adds a block to a text, on a line of its own.
void append_block(std::string& text, std::string_view block);

// The blocks of one message. Each text starts on a new line; an image or a video has brackets, and needs none.
class Blocks {
 public:
  Blocks() = default;
  Blocks(std::string text) : Blocks(text::ContentPart{std::move(text)}) {}
  Blocks(text::ContentPart part) {
    if (!part.text.empty()) parts_.push_back(std::move(part));
  }

  void add(Blocks more);
  void prefix(std::string text) { parts_.insert(parts_.begin(), text::ContentPart{std::move(text)}); }
  bool empty() const { return parts_.empty(); }
  std::vector<text::ContentPart> parts() && { return std::move(parts_); }

 private:
  std::vector<text::ContentPart> parts_;  // none has an empty text
};

// Gathers a history into turns. Messages and Responses both send it as a flat run of pieces, all of it again with every
// request. To refuse one piece would end the conversation for good, so what does not fit is mended, and the model is
// told.
class Turns {
 public:
  // A system or user message. An empty system message is dropped, since templates print their default text for one.
  void add_message(text::Role role, Blocks content);

  // A run of these makes one assistant turn.
  void add_reasoning(std::string_view text);
  void add_reply_content(Blocks content);
  void add_call(text::ToolCall call);

  // Goes right after the latest assistant turn, in the order of its calls: templates show no ids. A result that answers
  // none of them becomes a user message, and a call that is never answered gets a note for a result.
  void add_result(const std::string& call_id, Blocks content);

  // A user message with the model's summary of earlier turns. `tools` are the definitions that those turns had.
  void add_summary(std::string_view summary, std::string tools = {});
  // Forgets all but the instructions, for a summary that takes the turns' place.
  void drop_turns();

  std::vector<text::Message> finish() &&;

 private:
  text::Message& assistant_turn();
  void end_assistant_turn();

  std::vector<text::Message> messages_;
  ptrdiff_t instructions_ = 0;  // the first messages, which drop_turns() has kept
  bool in_assistant_turn_ = false;
  OpenCalls open_calls_;     // of the latest assistant turn
  size_t first_result_ = 0;  // a message is kept for each of its calls, from here on
};

}  // namespace sluice::api
