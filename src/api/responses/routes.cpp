#include "api/responses/routes.h"

#include <fmt/format.h>

#include <utility>

#include "api/generation/compaction.h"
#include "api/prompt/jobs.h"
#include "api/request/body.h"
#include "api/request/thinking.h"
#include "api/responses/compaction.h"
#include "api/responses/conversation.h"
#include "api/responses/format.h"
#include "api/responses/input.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

// Ignoring one of these would answer a conversation that has lost its past.
void refuse_other_state(const Field& body) {
  for (const std::string_view key : {"conversation", "prompt"}) {
    if (body[key] && !body[key].equals(R"("")")) {
      body[key].refuse_unsupported("use previous_response_id, or send the whole history as input");
    }
  }
  if (body["background"].flag()) body["background"].refuse_unsupported("use stream");
}

bool includes(const Field& body, std::string_view name) {
  return std::ranges::any_of(body["include"].items(), [name](const Field& entry) { return entry.string() == name; });
}

text::Conversation conversation_of(const Field& body, ResponsesHistory& history) {
  ThinkingOptions thinking = read_thinking(body, history.effort);
  return {.messages = std::move(history.messages),
          .tools = std::move(history.offered.tools),
          .thinking = thinking.mode,
          .effort = std::move(thinking.effort)};
}

Overflow read_truncation(const Field& truncation) {
  if (!truncation || truncation.string() == "disabled") return Overflow::kRefuse;
  if (truncation.string() != "auto")
    truncation.refuse("must be auto or disabled, not " + in_quotes(truncation.string()));
  return Overflow::kDropOldest;
}

bool asks_for_summaries(const Field& reasoning) {
  const Field detail = reasoning["summary"].or_else(reasoning["generate_summary"]);
  return detail && detail.string() != "none";
}

text::OutputFormat read_text_format(const Field& format) {
  if (!format) return {};
  const std::string& type = format["type"].string();
  if (type == "text") return {};
  if (type == "json_object") return {.kind = text::OutputFormat::Kind::kJsonObject, .field = format.path()};
  if (type != "json_schema") format["type"].refuse("must be text, json_object or json_schema, not " + in_quotes(type));
  const Field schema = format["schema"];
  return {.kind = text::OutputFormat::Kind::kJsonSchema, .source = schema.object_text(), .field = schema.path()};
}

ReplyOptions read_response_options(const Field& body, const ResponsesHistory& history, const ApiRequest& request) {
  const ServedModel& model = request.model;
  if (includes(body, "message.output_text.logprobs")) {
    body["include"].refuse_unsupported("log-probabilities come only from the chat and completions routes");
  }
  ReplyOptions options = read_reply_options(body, request);
  if (const Field limit = body["max_output_tokens"]) options.max_tokens = read_max_tokens(limit, 1, model);
  options.stop_strings = read_stop_strings(body["stop"]);
  options.rules = history.offered.rules;
  options.rules.format = read_text_format(history.format.value_or(body["text"]["format"]));
  options.rules.thinking_budget = read_thinking_budget(body, model);
  return options;
}

// 0.95, where the float as a double would give 0.949999988079071.
Json as_written(float number) { return Json::parse(fmt::format("{}", number)); }

// A response repeats its request's settings, and clients' types require most of them.
std::string settings_of(const Field& body, const ServedModel& model, const NamedAdapter& adapter,
                        const std::set<std::string>& unavailable_tools) {
  const Json defaults = {{"instructions", nullptr},
                         {"max_output_tokens", nullptr},
                         {"metadata", Json::object()},
                         {"parallel_tool_calls", true},
                         {"previous_response_id", nullptr},
                         {"reasoning", nullptr},
                         {"store", true},
                         {"temperature", as_written(model.defaults.temperature)},
                         {"text", {{"format", {{"type", "text"}}}}},
                         {"tool_choice", "auto"},
                         {"tools", Json::array()},
                         {"top_p", as_written(model.defaults.top_p)},
                         {"truncation", "disabled"}};
  std::string settings = to_text({{"model", model.name_with(adapter)}});
  for (const auto& setting : defaults.items()) {
    const Field given = body[setting.key()];
    append_member(settings, setting.key(), to_text(given ? given.json() : setting.value()));
  }
  if (!unavailable_tools.empty()) append_member(settings, "unavailable_tools", to_text(unavailable_tools));
  return settings;
}

struct ResponseRequest {
  Delivery delivery = Delivery::kWhole;
  Overflow overflow = Overflow::kRefuse;
  ReplyOptions options;
  ResponseOptions output;
  text::Conversation conversation;
  std::optional<int64_t> compact_threshold;
};

