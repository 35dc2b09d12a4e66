// POST /v1/chat/completions

#include <utility>

#include "api/chat_message.h"
#include "api/endpoints.h"
#include "api/jobs.h"
#include "api/openai_conversation.h"
#include "api/openai_format.h"
#include "api/openai_rules.h"
#include "api/wire.h"
#include "base/architecture.h"

namespace sluice {
namespace {

class ChatFormat final : public OpenAiFormat {
 public:
  ChatFormat(const ServedModel& model, const OutputOptions& options, const ReasoningStyle& style,
             const std::vector<Job>& jobs)
      : OpenAiFormat({"chatcmpl-", "chat.completion", "chat.completion.chunk"}, model, options),
        opened_(jobs.size()),
        writers_(jobs.size(), MessageWriter(style)) {
    if (options.token_ids) prompt_ = jobs.front().request.prompt;
  }

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    Json body = new_body(usage);
    if (options().token_ids) body["prompt_token_ids"] = prompt_;
    for (size_t job = 0; job < replies.size(); ++job) {
      Json choice = new_choice(job, replies[job].ending);
      choice["message"] = writers_[job].whole(replies[job].events);
      describe_tokens(replies[job].tokens, choice);
      body["choices"].push_back(std::move(choice));
    }
    std::string text = to_text(body);
    if (const std::optional<int> alternatives = options().prompt_logprobs) {
      append_member(text, "prompt_logprobs", prompt_logprobs(replies.front().prompt_scores, *alternatives));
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

    if (!opened_[job]) {
      opened_[job] = true;
      Json chunk = new_chunk(usage);
      if (!prompt_.empty()) chunk["prompt_token_ids"] = std::exchange(prompt_, {});
      send(std::move(chunk), new_choice(job, {}), {{"role", "assistant"}, {"content", ""}});
    }

    // The tokens ride on the first chunk, which is an empty one if they brought no text.
    const bool has_token_details = !delta.tokens.empty() && (options().logprobs || options().token_ids);
    std::vector<Json> changes = writers_[job].deltas(delta.events, delta.ending.has_value());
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
  std::vector<bool> opened_;
  std::vector<MessageWriter> writers_;
};

std::optional<int> read_logprobs(const Field& body) {
  const Field top = body["top_logprobs"];
  const int alternatives = top ? static_cast<int>(top.integer(0, kMaxTopLogprobs)) : 0;
  if (body["logprobs"].flag()) return alternatives;
  if (alternatives > 0) top.reject("needs logprobs to be true");
  return std::nullopt;
}

ReplyOptions read_options(const Field& body, const ServedModel& model) {
  ReplyOptions options = read_common_options(body, model);
  options.logprobs = read_logprobs(body);
  for (const std::string_view key : {"max_tokens", "max_completion_tokens"}) {  // the newer name wins
    if (const Field field = body[key]) options.max_tokens = read_max_tokens(field, 1, model);
  }
  options.kept_prompt_tokens = read_kept_prompt_tokens(body, options.max_tokens, model);
  read_chat_rules(body, model, options.rules);
  return options;
}

std::vector<Job> read_jobs(const Field& body, const ReplyOptions& options, const ServedModel& model) {
  const Field ids = body["input_ids"];
  if (!ids) return chat_jobs(read_conversation(body), options, model);
  return chat_jobs(ids.token_ids(model.generator.vocabulary()), read_tools(body), options, model, ids.path());
}

}  // namespace

std::unique_ptr<Answer> create_chat_completion(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = read_body(request.body, model);
  const ReplyOptions options = read_options(body, model);
  const OutputOptions output = read_output_options(body, options);
  const ReasoningStyle style = read_reasoning_style(body);

  std::vector<Job> jobs = read_jobs(body, options, model);
  for (Job& job : jobs) {
    if (job.repeats_prompt) job.request.prompt_logprobs.reset();  // the reply gives them once
  }
  check_prompt_scores(jobs, body["prompt_logprobs"]);
  auto format = std::make_unique<ChatFormat>(model, output, style, jobs);
  return generate(request, std::move(jobs), std::move(format), output.delivery);
}

}  // namespace sluice
