#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "text/call_parser.h"
#include "text/reply_event.h"
#include "text/stop_pattern.h"
#include "text/stop_strings.h"
#include "text/tokenizer.h"
#include "text/utf8.h"

namespace sluice {

// What a chat reply may do with tools.
struct ToolUse {
  ToolSchemas schemas;
  bool allowed = true;  // if not, a call that the model makes anyway is dropped
};

struct TextOptions {
  StopPatterns stop_patterns;
  bool keep_stop = false;     // the text that stopped the reply stays in it
  bool skip_special = false;  // special tokens have no text, except in tool calls, whose tags some of them are
};

// Turns one reply's tokens into events. It takes a token at a time, so the result cannot depend on how the engine
// grouped them into steps. The end-of-turn token has no text; every other token is printed, special or not.
// The tokenizer must outlive the parser.
class ReplyParser {
 public:
  // Parts reasoning, content and tool calls. Stop strings are looked for in the content only.
  static ReplyParser for_chat(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                              std::vector<std::string> stop_strings, ToolUse tools = {}, TextOptions options = {});
  // Everything is content, markers included.
  static ReplyParser for_completion(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                                    TextOptions options = {});

  // For a prompt that ends part of the way through the reasoning or the content. Call it before any push().
  void resume_in(ReplyEvent::Kind kind) {
    state_ = kind == ReplyEvent::Kind::kReasoning ? State::kReasoning : State::kContent;
  }

  // Both append to `events`, extending the last event if it is of the same kind. After a stop string they do nothing.
  void push(TokenId token, std::vector<ReplyEvent>& events);
  // Call once the reply has ended, for whatever reason: releases the text that was held back.
  void finish(std::vector<ReplyEvent>& events);

  // Set by the push() or finish() that completes a stop string; the caller then cancels the request.
  const std::optional<std::string>& stop_string() const {
    return stops_.found() ? stops_.found() : options_.stop_patterns.found();
  }
  // The tokens so far that hold some of the reasoning's text. Markers do not count. Final after finish().
  int reasoning_tokens() const { return reasoning_tokens_; }
  // Whether a whole call has been reported.
  bool called_tools() const { return called_tools_; }

 private:
  enum class State {
    kUndecided,    // the reply may open with either marker
    kAfterOpener,  // the prompt ended with a marker, which the reply may repeat
    kAfterCloser,
    kReasoning,
    kContent,
  };

  ReplyParser(const Tokenizer& tokenizer, State state, std::vector<std::string> stop_strings, TextOptions options);

  bool is_skipped(TokenId token) const;

  // Each takes from `pending_` what it can be sure of, and may move on to a later state.
  void advance(bool at_end, std::vector<ReplyEvent>& events);
  void read_opening(bool at_end);
  void read_reasoning(bool at_end, std::vector<ReplyEvent>& events);
  void read_content(bool at_end, std::vector<ReplyEvent>& events);
  void pass_on(ReplyEvent event, std::vector<ReplyEvent>& events);
  void release_content(std::vector<ReplyEvent>& events);
  void drop_pending(size_t count);

  const Tokenizer* tokenizer_;
  std::optional<TokenId> end_of_turn_;
  State state_;
  std::string pending_;               // bytes whose meaning is not yet known
  std::vector<int> pending_sources_;  // for each of them, the position of its token in the reply
  size_t searched_ = 0;               // the reasoning's closer does not start before this, in `pending_`
  int position_ = 0;
  int last_reasoning_position_ = -1;
  int reasoning_tokens_ = 0;
  Utf8Stream characters_;
  TextOptions options_;
  StopStrings stops_;
  std::optional<CallParser> calls_;  // none for a completion
  bool calls_allowed_ = true;
  bool called_tools_ = false;
};

}  // namespace sluice
