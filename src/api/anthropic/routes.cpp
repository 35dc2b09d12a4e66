#include "api/anthropic/routes.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "api/anthropic/conversation.h"
#include "api/generation/compaction.h"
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
  text::Conversation conversation;
  ReplyOptions options;
  MessageOptions output;
  std::optional<SummaryRule> summary_rule;
};

MessageRequest read_message_request(const Field& body, const ApiRequest& request,
                                    const std::optional<std::string>& summary = {}) {
  body["model"].string_or_empty();  // any name will do, since an agent's helpers send names of their own
  MessageRequest message;
  if (body["stream"].flag()) message.delivery = Delivery::kStreamed;
  if (body["thinking"]["display"].string_or_empty() == "omitted") message.output.display = ThinkingDisplay::kOmitted;
  if (const Field id = body["thread"]["previous_message_id"])
    id.refuse_unsupported("send the whole history as messages");
  AnthropicHistory history = read_anthropic_history(body, summary);
  message.conversation = conversation_of(body, history);
  message.options = read_message_options(body, history.offered.rules, request);
  message.output.tools = std::move(history.offered.client_tools);
  message.output.unavailable_tools = std::move(history.offered.unavailable);
  return message;
}

void apply_edits(const Field& body, const ApiRequest& request, MessageRequest& message) {
  ManagedContext managed = manage_context(body, message.conversation, request.model.tokenizer);
  message.output.edits = std::move(managed.applied);
  message.summary_rule = std::move(managed.summary);
}

MessageRequest read_edited_request(const ApiRequest& request, const std::optional<std::string>& summary, bool first) {
  const Field body = open_body(request);
  MessageRequest message = read_message_request(body, request, summary);
  apply_edits(body, request, message);
  if (first) close_body(request, body, "Messages");
  return message;
}

// `unedited` gets the conversation as it was sent, if an edit changed it.
MessageRequest read_counted_request(const ApiRequest& request, std::optional<text::Conversation>& unedited) {
  const Field body = open_body(request);
  MessageRequest message = read_message_request(body, request);
  if (body["context_management"]) unedited = message.conversation;
  apply_edits(body, request, message);
  if (message.output.edits && message.output.edits->empty()) unedited.reset();
  close_body(request, body, "Messages");
  return message;
}

// Agents shorten their history when they see this wording.
ApiError too_long(const ContextOverflow& overflow, int window) {
  return {400, fmt::format("prompt is too long: {} tokens > {} maximum", overflow.prompt_tokens(), window - 1),
          overflow.code(), overflow.param()};
}

Compaction compaction_by(const SummaryRule& rule) {
  const auto read_again = [rule](const ApiRequest& request, const std::optional<std::string>& summary) {
    MessageRequest message = read_edited_request(request, summary, /*first=*/false);
    if (!summary) {
      ask_for_summary(message.conversation, message.options, request.model.generator.window(), rule.instructions);
      message.options.max_tokens = ReplyOptions().max_tokens;  // the request's limit is for its reply
    }
    return chat_jobs(std::move(message.conversation), std::move(message.options), request, "messages",
                     summary ? Overflow::kRefuse : Overflow::kDropOldest);
  };
  return {rule.trigger_tokens, rule.pauses, read_again};
}

}  // namespace

ParsedRequest parse_message(const ApiRequest& request) {
  MessageRequest message = read_edited_request(request, std::nullopt, /*first=*/true);
  const std::string name = request.model.name_with(message.options.adapter);
  ParsedJobs jobs = chat_jobs(std::move(message.conversation), std::move(message.options), request);
  const std::shared_ptr<ReplyFormat> format = anthropic_format(name, std::move(message.output));
  ParsedRequest parsed{jobs.needs};
  if (message.summary_rule) {
    parsed =
        generate_compacting(request, std::move(jobs), compaction_by(*message.summary_rule), format, message.delivery);
  } else {
    parsed.prepare = [request, prepare = std::move(jobs.prepare), format, delivery = message.delivery] {
      return generate(request, prepare(), format, delivery);
    };
  }
  return {parsed.needs, [prepare = std::move(parsed.prepare), window = request.model.generator.window()] {
            try {
              return prepare();
            } catch (const ContextOverflow& overflow) {
              throw too_long(overflow, window);
            }
          }};
}

ParsedRequest parse_message_count(const ApiRequest& request) {
  std::optional<text::Conversation> unedited;
  MessageRequest message = read_counted_request(request, unedited);
  const std::string& salt = message.options.cache_salt;
  Parsed<int64_t> original;
  if (unedited) original = count_tokens(std::move(*unedited), salt, request.model);
  Parsed<int64_t> edited = count_tokens(std::move(message.conversation), salt, request.model);
  return {std::max(original.needs, edited.needs),
          [original = std::move(original.prepare), edited = std::move(edited.prepare),
           managed = message.output.edits.has_value()] {
            const int64_t tokens = edited();
            Json count = {{"input_tokens", tokens}};
            if (managed) count["context_management"] = {{"original_input_tokens", original ? original() : tokens}};
            return json_answer(to_text(count));
          }};
}

}  // namespace sluice::api
