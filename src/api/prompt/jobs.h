#pragma once

// From a Conversation and its ReplyOptions to the jobs that answer it. Nothing here knows a wire format, so the same
// history gives the same tokens, and the same prefix cache hits, whichever API it came through.
//
// Each function does the quick work at once and returns the rest as a Parsed: see api/endpoints.h. Media are decoded
// last, so that a request which will be refused anyway does not pay for them.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "api/errors.h"
#include "api/generation/generation.h"
#include "api/prompt/media_prompt.h"
#include "api/request/reply_options.h"
#include "text/conversation.h"

namespace sluice::api {

// A prompt leaves no room to reply. Agents shorten their history when they see their own API's wording for that; this
// has OpenAI's.
class ContextOverflow : public ApiError {
 public:
  ContextOverflow(int64_t prompt_tokens, int window, const std::string& field);

  int64_t prompt_tokens() const { return prompt_tokens_; }

 private:
  int64_t prompt_tokens_;
};

// What the model would read, with the server's defaults applied. No image or video is decoded.
Parsed<MediaPrompt> chat_prompt(text::Conversation conversation, const std::string& cache_salt,
                                const ServedModel& model);
// Its size. The tokens are freed at once, unless there are media to wait for.
Parsed<int64_t> count_tokens(text::Conversation conversation, const std::string& cache_salt, const ServedModel& model);

// One job for each choice.
using ParsedJobs = Parsed<std::vector<Job>>;

// Where turns may be dropped, a reply is given an eighth of the window, unless it asks for less.
inline constexpr int kWindowsPerReplyRoom = 8;

// What becomes of a conversation that leaves too little of the window for its reply.
enum class Overflow { kRefuse, kDropOldest };

// `field` is the prompt's place in the request, for errors. A ContextOverflow comes only from preparing.
ParsedJobs chat_jobs(text::Conversation conversation, ReplyOptions options, const ApiRequest& request,
                     std::string field = "messages", Overflow overflow = Overflow::kRefuse);
// For a conversation that the client has tokenized itself.
ParsedJobs chat_jobs(std::vector<TokenId> prompt, std::vector<text::Tool> tools, ReplyOptions options,
                     const ApiRequest& request, std::string field);

// For one of a completion's prompts. Throws ContextOverflow or InvalidInput.
engine::GenerationRequest generation_request(std::vector<TokenId> prompt, const ReplyOptions& options,
                                             const ServedModel& model, const std::string& field);
ParsedJobs completion_jobs(std::vector<engine::GenerationRequest> requests, ReplyOptions options,
                           const ServedModel& model);

}  // namespace sluice::api
