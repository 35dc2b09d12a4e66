#pragma once

// Messages and Responses both send a history as a flat run of pieces, and agents send all of it again on every turn. To
// refuse one piece would end the conversation for good, so what does not fit is mended, and the model is told.

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/conversation.h"

namespace sluice {

// Adds a block to a text, on a line of its own.
void append_block(std::string& text, std::string_view block);

// Gathers the pieces into turns.
class Turns {
 public:
  // A system or user message. An empty system message is dropped, since templates print their default text for one.
  void add_message(Role role, std::string text);

  // A run of these makes one assistant turn.
  void add_reasoning(std::string_view text);
  void add_reply_text(std::string text);
  void add_call(ToolCall call);

  // Goes right after the latest assistant turn, in the order of its calls: templates show no ids. A result that answers
  // none of them becomes a user message, and a call that is never answered gets a note for a result.
  void add_result(const std::string& call_id, std::string text);

  std::vector<Message> finish() &&;

 private:
  Message& assistant_turn();
  void end_assistant_turn();

  std::vector<Message> messages_;
  bool in_assistant_turn_ = false;
  std::multimap<std::string, size_t> unanswered_;  // a call's id, and the message that is kept for its result
};

}  // namespace sluice
