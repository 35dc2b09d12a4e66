#include "api/openai/request.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <utility>

#include "api/errors.h"
#include "api/openai/conversation.h"
#include "api/prompt/history.h"
#include "api/prompt/tool_set.h"
#include "api/request/body.h"
#include "api/request/thinking.h"
#include "base/strings.h"
#include "types/architecture.h"

namespace sluice::api {
namespace {

using FormatKind = text::OutputFormat::Kind;

constexpr size_t kMaxIdBytes = 256;
constexpr int kDefaultCompletionTokens = 16;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 256;
constexpr double kMaxBias = 100;

text::TextOptions read_text_options(const Field& body) {
  const Field patterns = body["stop_regex"];
  return {.stop_patterns = text::StopPatterns(read_stop_strings(patterns), patterns.path()),
          .keep_stop = std::max({body["include_stop_str_in_output"].flag(), body["no_stop_trim"].flag()}),
          .skip_special = body["skip_special_tokens"].flag()};
}

// A word has other tokens after a space than at the start of a line.
std::vector<std::vector<TokenId>> read_bad_words(const Field& list, const text::Tokenizer& tokenizer) {
  if (list.size() > kMaxBadWords) list.refuse(fmt::format("may have at most {} entries", kMaxBadWords));
  std::vector<std::vector<TokenId>> words;
  for (const Field& entry : list.items()) {
    const std::string word(without_leading_space(entry.string()));
    if (word.empty() || word.size() > kMaxBadWordBytes)
      entry.refuse(fmt::format("must be a word of 1 to {} bytes", kMaxBadWordBytes));
    words.push_back(tokenizer.encode(word));
    words.push_back(tokenizer.encode(" " + word));
  }
  return words;
}

std::vector<engine::TokenBias> read_logit_bias(const Field& field, int vocabulary) {
  if (!field) return {};
  if (field.object().json().size() > kMaxBiasedTokens)
    field.refuse(fmt::format("may name at most {} tokens", kMaxBiasedTokens));
  std::vector<engine::TokenBias> biases;
  for (const auto& [key, bias] : field.json().get_ref<const Json::object_t&>()) {
    TokenId token = -1;
    if (std::from_chars(key.data(), key.data() + key.size(), token).ptr != key.data() + key.size() || token < 0 ||
        token >= vocabulary) {
      field.refuse(fmt::format("has the key {}, which is not a token id below {}", in_quotes(key), vocabulary));
    }
    biases.push_back({token, field[key].real(-kMaxBias, kMaxBias)});
  }
  return biases;
}

engine::LogitsParams read_logits_params(const Field& body, const ServedModel& model) {
  const int vocabulary = model.generator.vocabulary();
  engine::LogitsParams params = default_logits_params(model);
  params.bad_words = read_bad_words(body["bad_words"], model.tokenizer);
  params.logit_bias = read_logit_bias(body["logit_bias"], vocabulary);
  if (const Field field = body["allowed_token_ids"]) {
    params.allowed_tokens = field.token_ids(vocabulary);
    if (params.allowed_tokens.empty() || std::ssize(params.allowed_tokens) > vocabulary)
      field.refuse(fmt::format("must have from 1 to {} entries", vocabulary));
  }
  if (const Field field = body["min_tokens"]) params.min_tokens = read_max_tokens(field, 0, model);
  if (const Field field = body["presence_penalty"]) params.presence_penalty = field.real(-2, 2);
  if (const Field field = body["frequency_penalty"]) params.frequency_penalty = field.real(-2, 2);
  if (const Field field = body["repetition_penalty"]) {
    params.repetition_penalty = field.real(0, checkpoint::kMaxRepetitionPenalty);
    if (params.repetition_penalty == 0) field.refuse("must be above 0");
  }
  return params;
}

text::OutputFormat format_in(const Field& field, FormatKind kind) {
  text::OutputFormat format{.kind = kind, .field = field.path()};
  if (kind == FormatKind::kChoice) {
    if (field.size() == 0) field.refuse("must not be empty");
    for (const Field& choice : field.items()) format.choices.push_back(choice.string());
  } else if (kind == FormatKind::kJsonObject) {
    if (!field.flag()) return {};
  } else {
    format.source = kind == FormatKind::kJsonSchema && !field.is_string() ? field.object_text() : field.string();
  }
  return format;
}

text::OutputFormat read_response_format(const Field& field) {
  if (!field) return {};
  const Field type = field["type"];
  if (type.string() == "text") return {};
  if (type.string() == "json_object") return {.kind = FormatKind::kJsonObject, .field = field.path()};
  if (type.string() != "json_schema")
    type.refuse("must be text, json_object or json_schema, not " + in_quotes(type.string()));
  return format_in(field["schema"] ? field["schema"] : field["json_schema"]["schema"], FormatKind::kJsonSchema);
}

// From `response_format`, or from any of vLLM's and SGLang's fields for it.
text::OutputFormat read_output_format(const Field& body) {
  const Field outputs = body["structured_outputs"];
  if (const Field tag = outputs["structural_tag"]) tag.refuse_unsupported("send tools, or a grammar");
  text::OutputFormat format = read_response_format(body["response_format"]);
  for (const auto& [field, kind] : {std::pair{outputs["json"], FormatKind::kJsonSchema},
                                    {outputs["json_object"], FormatKind::kJsonObject},
                                    {outputs["regex"], FormatKind::kRegex},
                                    {outputs["choice"], FormatKind::kChoice},
                                    {outputs["grammar"], FormatKind::kGrammar},
                                    {body["guided_json"], FormatKind::kJsonSchema},
                                    {body["guided_regex"], FormatKind::kRegex},
                                    {body["guided_choice"], FormatKind::kChoice},
                                    {body["guided_grammar"], FormatKind::kGrammar},
                                    {body["json_schema"], FormatKind::kJsonSchema},
                                    {body["regex"], FormatKind::kRegex},
                                    {body["ebnf"], FormatKind::kGrammar}}) {
    text::OutputFormat given = field ? format_in(field, kind) : text::OutputFormat();
    if (given.kind == FormatKind::kText) continue;
    if (format.kind != FormatKind::kText) field.refuse("cannot be used with " + format.field);
    format = std::move(given);
  }
  return format;
}

// What chat and completions spell alike, which leaves out `max_tokens` and `logprobs`.
ReplyOptions read_common_options(const Field& body, const ApiRequest& request) {
  const ServedModel& model = request.model;
  NamedAdapter adapter = check_model_name(body, model);
  body["use_beam_search"].allow_only("false");
  body["logprob_token_ids"].allow_only("[]");
  body["suffix"].allow_only(R"("")");
  body["prompt_embeds"].allow_only();
  ReplyOptions options = read_reply_options(body, request);
  options.adapter = std::move(adapter);  // which may have been unloaded since
  if (const Field field = body["n"]) options.choices = field.integer(1, kMaxChoices);
  if (const Field field = body["best_of"]; field && field.integer(1, kMaxChoices) != options.choices) {
    field.refuse_unsupported("leave it out, or send the same as n");
  }
  options.ignore_eos = body["ignore_eos"].flag();
  options.stop_tokens = read_stop_tokens(body["stop_token_ids"], model);
  options.stop_strings = read_stop_strings(body["stop"]);
  options.text = read_text_options(body);
  options.logits_params = read_logits_params(body, model);
  options.rules.format = read_output_format(body);
  if (const Field field = body["prompt_logprobs"]) {
    options.prompt_logprobs = field.integer(0, kMaxTopLogprobs);
    if (body["stream"].flag()) field.refuse("cannot be used with stream");
  }
  return options;
}

std::optional<int> read_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int alternatives = top ? top.integer(0, kMaxTopLogprobs) : 0;
  if (body["logprobs"].flag()) return alternatives;
  if (alternatives > 0) top.refuse("needs logprobs to be true");
  return std::nullopt;
}

std::optional<int> read_kept_prompt_tokens(const Field& body, int max_tokens, const ServedModel& model) {
  const Field field = body["truncate_prompt_tokens"];
  if (!field) return std::nullopt;
  const int window = model.generator.window();
  const int64_t asked = field.integer64(-1);
  if (asked == 0) field.refuse("must be -1, or at least 1");
  if (asked > 0) return static_cast<int>(std::min<int64_t>(asked, window));
  return window - (max_tokens < window ? max_tokens : 1);
}

void read_tool_choice(const Field& choice, text::ReplyRules& rules) {
  if (!choice || choice.equals(R"("auto")")) return;
  if (choice.equals(R"("none")")) {
    rules.tool_choice = text::ToolChoice::kNone;
  } else if (choice.equals(R"("required")")) {
    rules.tool_choice = text::ToolChoice::kRequired;
  } else if (choice.is_object() && choice["allowed_tools"]) {
    rules.tool_choice = read_choice_mode(choice["allowed_tools"]["mode"]);
  } else if (choice.is_object() && (choice["function"] || choice["custom"])) {
    rules.tool_choice = text::ToolChoice::kNamed;
    rules.named_tool = choice["function"].or_else(choice["custom"])["name"].name();
  } else {
    choice.refuse(R"(must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}})");
  }
}

void read_chat_rules(const Field& body, const ServedModel& model, text::ReplyRules& rules) {
  read_tool_choice(body["tool_choice"], rules);
  rules.parallel_calls = body["parallel_tool_calls"].flag(true);
  const Field tools = body["tools"];
  for (size_t index = 0; index < tools.size(); ++index) {
    if (tools.item(index)["function"]["strict"].flag()) rules.strict_tools.push_back(index);
  }
  rules.thinking_budget = read_thinking_budget(body, model);
}

// As in vLLM, a stream has them only in token-in generation, whose `body` here is its sampling_params.
std::optional<int> read_routed_experts_start(const Field& body, const ServedModel& model) {
  if (!model.rollout.routed_experts || body["stream"].flag()) return std::nullopt;
  const Field start = body["routed_experts_prompt_start"];
  return start ? start.integer(0, model.generator.window()) : 0;
}

OutputOptions read_output_options(const Field& body, const ReplyOptions& options) {
  OutputOptions output{.delivery = body["stream"].flag() ? Delivery::kStreamed : Delivery::kWhole,
                       .final_usage = body["stream_options"]["include_usage"].flag(),
                       .continuous_usage = body["stream_options"]["continuous_usage_stats"].flag(),
                       .token_ids = body["return_token_ids"].flag(),
                       .tokens_as_ids = body["return_tokens_as_token_ids"].flag(),
                       .logprobs = options.logprobs,
                       .prompt_logprobs = options.prompt_logprobs,
                       .own_stop_tokens = options.stop_tokens,
                       .adapter_name = options.adapter.name,
                       .routed_experts_start = options.routed_experts_start};
  for (const Field& field : {body["rid"], body["request_id"]}) {
    if (field) output.id = field.string_within(kMaxIdBytes);
  }
  return output;
}

ReasoningStyle read_reasoning_style(const Field& body) {
  ReasoningStyle style{.hidden = !body["include_reasoning"].flag(true),
                       .details = body["reasoning_split"].flag(),
                       .at_once = !body["stream_reasoning"].flag(true)};
  if (body["reasoning"]["exclude"].flag()) style.hidden = true;
  if (!body["separate_reasoning"].flag(true)) style.frame = kMarkerFrame;
  if (!body["reasoning_split"].flag(true)) style.frame = kHostedFrame;
  return style;
}

}  // namespace

