// The routes that answer without generating.

#include <fmt/chrono.h>
#include <fmt/ranges.h>

#include "api/endpoints.h"
#include "api/openai/conversation.h"
#include "api/prompt/jobs.h"
#include "api/request/body.h"
#include "api/wire.h"
#include "text/markers.h"

namespace sluice::api {
namespace {

// Charged to the request's memory. An answer is held once more in the response, and text again while it is escaped.
constexpr uint64_t kBytesPerIdByte = 2;
constexpr uint64_t kBytesPerTextByte = 4;
constexpr uint64_t kQuotingBytes = sizeof R"("",)" - 1;

uint64_t text_bytes(std::span<const TokenId> tokens, const text::Tokenizer& tokenizer) {
  uint64_t bytes = 0;
  for (const TokenId token : tokens) bytes += tokenizer.bytes(token).size();
  return bytes;
}

// Written as text, since a tree of the tokens would take many times the memory.
std::unique_ptr<Answer> tokens_answer(std::span<const TokenId> tokens, bool with_texts, const ApiRequest& request) {
  const text::Tokenizer& tokenizer = request.model.tokenizer;
  const uint64_t id_bytes = fmt::formatted_size("[{}]}}", fmt::join(tokens, ","));
  const uint64_t string_bytes = with_texts ? text_bytes(tokens, tokenizer) + kQuotingBytes * tokens.size() : 0;
  request.memory->keep(kBytesPerIdByte * id_bytes + kBytesPerTextByte * string_bytes);
  std::string text = to_text({{"count", tokens.size()}, {"max_model_len", request.model.generator.window()}});
  open_member(text, "tokens");
  text.reserve(text.size() + id_bytes);
  fmt::format_to(std::back_inserter(text), "[{}]}}", fmt::join(tokens, ","));
  if (with_texts) {
    open_member(text, "token_strs").push_back('[');
    for (const TokenId& token : tokens) {
      text.append(&token == tokens.data() ? "" : ",").append(to_text(tokenizer.bytes(token)));
    }
    text.append("]}");
  }
  return json_answer(std::move(text));
}

// OpenAI's and Anthropic's libraries ask at the same path, so an entry has the fields of both.
Json model_entry(const std::string& name, const ServedModel& model, const NamedAdapter& adapter = {}) {
  Json entry = {{"id", name},
                {"object", "model"},
                {"created", model.created},
                {"owned_by", "sluice"},
                {"max_model_len", model.generator.window()},
                {"type", "model"},
                {"display_name", name},
                {"created_at", fmt::format("{:%FT%TZ}", fmt::gmtime(model.created))},
                {"lifecycle", "active"},
                {"max_input_tokens", model.generator.window() - 1}};
  if (adapter.loaded) entry.update({{"root", adapter.path}, {"parent", model.name}});
  return entry;
}

struct TokenizeRequest {
  std::optional<text::Conversation> conversation;
  std::string text;  // if there is no conversation
  std::string cache_salt;
  bool with_texts = false;
};

TokenizeRequest read_tokenize_request(const ApiRequest& request) {
  const Field body = open_body(request);
  check_model_name(body, request.model);
  TokenizeRequest asked{.cache_salt = read_cache_salt(body, request), .with_texts = body["return_token_strs"].flag()};
  if (const Field prompt = body["prompt"]; body["messages"]) {
    if (prompt) prompt.refuse("cannot be sent together with messages");
    asked.conversation = read_conversation(body);
  } else {
    asked.text = prompt.string();
  }
  close_body(request, body, "/tokenize");
  return asked;
}

std::string read_detokenized(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = open_body(request);
  check_model_name(body, model);
  const Field list = body["tokens"];
  if (!list) list.refuse("is required, and must be a list of token ids");
  const std::vector<TokenId> tokens = list.token_ids(model.generator.vocabulary());
  close_body(request, body, "/detokenize");
  request.memory->keep(kBytesPerTextByte * text_bytes(tokens, model.tokenizer));
  return model.tokenizer.decode(tokens);
}

}  // namespace

std::unique_ptr<Answer> list_models(const ApiRequest& request) {
  const ServedModel& model = request.model;
  Json entries = Json::array({model_entry(model.name, model)});
  for (const std::string& alias : model.aliases) entries.push_back(model_entry(alias, model));
  for (const NamedAdapter& adapter : model.adapters.all()) entries.push_back(model_entry(adapter.name, model, adapter));
  return json_answer(to_text({{"object", "list"},
                              {"data", entries},
                              {"has_more", false},
                              {"first_id", model.name},
                              {"last_id", entries.back()["id"]}}));
}

std::unique_ptr<Answer> describe_model(const ApiRequest& request) {
  return json_answer(to_text(model_entry(request.id, request.model, check_model_name(request.id, request.model))));
}

// lm-eval takes this route for missing unless it has `eos_token`.
std::unique_ptr<Answer> describe_tokenizer(const ApiRequest& request) {
  Json info = {{"eos_token", text::marker::kEndOfTurn}, {"model_max_length", request.model.generator.window()}};
  info.update(Json::parse(request.model.chat_template.description()));
  return json_answer(to_text(info));
}

ParsedRequest parse_tokenize(const ApiRequest& request) {
  const ServedModel& model = request.model;
  TokenizeRequest asked = read_tokenize_request(request);
  if (!asked.conversation) {
    const std::vector<TokenId> tokens = model.tokenizer.encode(std::exchange(asked.text, {}));
    return answered(tokens_answer(tokens, asked.with_texts, request));
  }
  Parsed<MediaPrompt> parsed = chat_prompt(std::move(*asked.conversation), asked.cache_salt, model);
  return {parsed.needs, [request, prepare = std::move(parsed.prepare), with_texts = asked.with_texts] {
            MediaPrompt prompt = prepare();
            const int window = request.model.generator.window();
            // A few small files can stand for millions of tokens.
            if (prompt.placeholders() > window) throw ContextOverflow(prompt.size(), window, "messages");
            return tokens_answer(prompt.take_tokens(), with_texts, request);
          }};
}

std::unique_ptr<Answer> detokenize(const ApiRequest& request) {
  Json answer;
  answer["prompt"] = read_detokenized(request);
  return json_answer(to_text(answer));
}

}  // namespace sluice::api
