// POST /v1/completions

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "api/endpoints.h"
#include "api/generation/admission.h"
#include "api/openai/format.h"
#include "api/prompt/jobs.h"
#include "api/request/body.h"
#include "api/rollout/routed_experts.h"
#include "api/wire.h"
#include "base/shared_list.h"
#include "text/utf8.h"

namespace sluice::api {
namespace {

// Charged to the request's memory when each choice repeats its prompt in the answer.
constexpr uint64_t kBytesPerEchoedByte = 4;
constexpr uint64_t kBytesPerEchoedId = 32;

struct Prompt {
  SharedList<TokenId> tokens;
  std::string text;  // with `echo` only
};

class CompletionFormat final : public OpenAiFormat {
 public:
  CompletionFormat(const ServedModel& model, const OutputOptions& options, std::vector<Prompt> prompts, int choices,
                   bool echo)
      : OpenAiFormat({"cmpl-", "text_completion", "text_completion"}, model, options),
        prompts_(std::move(prompts)),
        choices_(choices),
        written_(prompts_.size() * choices),
        echo_(echo) {}

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    std::string choices = "[";
    for (size_t job = 0; job < replies.size(); ++job) {
      std::string choice = to_text(next_choice(job, replies[job]));
      if (const std::optional<int> alternatives = options().prompt_logprobs) {
        append_member(choice, "prompt_logprobs", prompt_logprobs(replies[job].prompt_scores, *alternatives));
      }
      if (const std::optional<int> start = options().routed_experts_start) {
        const int prompt_tokens = static_cast<int>(prompts_[job / choices_].tokens.size());
        append_member(choice, "routed_experts", routed_experts_json(replies[job], prompt_tokens - *start, model()));
      }
      choices.append(choice).push_back(job + 1 < replies.size() ? ',' : ']');
    }
    Json body = new_body(usage);
    body.erase("choices");
    std::string text = to_text(body);
    append_member(text, "choices", choices);
    return text;
  }

  // A token that brings no text still gets a chunk: benchmarks time tokens by them.
  std::string stream_delta(size_t job, const ReplyDelta& delta, const Usage& usage) override {
    Json chunk = new_chunk(usage);
    chunk["choices"].push_back(next_choice(job, delta));
    return to_event(chunk);
  }

  std::string stream_progress(const Json& fields, const Usage& usage) override {
    return progress_chunk(fields, {{"text", ""}}, usage);
  }

 private:
  struct Written {
    bool anything = false;
    size_t characters = 0;  // of the tokens' labels, which is what `text_offset` counts
  };

  Json next_choice(size_t job, const ReplyDelta& delta) {
    const Prompt& prompt = prompts_[job / choices_];
    const bool first = !std::exchange(written_[job].anything, true);
    std::string text = first ? prompt.text : "";
    for (const text::ReplyEvent& event : delta.events) text += event.text;

    Json choice = new_choice(job, delta.ending);
    choice["text"] = std::move(text);
    if (options().token_ids) {
      if (first) choice["prompt_token_ids"] = prompt.tokens.copy();
      choice["token_ids"] = ids_of(delta.tokens);
    }
    if (const std::optional<int> alternatives = options().logprobs) {
      choice["logprobs"] = logprobs(job, delta, *alternatives, first && echo_);
    }
    return choice;
  }

  Json logprobs(size_t job, const ReplyDelta& delta, int alternatives, bool with_prompt) {
    Json columns = {{"tokens", Json::array()},
                    {"token_logprobs", Json::array()},
                    {"top_logprobs", Json::array()},
                    {"text_offset", Json::array()}};
    const auto add_row = [&](TokenId token, Json logprob, Json top) {
      const std::string label = token_label(token);
      columns["tokens"].push_back(label);
      columns["token_logprobs"].push_back(std::move(logprob));
      columns["top_logprobs"].push_back(std::move(top));
      columns["text_offset"].push_back(written_[job].characters);
      written_[job].characters += std::ranges::count_if(label, text::starts_character);
    };
    const auto add_scored = [&](const engine::ScoredToken& scored) {
      Json top = Json::object();
      top.emplace(token_label(scored.token.id), logprob_number(scored.token.logprob));
      for (const engine::TokenScore& score : likeliest(scored, alternatives)) {
        top.emplace(token_label(score.id), logprob_number(score.logprob));
      }
      add_row(scored.token.id, logprob_number(scored.token.logprob), std::move(top));
    };

    if (with_prompt) {
      add_row(prompts_[job / choices_].tokens.front(), nullptr, nullptr);  // nothing predicts the first token
      std::ranges::for_each(delta.prompt_scores, add_scored);
    }
    std::ranges::for_each(delta.tokens, add_scored);
    return columns;
  }

  std::vector<Prompt> prompts_;
  int choices_;  // for each prompt
  std::vector<Written> written_;
  bool echo_;
};

// `prompt` is text, token ids, or a list of either.
std::vector<Field> split_prompts(const Field& prompt, int choices) {
  if (!prompt.is_list() || prompt.size() == 0 || prompt.item(0).is_number()) return {prompt};
  if (prompt.size() * choices > kMaxReplies) {
    prompt.refuse(fmt::format("may hold at most {} prompts when n is {}", kMaxReplies / choices, choices));
  }
  return prompt.items();
}

std::vector<TokenId> read_prompt(const Field& field, const ServedModel& model) {
  if (field.is_string()) return model.tokenizer.encode(field.string());
  if (!field.is_list() && !field.is_packed()) field.refuse("must be a string or a list of token ids");
  return field.token_ids(model.generator.vocabulary());
}

}  // namespace

ParsedRequest parse_completion(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = open_body(request);
  CompletionOptions completion = read_completion_options(body, request);
  ReplyOptions& options = completion.options;
  const OutputOptions& output = completion.output;
  const bool echo = completion.echo;
  const Field text = body["prompt"];
  const Field ids = body["input_ids"];
  close_body(request, body, "completions");
  check_queue(request);

  const int choices = options.choices;
  std::vector<Prompt> prompts;
  std::vector<engine::GenerationRequest> requests;
  int64_t tokens = 0;
  for (const Field& field : split_prompts(ids ? ids : text, choices)) {
    requests.push_back(generation_request(read_prompt(field, model), options, model, field.path()));
    Prompt& prompt = prompts.emplace_back(Prompt{requests.back().prompt});
    tokens += std::ssize(prompt.tokens) * choices;
    if (tokens > kMaxPromptTokens) field.refuse(fmt::format("takes the request past {} tokens", kMaxPromptTokens));
    const bool as_sent = field.is_string() && !options.kept_prompt_tokens;
    if (echo) prompt.text = as_sent ? field.string() : model.tokenizer.decode(prompt.tokens);
    request.memory->keep(choices * (prompt.text.size() * kBytesPerEchoedByte +
                                    (output.token_ids ? prompt.tokens.size() * kBytesPerEchoedId : 0)));
  }
  ParsedJobs parsed = completion_jobs(std::move(requests), std::move(options), model);
  return {
      parsed.needs,
      [request, prepare = std::move(parsed.prepare), prompts = std::move(prompts), output, choices, echo]() mutable {
        std::vector<Job> jobs = prepare();
        check_prompt_scores(jobs, output.prompt_logprobs ? "prompt_logprobs" : "logprobs");
        return generate(request, std::move(jobs),
                        std::make_unique<CompletionFormat>(request.model, output, std::move(prompts), choices, echo),
                        output.delivery);
      }};
}

}  // namespace sluice::api
