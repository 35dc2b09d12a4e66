#include "api/anthropic/routes.h"

#include <fmt/format.h>

#include <utility>

#include "api/anthropic/conversation.h"
#include "api/prompt/jobs.h"
#include "api/request/body.h"
#include "api/request/thinking.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

std::optional<text::Thinking> read_thinking_mode(const Field& thinking) {
  if (!thinking) return std::nullopt;
  const Field type = thinking["type"];
  return type.string() == "between_tools" ? text::Thinking::kAdaptive : read_named_mode(type);
}

text::Conversation conversation_of(const Field& body, AnthropicHistory& history) {
  text::Conversation conversation{.messages = std::move(history.messages),
                                  .tools = std::move(history.offered.tools),
                                  .thinking = read_thinking_mode(body["thinking"])};
  if (const Field effort = history.effort.value_or(body["output_config"]["effort"]))
    conversation.effort = read_effort(effort);
  if (conversation.effort == "none") {
    conversation.effort.reset();
    conversation.thinking = conversation.thinking.value_or(text::Thinking::kDisabled);
  }
  // A last message from the assistant is the start of the reply.
  if (!conversation.messages.empty() && conversation.messages.back().role == text::Role::kAssistant) {
    conversation.continue_final_message = true;
    conversation.add_generation_prompt = false;
  }
  return conversation;
}

text::OutputFormat read_format(const Field& body) {
  const Field current = body["output_config"]["format"];
  const Field format = current ? current : body["output_format"];
  if (!format) return {};
  if (format["type"].string() != "json_schema") format["type"].refuse("must be json_schema");
  const Field schema = format["schema"];
  return {.kind = text::OutputFormat::Kind::kJsonSchema, .source = schema.object_text(), .field = schema.path()};
}

ReplyOptions read_message_options(const Field& body, const text::ReplyRules& rules, const ApiRequest& request) {
  const ServedModel& model = request.model;
  ReplyOptions options = read_reply_options(body, request);
  if (const Field limit = body["max_tokens"]) options.max_tokens = read_max_tokens(limit, 0, model);
  options.stop_strings = read_stop_strings(body["stop_sequences"]);
  options.rules = rules;
  options.rules.format = read_format(body);
  if (const Field budget = body["thinking"]["budget_tokens"]) {
    options.rules.thinking_budget = read_max_tokens(budget, 0, model);
  }
  return options;
}

struct MessageRequest {
  Delivery delivery = Delivery::kWhole;
  ThinkingDisplay display = ThinkingDisplay::kShown;
  text::Conversation conversation;
  ReplyOptions options;
  ClientTools tools;
  bool asks_for_compaction = false;
};

MessageRequest read_message_request(const ApiRequest& request) {
  const Field body = open_body(request);
  body["model"].string_or_empty();  // any name will do, since an agent's helpers send names of their own
  MessageRequest message;
  if (body["stream"].flag()) message.delivery = Delivery::kStreamed;
  if (body["thinking"]["display"].string_or_empty() == "omitted") message.display = ThinkingDisplay::kOmitted;
  if (const Field id = body["thread"]["previous_message_id"])
    id.refuse_unsupported("send the whole history as messages");
  AnthropicHistory history = read_anthropic_history(body);
  message.conversation = conversation_of(body, history);
  message.options = read_message_options(body, history.offered.rules, request);
  message.tools = std::move(history.offered.client_tools);
  message.asks_for_compaction = static_cast<bool>(body["compaction"]);
  close_body(request, body, "Messages");
  return message;
}

}  // namespace

ParsedRequest parse_message(const ApiRequest& request) {
  MessageRequest message = read_message_request(request);
  if (message.asks_for_compaction) {
    throw ApiError(400, "compaction is not supported yet: ask for a summary in a user message", "unsupported_parameter",
                   "compaction");
  }
  const std::string name = request.model.name_with(message.options.adapter);
  ParsedJobs parsed = chat_jobs(std::move(message.conversation), std::move(message.options), request);
  return {parsed.needs, [request, name, prepare = std::move(parsed.prepare), delivery = message.delivery,
                         display = message.display, tools = std::move(message.tools)] {
            try {
              return generate(request, prepare(), anthropic_format(name, display, tools), delivery);
            } catch (const ContextOverflow& overflow) {
              // Agents shorten their history when they see this wording.
              throw ApiError(400,
                             fmt::format("prompt is too long: {} tokens > {} maximum", overflow.prompt_tokens(),
                                         request.model.generator.window() - 1),
                             overflow.code(), overflow.param());
            }
          }};
}

ParsedRequest parse_message_count(const ApiRequest& request) {
  MessageRequest message = read_message_request(request);
  Parsed<MediaPrompt> parsed = chat_prompt(std::move(message.conversation), message.options.cache_salt, request.model);
  return {parsed.needs,
          [prepare = std::move(parsed.prepare)] { return json_answer(to_text({{"input_tokens", prepare().size()}})); }};
}

}  // namespace sluice::api