ChatRequest read_chat_request(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = open_body(request);

  // How to generate.
  ChatRequest chat{.options = read_common_options(body, request)};
  ReplyOptions& options = chat.options;
  options.logprobs = read_logprobs(body);
  for (const std::string_view key : {"max_tokens", "max_completion_tokens"}) {  // the newer name wins
    if (const Field field = body[key]) options.max_tokens = read_max_tokens(field, 1, model);
  }
  options.kept_prompt_tokens = read_kept_prompt_tokens(body, options.max_tokens, model);
  read_chat_rules(body, model, options.rules);
  options.routed_experts_start = read_routed_experts_start(body, model);

  // How to write the replies.
  chat.output = read_output_options(body, options);
  chat.style = read_reasoning_style(body);
  chat.custom_tools = std::make_shared<std::set<std::string>>(read_custom_tool_names(body));

  // The prompt.
  if (const Field ids = body["input_ids"]) {
    chat.input_ids = ids.token_ids(model.generator.vocabulary());
    chat.conversation.tools = read_tools(body);
    body["messages"].free_form();  // clients must send some
  } else {
    chat.conversation = read_conversation(body);
  }
  // MiniMax's own API accepts this field, so it is never refused.
  chat.output.lacks_search = static_cast<bool>(body["web_search_options"]);
  if (chat.output.lacks_search) add_instruction(chat.conversation.messages, note_for_hosted("web_search"));
  close_body(request, body, "chat");
  return chat;
}

