#pragma once

// The request fields that OpenAI's chat and completions routes share.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "api/field.h"
#include "api/generation.h"
#include "api/served_model.h"

namespace sluice {

inline constexpr size_t kMaxStops = 256;  // strings, and token ids
inline constexpr size_t kMaxStopBytes = 4096;
inline constexpr size_t kMaxPrompts = 2048;
// In one request: prompt tokens times the scores of each. The reply's text takes about 70 bytes for each.
inline constexpr int64_t kMaxPromptScores = int64_t{1} << 21;

// How the client wants its replies written.
struct OutputOptions {
  Delivery delivery = Delivery::kWhole;
  bool final_usage = false;
  bool continuous_usage = false;
  bool token_ids = false;
  bool tokens_as_ids = false;
  std::optional<int> logprobs;  // how many alternatives; the two routes spell this differently
  std::optional<int> prompt_logprobs;
  std::vector<TokenId> own_stop_tokens;  // unlike the model's, these are reported as `stop_reason`
};

struct CommonOptions {
  SamplingParams sampling;  // but for the seed
  std::optional<uint64_t> seed;
  int max_tokens = 0;  // the two routes have different defaults
  std::vector<TokenId> stop_tokens;
  std::vector<std::string> stop_strings;
  OutputOptions output;
};

// For seeds and ids.
uint64_t random_bits();

// Parses a body, and checks that it asks for this model or for none.
Field read_body(std::string_view body, const ServedModel& model);

// Leaves `max_tokens` and `output.logprobs` to the caller.
CommonOptions read_common_options(const Field& body, const ServedModel& model);

// A budget too large for the window is cut down, not refused.
int read_max_tokens(const Field& field, int least, const ServedModel& model);

// Refuses a prompt that is empty or leaves no room to reply, naming `source`. Draws a seed if the client gave none.
GenerationRequest make_request(std::vector<TokenId> prompt, const Field& source, const CommonOptions& options,
                               const ServedModel& model);

// Refuses jobs that together pass kMaxPromptScores, naming `source`.
void check_prompt_scores(const std::vector<Job>& jobs, const Field& source);

}  // namespace sluice
