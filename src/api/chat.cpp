// POST /v1/chat/completions

#include <utility>

#include "api/chat_message.h"
#include "api/endpoints.h"
#include "api/openai_conversation.h"
#include "api/openai_format.h"
#include "api/wire.h"
#include "base/architecture.h"

namespace sluice {
namespace {

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const ServedModel& model, const OutputOptions& options, const std::vector<TokenId>& prompt)
      : OpenAiFormat({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, model, options) {
    if (options.token_ids) prompt_ = prompt;
  }

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    const ReplyDelta& reply = replies.front();
    Json choice = new_choice(0, reply.ending);
    choice["message"] = whole_message(reply.events);
    describe_tokens(reply.tokens, choice);

    Json body = new_body(usage);
    if (options().token_ids) body["prompt_token_ids"] = prompt_;
    body["choices"].push_back(std::move(choice));
    std::string text = to_text(body);
    if (const std::optional<int> alternatives = options().prompt_logprobs) {
      append_member(text, "prompt_logprobs", prompt_logprobs(reply.prompt_scores, *alternatives));
    }
    return text;
  }

  std::string stream_delta(size_t job, const ReplyDelta& delta, const Usage& usage) override {
    std::string events;
    const auto send = [&](Json chunk, Json choice, Json change) {
      choice["delta"] = std::move(change);
      chunk["choices"].push_back(std::move(choice));
      events += to_event(chunk);
    };

    if (!std::exchange(opened_, true)) {
      Json chunk = new_chunk(usage);
      if (options().token_ids) chunk["prompt_token_ids"] = prompt_;
      send(std::move(chunk), new_choice(job, {}), {{"role", "assistant"}, {"content", ""}});
    }

    // The tokens ride on the first chunk, which is an empty one if they brought no text.
    const bool has_token_details = !delta.tokens.empty() && (options().logprobs || options().token_ids);
    std::vector<Json> changes = deltas_.push(delta.events, delta.ending.has_value());
    if (changes.empty() && has_token_details) changes.push_back(Json::object());
    for (size_t index = 0; index < changes.size(); ++index) {
      Json choice = new_choice(job, {});
      if (index == 0) describe_tokens(delta.tokens, choice);
      send(new_chunk(usage), std::move(choice), std::move(changes[index]));
    }

    if (delta.ending) send(new_chunk(usage), new_choice(job, delta.ending), Json::object());
    return events;
  }

 private:
  Json score_json(const TokenScore& score) const {
    const std::string_view text = tokenizer().bytes(score.id);
    return {{"token", token_label(score.id)},
            {"logprob", logprob_number(score.logprob)},
            {"bytes", std::vector<uint8_t>(text.begin(), text.end())}};
  }

  void describe_tokens(const std::vector<ScoredToken>& tokens, Json& choice) const {
    if (options().token_ids) choice["token_ids"] = ids_of(tokens);
    const std::optional<int> alternatives = options().logprobs;
    if (!alternatives) return;
    Json& entries = choice["logprobs"]["content"] = Json::array();
    for (const ScoredToken& scored : tokens) {
      Json entry = score_json(scored.token);
      Json& top = entry["top_logprobs"] = Json::array();
      for (const TokenScore& score : likeliest(scored, *alternatives)) top.push_back(score_json(score));
      entries.push_back(std::move(entry));
    }
  }

  std::vector<TokenId> prompt_;
  bool opened_ = false;
  MessageDeltas deltas_;
};

std::optional<int> read_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int alternatives = top ? static_cast<int>(top.integer(0, kMaxTopLogprobs)) : 0;
  if (body["logprobs"].flag()) return alternatives;
  if (alternatives > 0) top.reject("needs logprobs to be true");
  return std::nullopt;
}

}  // namespace

std::unique_ptr<Answer> create_chat_completion(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = read_body(request.body, model);
  CommonOptions options = read_common_options(body, model);
  options.output.logprobs = read_logprobs(body);
  options.max_tokens = model.generator.window();
  for (const std::string_view key : {"max_tokens", "max_completion_tokens"}) {  // the newer name wins
    if (const Field field = body[key]) options.max_tokens = read_max_tokens(field, 1, model);
  }

  const Conversation conversation = read_conversation(body);
  GenerationRequest generation =
      make_request(model.chat_template.encode(conversation, model.tokenizer), body["messages"], options, model);
  auto format = std::make_unique<ChatFormat>(model, options.output, generation.prompt);
  ReplyParser parser = ReplyParser::for_chat(model.tokenizer, generation.prompt, options.stop_strings,
                                             {ToolSchemas(conversation.tools), allows_tool_calls(body)});
  std::vector<Job> jobs;
  jobs.push_back({std::move(generation), std::move(parser)});
  check_prompt_scores(jobs, body["prompt_logprobs"]);
  return generate(model.generator, std::move(jobs), std::move(format), options.output.delivery, request.wake);
}

}  // namespace sluice