// A `summary` is read as one more item. Only the first reading of a request counts its memory and its unknown fields.
ResponseRequest read_response_request(const ApiRequest& request, ResponseKind kind, bool first = true,
                                      const std::optional<std::string>& summary = {}) {
  const ServedModel& model = request.model;
  const Field body = open_body(request);
  body["model"].string_or_empty();  // any name will do, since an agent's helpers send names of their own
  refuse_other_state(body);
  ResponseInput input = read_response_input(body, request);
  if (summary) input.items.push_back(body["input"].replaced_by(compaction_item({*summary, /*replaces_turns=*/true})));
  ResponsesHistory history = read_responses_history(body, input.items);
  if (kind == ResponseKind::kReply && history.asks_for_compaction) kind = ResponseKind::kCompaction;
  const bool is_response = kind != ResponseKind::kCompactedItems;
  const bool stored = body["store"].flag(true) && is_response;

  ResponseRequest response{
      .delivery = body["stream"].flag() && is_response ? Delivery::kStreamed : Delivery::kWhole,
      .overflow = read_truncation(body["truncation"]),
      .options = read_response_options(body, history, request),
      .output = ResponseOptions{.kind = kind,
                                .tools = std::move(history.offered.client_tools),
                                .encrypted_content = includes(body, "reasoning.encrypted_content") || !stored,
                                .summaries = asks_for_summaries(body["reasoning"]),
                                .store = stored ? &model.responses : nullptr,
                                .scope = request.cache_scope},
      .conversation = conversation_of(body, history),
      .compact_threshold = read_compact_threshold(body["context_management"])};
  response.output.settings_json = settings_of(body, model, response.options.adapter, history.offered.unavailable);
  if (kind != ResponseKind::kReply) {
    ask_for_summary(response.conversation, response.options, model.generator.window());
    response.overflow = Overflow::kDropOldest;  // a client compacts when the window is nearly full, or already is
    response.output.past = {.input_json = items_to_retain(input.items, model.generator.window())};
  } else if (stored) {
    response.output.past = {.previous = input.previous, .input_json = input.own_items_json()};
  }
  if (first) close_body(request, body, "Responses");
  return response;
}

ParsedJobs jobs_of(ResponseRequest& response, const ApiRequest& request) {
  return chat_jobs(std::move(response.conversation), std::move(response.options), request, "input", response.overflow);
}

ParsedJobs read_response_again(const ApiRequest& request, const std::optional<std::string>& summary) {
  const ResponseKind kind = summary ? ResponseKind::kReply : ResponseKind::kCompaction;
  ResponseRequest response = read_response_request(request, kind, /*first=*/false, summary);
  if (!summary) response.options.max_tokens = ReplyOptions().max_tokens;  // the request's limit is for its reply
  return jobs_of(response, request);
}

ParsedRequest parse_for(const ApiRequest& request, ResponseKind kind) {
  ResponseRequest response = read_response_request(request, kind);
  ParsedJobs jobs = jobs_of(response, request);
  const bool is_reply = response.output.kind == ResponseKind::kReply;
  const Delivery delivery = response.delivery;
  const std::shared_ptr<ReplyFormat> format = responses_format(std::move(response.output));
  ParsedRequest parsed{jobs.needs};
  if (is_reply && response.compact_threshold) {
    const Compaction compaction{.trigger_tokens = *response.compact_threshold, .read_again = read_response_again};
    parsed = generate_compacting(request, std::move(jobs), compaction, format, delivery);
  } else {
    parsed.prepare = [request, prepare = std::move(jobs.prepare), format, delivery, is_reply] {
      std::vector<Job> prepared = prepare();
      if (!is_reply) prepared.front().next_turn.reset();  // no client will send it
      return generate(request, std::move(prepared), format, delivery);
    };
  }
  return {parsed.needs, [prepare = std::move(parsed.prepare), format, delivery] {
            try {
              return prepare();
            } catch (const ContextOverflow& overflow) {
              // Codex knows an overflow only as a stream's failure.
              if (delivery == Delivery::kStreamed) return failed_response(format, overflow);
              throw;
            }
          }};
}

}  // namespace

ParsedRequest parse_response(const ApiRequest& request) { return parse_for(request, ResponseKind::kReply); }

ParsedRequest parse_compaction(const ApiRequest& request) { return parse_for(request, ResponseKind::kCompactedItems); }

ParsedRequest parse_response_count(const ApiRequest& request) {
  ResponseRequest response = read_response_request(request, ResponseKind::kReply);
  Parsed<int64_t> parsed = count_tokens(std::move(response.conversation), response.options.cache_salt, request.model);
  return {parsed.needs, [prepare = std::move(parsed.prepare)] {
            return json_answer(to_text({{"object", "response.input_tokens"}, {"input_tokens", prepare()}}));
          }};
}

std::unique_ptr<Answer> read_stored_response(const ApiRequest& request) {
  const std::shared_ptr<const StoredResponse> stored = request.model.responses.find(request.cache_scope, request.id);
  if (!stored) throw not_stored("Response", request.id, "response_not_found");
  return json_answer(stored->json);
}

std::unique_ptr<Answer> delete_stored_response(const ApiRequest& request) {
  if (!request.model.responses.erase(request.cache_scope, request.id))
    throw not_stored("Response", request.id, "response_not_found");
  return json_answer(to_text({{"id", request.id}, {"object", "response.deleted"}, {"deleted", true}}));
}

}  // namespace sluice::api
