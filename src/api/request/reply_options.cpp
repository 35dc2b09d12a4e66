#include "api/request/reply_options.h"

#include <fmt/format.h>

#include <algorithm>

#include "api/request/body.h"

namespace sluice::api {
namespace {

// Colder than this is greedy, as in vLLM; dividing by far less would overflow a logit.
constexpr float kColdest = 1e-5F;

engine::SamplingParams read_sampling(const Field& body, const ServedModel& model) {
  const auto read = [&body](std::string_view key, double most, float fallback) {
    const Field field = body[key];
    return field ? field.real(0, most) : fallback;
  };
  engine::SamplingParams sampling{.temperature = read("temperature", 2, model.defaults.temperature),
                                  .top_k = model.defaults.top_k,
                                  .top_p = read("top_p", 1, model.defaults.top_p),
                                  .min_p = read("min_p", 1, model.defaults.min_p)};
  if (const Field field = body["top_k"]) {
    const int64_t top_k = field.integer64(-1);
    sampling.top_k = top_k > 0 && top_k < model.generator.vocabulary() ? static_cast<int>(top_k) : 0;
  }
  // The smallest nucleus is the likeliest token alone.
  if (sampling.temperature < kColdest || sampling.top_p == 0) {
    sampling.temperature = 0;
    sampling.top_p = 1;
  }
  return sampling;
}

int read_priority(const Field& field) {
  using Limits = std::numeric_limits<int>;
  if (field.equals(R"("background")")) return Limits::max();
  return field ? field.integer(Limits::min(), Limits::max()) : 0;
}

void check_stop_count(const Field& stops) {
  if (stops.size() > kMaxStops) stops.refuse(fmt::format("may have at most {} entries", kMaxStops));
}

}  // namespace

engine::LogitsParams default_logits_params(const ServedModel& model) {
  return {.repetition_penalty = model.defaults.repetition_penalty,
          .frequency_penalty = model.defaults.frequency_penalty,
          .presence_penalty = model.defaults.presence_penalty};
}

ReplyOptions read_reply_options(const Field& body, const ApiRequest& request) {
  const ServedModel& model = request.model;
  ReplyOptions options{.sampling = read_sampling(body, model),
                       .logits_params = default_logits_params(model),
                       .max_tokens = model.defaults.max_tokens};
  options.priority = read_priority(body["priority"]);
  if (const Field seed = body["seed"]) options.seed = seed.integer_bits();
  options.cache_salt = read_cache_salt(body, request);
  options.draft = body["draft"].flag(true);
  options.return_progress = body["return_progress"].flag();
  const Field repetition = body["repetition_detection"];
  options.repetition = repetition ? read_repetition_rule(repetition) : model.repetition;
  options.adapter = model.adapters.find(body["model"].string_or_empty());
  return options;
}

text::RepetitionRule read_repetition_rule(const Field& rule) {
  const auto read = [&rule](std::string_view key, int most) {
    const Field field = rule.object()[key];
    return field ? field.integer(0, most) : 0;
  };
  const int longest = read("max_pattern_size", text::kMaxPatternTokens);
  const int shortest = read("min_pattern_size", longest);
  const int count = read("min_count", std::numeric_limits<int>::max());
  if (longest == 0) return {};
  if (count < 2) rule["min_count"].refuse("must be at least 2, unless max_pattern_size is 0");
  return {.min_pattern_size = std::max(shortest, 1), .max_pattern_size = longest, .min_count = count};
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  if (stop && !stop.is_string() && !stop.is_list()) stop.refuse("must be a string or a list of strings");
  if (stop.is_list()) check_stop_count(stop);
  std::vector<std::string> strings;
  size_t bytes = 0;
  for (const Field& entry : stop.is_string() ? std::vector{stop} : stop.items())
    bytes += strings.emplace_back(entry.string()).size();
  if (bytes > kMaxStopBytes) stop.refuse(fmt::format("may be at most {} bytes in all", kMaxStopBytes));
  return strings;
}

std::vector<TokenId> read_stop_tokens(const Field& ids, const ServedModel& model) {
  check_stop_count(ids);
  return ids.token_ids(model.generator.vocabulary());
}

int read_max_tokens(const Field& field, int least, const ServedModel& model) {
  return static_cast<int>(std::min<int64_t>(field.integer64(least), model.generator.window()));
}

}  // namespace sluice::api
