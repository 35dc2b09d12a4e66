#include "api/openai/format.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <utility>

#include "api/wire.h"
#include "text/utf8.h"

namespace sluice::api {
namespace {

constexpr std::string_view kDone = "data: [DONE]\n\n";

Json usage_json(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens}}}};
}

}  // namespace

OpenAiFormat::OpenAiFormat(const Names& names, const ServedModel& model, OutputOptions options)
    : names_(names),
      model_(model),
      options_(std::move(options)),
      id_(options_.id.empty() ? random_id(names.id_prefix) : std::string(names.id_prefix) + options_.id),
      created_(std::time(nullptr)) {}

Json OpenAiFormat::envelope(std::string_view object) const {
  const std::string& name = options_.adapter_name.empty() ? model_.name : options_.adapter_name;
  Json fields = {{"id", id_}, {"object", object}, {"created", created_}, {"model", name}, {"choices", Json::array()}};
  if (options_.lacks_search) fields["unavailable_tools"] = Json::array({"web_search"});
  return fields;
}

Json OpenAiFormat::new_body(const Usage& usage) const {
  Json body = envelope(names_.body_object);
  body["usage"] = usage_json(usage);
  return body;
}

Json OpenAiFormat::new_chunk(const Usage& usage) const {
  Json chunk = envelope(names_.chunk_object);
  if (options_.continuous_usage) chunk["usage"] = usage_json(usage);
  return chunk;
}

Json OpenAiFormat::new_choice(size_t index, const std::optional<Ending>& ending) const {
  Json choice = {{"index", index}, {"finish_reason", nullptr}, {"stop_reason", nullptr}, {"logprobs", nullptr}};
  if (!ending) return choice;
  choice["finish_reason"] = ending->called_tools ? "tool_calls" : "stop";
  if (ending->out_of_tokens) choice["finish_reason"] = ending->aborted ? "abort" : "length";
  if (ending->repeated) {
    choice.update({{"finish_reason", "repetition"}, {"stop_reason", "repetition_detected"}});
  } else if (ending->stop_string) {
    choice["stop_reason"] = *ending->stop_string;
  } else if (ending->stop_token && std::ranges::count(options_.own_stop_tokens, *ending->stop_token) > 0) {
    choice["stop_reason"] = *ending->stop_token;
  }
  return choice;
}

std::string OpenAiFormat::progress_chunk(const Json& fields, const Json& nothing, const Usage& usage) const {
  Json chunk = new_chunk(usage);
  chunk["choices"].emplace_back(new_choice(0, {})).update(nothing);
  chunk.update(fields);
  return to_event(chunk);
}

std::string OpenAiFormat::stream_end(const Usage& usage) {
  if (!options_.final_usage) return std::string(kDone);
  Json chunk = envelope(names_.chunk_object);
  chunk["usage"] = usage_json(usage);
  return to_event(chunk).append(kDone);
}

std::string OpenAiFormat::stream_error(const ApiError& error) {
  return fmt::format("data: {}\n\n{}", openai_error(error), kDone);
}

std::string OpenAiFormat::token_label(TokenId token) const {
  return options_.tokens_as_ids ? fmt::format("token_id:{}", token) : text::repair_utf8(tokenizer().bytes(token));
}

std::string OpenAiFormat::prompt_logprobs(std::span<const engine::ScoredToken> scores, int alternatives) const {
  std::string list = "[null";
  for (const engine::ScoredToken& scored : scores) {
    Json entry = Json::object();
    const auto add = [&](const engine::TokenScore& score) {
      entry[std::to_string(score.id)] = {{"logprob", logprob_number(score.logprob)},
                                         {"rank", score.rank},
                                         {"decoded_token", tokenizer().bytes(score.id)}};
    };
    add(scored.token);
    std::ranges::for_each(likeliest(scored, alternatives), add);
    list.append(",").append(to_text(entry));
  }
  list.push_back(']');
  return list;
}

double logprob_number(float logprob) { return std::isfinite(logprob) ? static_cast<double>(logprob) : -9999.0; }

std::span<const engine::TokenScore> likeliest(const engine::ScoredToken& scored, int count) {
  return std::span(scored.top).first(std::min(scored.top.size(), static_cast<size_t>(count)));
}

std::vector<TokenId> ids_of(std::span<const engine::ScoredToken> tokens) {
  std::vector<TokenId> ids(tokens.size());
  std::ranges::transform(tokens, ids.begin(), [](const engine::ScoredToken& scored) { return scored.token.id; });
  return ids;
}

}  // namespace sluice::api
