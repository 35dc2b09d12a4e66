#pragma once

// MiniMax's tool-call markup, where NS is marker::kNamespace:
//
//   block   = NS <tool_call> invoke+ NS </tool_call>
//   invoke  = NS <invoke name="NAME"> element* NS </invoke>
//   element = NS <KEY> (TEXT | element*) NS </KEY>
//
// It is not XML: nothing is escaped or trimmed, and only a tag that follows NS is a tag.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/call_arguments.h"
#include "text/reply_event.h"
#include "text/schema.h"

namespace sluice {

// Parts a reply's calls from its content. The content and the calls do not depend on how the text is cut up, and no
// text is an error.
class CallParser {
 public:
  explicit CallParser(ToolSchemas tools) : tools_(std::move(tools)) {}

  // `text` is whole characters. Both append to `events`.
  void push(std::string_view text, std::vector<ReplyEvent>& events);
  // Leaves a call that is still open unfinished.
  void finish(std::vector<ReplyEvent>& events);

  // Whether the next text may belong to a call.
  bool in_markup() const { return in_block_ || call_ || !pending_.empty(); }

 private:
  void read_text(std::string_view text, std::vector<ReplyEvent>& events);
  // `tag` is what stands between the angle brackets. False if it is only quoted in the content.
  bool read_tag(std::string_view tag, std::vector<ReplyEvent>& events);
  void end_call(std::vector<ReplyEvent>& events);

  ToolSchemas tools_;
  std::string pending_;  // a marker or tag that is not whole yet
  bool in_block_ = false;
  std::optional<CallArguments> call_;
  std::optional<std::string> space_;  // since the last tag outside a call; it is content only if more text follows
};

}  // namespace sluice
