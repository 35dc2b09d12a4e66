#pragma once

// To compact a conversation, the model is asked for a summary in one more turn, so all that came before is read from
// the prefix cache. A request may leave the moment to the server, and then gets the summary and a reply in one answer.
// For that reply the request is read again with the summary at its end, which is how the client will send it next.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/generation/reply_blocks.h"
#include "api/prompt/jobs.h"

namespace sluice::api {

// Turns a request for a reply into one for a summary. `instructions` replace Sluice's own, unless they are blank.
void ask_for_summary(text::Conversation& conversation, ReplyOptions& options, int window,
                     std::string_view instructions = {});
// The text of a reply to that. Throws a 500 if it is blank or cut off, since a client drops its history for it.
std::string summary_in(std::span<const ReplyBlock> blocks, bool cut_off);

struct Compaction {
  int64_t trigger_tokens = INT64_MAX;  // a longer prompt is compacted, as is one that nearly fills the window
  bool pauses = false;                 // the answer ends with the summary
  // Reads the request again: for the job that writes a summary, or for the reply that follows this one.
  std::function<ParsedJobs(const ApiRequest&, const std::optional<std::string>& summary)> read_again;
};

// As generate() of the prepared jobs, but with a summary first if `compaction` calls for one. Call it while parsing.
ParsedRequest generate_compacting(const ApiRequest& request, ParsedJobs parsed, Compaction compaction,
                                  std::shared_ptr<ReplyFormat> format, Delivery delivery);

}  // namespace sluice::api
