#pragma once

// Reads the requests of OpenAI's chat and completions routes, each once from top to bottom. Start at
// read_chat_request(); the helpers above it are in the order of its calls.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/generation/generation.h"
#include "api/openai/chat_message.h"
#include "api/request/field.h"
#include "api/request/reply_options.h"

namespace sluice::api {

inline constexpr int kMaxChoices = 128;
inline constexpr size_t kMaxReplies = 2048;  // in one request: prompts times choices
// In one request, with a prompt counted once for each choice.
inline constexpr int64_t kMaxPromptTokens = int64_t{1} << 26;

// How the client wants its replies written.
struct OutputOptions {
  Delivery delivery = Delivery::kWhole;
  bool final_usage = false;
  bool continuous_usage = false;
  bool token_ids = false;
  bool tokens_as_ids = false;
  bool lacks_search = false;    // the request asked for a hosted web search
  std::string id;               // the client's choice, if any
  std::optional<int> logprobs;  // how many alternatives
  std::optional<int> prompt_logprobs;
  std::vector<TokenId> own_stop_tokens;  // unlike the model's, these are reported as `stop_reason`
  std::string adapter_name;              // or empty
  std::optional<int> routed_experts_start;
};

struct ChatRequest {
  ReplyOptions options;
  OutputOptions output;
  ReasoningStyle style;
  CustomToolNames custom_tools;
  text::Conversation conversation;                // only its tools, with `input_ids`
  std::optional<std::vector<TokenId>> input_ids;  // the conversation, as the client has tokenized it
};

// The body's tree is gone when this returns, before the chat template needs its memory.
ChatRequest read_chat_request(const ApiRequest& request);

// All of a completion request but its prompts.
struct CompletionOptions {
  ReplyOptions options;
  OutputOptions output;
  bool echo = false;
};

CompletionOptions read_completion_options(const Field& body, const ApiRequest& request);
// The same for /inference/v1/generate, which has most of them in `sampling_params`.
CompletionOptions read_generate_options(const Field& body, const ApiRequest& request);

}  // namespace sluice::api
