#pragma once

// From what a request means to the jobs that answer it. Nothing here knows a wire format.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "api/errors.h"
#include "api/generation.h"
#include "api/media_prompt.h"
#include "api/reply_options.h"
#include "text/conversation.h"

namespace sluice {

// A prompt leaves no room to reply. Agents shorten their history when they see their own API's wording for that; this
// has OpenAI's.
class ContextOverflow : public ApiError {
 public:
  ContextOverflow(int64_t prompt_tokens, int window, const std::string& field);

  int64_t prompt_tokens() const { return prompt_tokens_; }

 private:
  int64_t prompt_tokens_;
};

// What the model would read, with the server's defaults applied. Its size is the count of input tokens. No image or
// video is decoded.
MediaPrompt chat_prompt(Conversation conversation, const ServedModel& model);

// Each gives one job for each choice, and throws ContextOverflow or InvalidInput for `field`, the prompt's place in the
// request. With ToolChoice::kNone, the caller leaves the tools out of the conversation.
std::vector<Job> chat_jobs(Conversation conversation, const ReplyOptions& options, const ServedModel& model,
                           const std::string& field = "messages");
// For a conversation that the client has tokenized itself.
std::vector<Job> chat_jobs(std::vector<TokenId> prompt, const std::vector<Tool>& tools, const ReplyOptions& options,
                           const ServedModel& model, const std::string& field);
std::vector<Job> completion_jobs(std::vector<TokenId> prompt, const ReplyOptions& options, const ServedModel& model,
                                 const std::string& field);

}  // namespace sluice
