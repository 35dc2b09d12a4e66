#pragma once

// A reply's events as the `message`, or the `delta`s, of OpenAI's chat API.

#include <span>
#include <vector>

#include "api/fragments.h"
#include "text/json.h"
#include "text/reply_event.h"

namespace sluice {

// Leaves out a call that was cut off.
Json whole_message(std::span<const ReplyEvent> events);

// One reply's deltas. Each holds reasoning, or content, or a piece of one call.
class MessageDeltas {
 public:
  // `last` says that the reply ends with these events.
  std::vector<Json> push(std::span<const ReplyEvent> events, bool last);

 private:
  int call_ = -1;  // the index of the latest
  Fragments arguments_;
};

}  // namespace sluice
