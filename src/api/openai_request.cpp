#include "api/openai_request.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <random>
#include <utility>

#include "api/unsupported.h"
#include "base/architecture.h"
#include "text/markers.h"

namespace sluice {
namespace {

constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
// Colder than this is greedy, as in vLLM; dividing by far less would overflow a logit.
constexpr float kColdest = 1e-5F;

SamplingParams read_sampling(const Field& body, const ServedModel& model) {
  const auto read = [&body](std::string_view key, double most, float fallback) {
    const Field field = body[key];
    return field ? static_cast<float>(field.number(0, most)) : fallback;
  };
  SamplingParams sampling{.temperature = read("temperature", 2, model.defaults.temperature),
                          .top_k = model.defaults.top_k,
                          .top_p = read("top_p", 1, model.defaults.top_p),
                          .min_p = read("min_p", 1, model.defaults.min_p)};
  if (const Field field = body["top_k"]) {
    const int64_t top_k = field.integer(-1, kUnbounded);
    sampling.top_k = top_k > 0 && top_k < model.generator.vocabulary() ? static_cast<int>(top_k) : 0;
  }
  // The smallest nucleus is the likeliest token alone.
  if (sampling.temperature < kColdest || sampling.top_p == 0) {
    sampling.temperature = 0;
    sampling.top_p = 1;
  }
  return sampling;
}

void check_stop_count(const Field& stops) {
  if (stops.size() > kMaxStops) stops.reject(fmt::format("may have at most {} entries", kMaxStops));
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  if (stop && !stop.is_string() && !stop.is_list()) stop.reject("must be a string or a list of strings");
  if (stop.is_list()) check_stop_count(stop);
  std::vector<std::string> strings(stop.is_string() ? 1 : stop.size());
  size_t bytes = 0;
  for (size_t index = 0; index < strings.size(); ++index) {
    strings[index] = stop.is_string() ? stop.string() : stop.item(index).string();
    bytes += strings[index].size();
  }
  if (bytes > kMaxStopBytes) stop.reject(fmt::format("may be at most {} bytes in all", kMaxStopBytes));
  return strings;
}

// The end of a turn counts even where generation_config.json is missing or does not name it.
std::vector<TokenId> model_stop_tokens(const ServedModel& model) {
  std::vector<TokenId> tokens = model.defaults.stop_tokens;
  const std::optional<TokenId> end_of_turn = model.tokenizer.find(marker::kEndOfTurn);
  if (end_of_turn && std::ranges::find(tokens, *end_of_turn) == tokens.end()) tokens.push_back(*end_of_turn);
  return tokens;
}

OutputOptions read_output_options(const Field& body, const ServedModel& model) {
  OutputOptions output{.delivery = body["stream"].flag() ? Delivery::kStreamed : Delivery::kWhole,
                       .final_usage = body["stream_options"]["include_usage"].flag(),
                       .continuous_usage = body["stream_options"]["continuous_usage_stats"].flag(),
                       .token_ids = body["return_token_ids"].flag(),
                       .tokens_as_ids = body["return_tokens_as_token_ids"].flag()};
  if (const Field field = body["prompt_logprobs"]) {
    output.prompt_logprobs = static_cast<int>(field.integer(0, kMaxTopLogprobs));
    if (output.delivery == Delivery::kStreamed) field.reject("cannot be used with stream");
  }
  const Field stop_ids = body["stop_token_ids"];
  check_stop_count(stop_ids);
  output.own_stop_tokens = stop_ids.token_ids(model.generator.vocabulary());
  return output;
}

}  // namespace

uint64_t random_bits() {
  thread_local std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

Field read_body(std::string_view body, const ServedModel& model) {
  Field parsed = Field::parse_body(body);
  if (const Field name = parsed["model"]; name && !name.string().empty() && name.string() != model.name) {
    throw ApiError(
        404, fmt::format("the model {} does not exist; this server has '{}'", in_quotes(name.string()), model.name),
        "model_not_found", name.path());
  }
  return parsed;
}

CommonOptions read_common_options(const Field& body, const ServedModel& model) {
  refuse_unsupported_generation(body);
  CommonOptions options{.sampling = read_sampling(body, model),
                        .stop_strings = read_stop_strings(body["stop"]),
                        .output = read_output_options(body, model)};
  if (const Field seed = body["seed"]) options.seed = seed.integer_bits();
  if (!body["ignore_eos"].flag()) options.stop_tokens = model_stop_tokens(model);
  const std::vector<TokenId>& own = options.output.own_stop_tokens;
  options.stop_tokens.insert(options.stop_tokens.end(), own.begin(), own.end());
  return options;
}

int read_max_tokens(const Field& field, int least, const ServedModel& model) {
  return static_cast<int>(std::min<int64_t>(field.integer(least, kUnbounded), model.generator.window()));
}

GenerationRequest make_request(std::vector<TokenId> prompt, const Field& source, const CommonOptions& options,
                               const ServedModel& model) {
  if (prompt.empty()) source.reject("must not be empty");
  const int window = model.generator.window();
  if (std::ssize(prompt) + (options.max_tokens > 0 ? 1 : 0) > window) {
    // Agents shorten their history when they see this wording and code.
    throw ApiError(400,
                   fmt::format("This model's maximum context length is {} tokens. However, your request has {} input "
                               "tokens, which leaves no room for a reply. Shorten the {}.",
                               window, prompt.size(), source.path()),
                   "context_length_exceeded", source.path());
  }
  const int room = window - static_cast<int>(prompt.size());
  GenerationRequest request{.prompt = std::move(prompt),
                            .sampling = options.sampling,
                            .max_tokens = std::min(options.max_tokens, room),
                            .stop_tokens = options.stop_tokens,
                            .logprobs = options.output.logprobs,
                            .prompt_logprobs = options.output.prompt_logprobs};
  request.sampling.seed = options.seed ? *options.seed : random_bits();
  return request;
}

void check_prompt_scores(const std::vector<Job>& jobs, const Field& source) {
  int64_t scores = 0;
  for (const Job& job : jobs) {
    if (job.request.prompt_logprobs) scores += std::ssize(job.request.prompt) * (*job.request.prompt_logprobs + 1);
  }
  if (scores > kMaxPromptScores) {
    source.reject(fmt::format("asks for {} scores of prompt tokens, and the limit is {}", scores, kMaxPromptScores));
  }
}

}  // namespace sluice
