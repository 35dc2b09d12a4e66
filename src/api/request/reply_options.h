#pragma once

// How to generate a reply, whichever API asked, and readers for the fields that all of them spell alike.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "api/endpoints.h"
#include "api/request/field.h"
#include "text/parser/repetition.h"
#include "text/parser/reply_parser.h"
#include "text/reply_rules.h"

namespace sluice::api {

inline constexpr size_t kMaxStops = 256;  // strings, patterns, and token ids
inline constexpr size_t kMaxStopBytes = 4096;

struct ReplyOptions {
  engine::SamplingParams sampling;     // but for the seed
  std::optional<uint64_t> seed;        // of the first choice; each further one adds 1. Drawn if unset
  engine::LogitsParams logits_params;  // but for the constraint, which comes from `rules`
  int choices = 1;
  int max_tokens = std::numeric_limits<int>::max();  // cut down to what the window leaves
  bool ignore_eos = false;
  std::vector<TokenId> stop_tokens;  // besides the model's own
  std::vector<std::string> stop_strings;
  text::RepetitionRule repetition;
  text::TextOptions text;
  std::optional<int> logprobs;  // how many alternatives
  std::optional<int> prompt_logprobs;
  std::optional<int> kept_prompt_tokens;  // of a longer prompt, only the last so many are kept
  text::ReplyRules rules;
  int priority = 0;        // as in GenerationRequest
  std::string cache_salt;  // from read_cache_salt()
  bool draft = true;
  bool return_progress = false;
  NamedAdapter adapter;
  std::optional<int> routed_experts_start;  // as in GenerationRequest
};

// The checkpoint's penalties.
engine::LogitsParams default_logits_params(const ServedModel& model);

// From `temperature`, `top_k`, `top_p`, `min_p` and `seed`, with the checkpoint's defaults, and from `priority`,
// `cache_salt`, `draft`, `return_progress` and `repetition_detection`. A `model` that names no adapter is the base.
ReplyOptions read_reply_options(const Field& body, const ApiRequest& request);

// From an object with vLLM's `max_pattern_size`, `min_pattern_size` and `min_count`.
text::RepetitionRule read_repetition_rule(const Field& rule);

// From a string, a list of them, or nothing.
std::vector<std::string> read_stop_strings(const Field& stop);
std::vector<TokenId> read_stop_tokens(const Field& ids, const ServedModel& model);

// A budget too large for the window is cut down, not refused.
int read_max_tokens(const Field& field, int least, const ServedModel& model);

}  // namespace sluice::api