CompletionOptions read_completion_options(const Field& body, const ApiRequest& request) {
  const ServedModel& model = request.model;
  ReplyOptions options = read_common_options(body, request);
  if (const Field field = body["logprobs"]) options.logprobs = field.integer(0, kMaxTopLogprobs);
  options.max_tokens = body["max_tokens"] ? read_max_tokens(body["max_tokens"], 0, model) : kDefaultCompletionTokens;
  options.kept_prompt_tokens = read_kept_prompt_tokens(body, options.max_tokens, model);
  options.routed_experts_start = read_routed_experts_start(body, model);
  OutputOptions output = read_output_options(body, options);
  const bool echo = body["echo"].flag();
  // An unset optional is less than any number.
  if (echo) options.prompt_logprobs = std::max(options.prompt_logprobs, options.logprobs);
  return {std::move(options), std::move(output), echo};
}

CompletionOptions read_generate_options(const Field& body, const ApiRequest& request) {
  CompletionOptions completion = read_completion_options(body["sampling_params"], request);
  ReplyOptions& options = completion.options;
  const ReplyOptions outer = read_reply_options(body, request);
  options.priority = outer.priority;
  options.cache_salt = outer.cache_salt;
  options.adapter = check_model_name(body, request.model);
  if (body["stream"].flag() && options.prompt_logprobs) {
    body["sampling_params"]["prompt_logprobs"].refuse("cannot be used with stream");
  }
  completion.output = read_output_options(body, options);
  return completion;
}

}  // namespace sluice::api
