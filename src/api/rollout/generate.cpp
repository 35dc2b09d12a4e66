// POST /inference/v1/generate

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <utility>

#include "api/generation/admission.h"
#include "api/openai/format.h"
#include "api/prompt/jobs.h"
#include "api/request/body.h"
#include "api/rollout/routed_experts.h"
#include "api/rollout/routes.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

class GenerateFormat final : public OpenAiFormat {
 public:
  GenerateFormat(const ServedModel& model, const OutputOptions& options, const engine::GenerationRequest& request)
      : OpenAiFormat({"", "generation", "generation"}, model, options),
        prompt_tokens_(static_cast<int>(request.prompt.size())),
        has_masks_(request.sampling_masks) {}

  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    std::vector<std::string> choices;
    for (const ReplyDelta& reply : replies) {
      std::string& choice = choices.emplace_back(choice_text(choices.size(), reply));
      if (const std::optional<int> start = options().routed_experts_start) {
        append_member(choice, "routed_experts", routed_experts_json(reply, prompt_tokens_ - *start, model()));
      }
    }
    std::string text = with_choices(new_body(usage), choices);
    const std::optional<int> top = options().prompt_logprobs;
    append_member(text, "prompt_logprobs", top ? prompt_logprobs(replies.front().prompt_scores, *top) : "null");
    return text;
  }

  std::string stream_delta(size_t job, const ReplyDelta& delta, const Usage& usage) override {
    std::string choice = choice_text(job, delta);
    if (options().routed_experts_start) add_routes_at_the_end(job, delta, choice);
    return "data: " + with_choices(new_chunk(usage), {choice}) + "\n\n";
  }

  std::string stream_progress(const Json& fields, const Usage& usage) override {
    return progress_chunk(fields, {{"token_ids", Json::array()}}, usage);
  }

 private:
  struct Streamed {
    int tokens = 0;
    std::vector<uint16_t> routed_experts;
  };

  // As in vLLM, a choice's last chunk has all of its routes.
  void add_routes_at_the_end(size_t job, const ReplyDelta& delta, std::string& choice) {
    Streamed& streamed = streamed_[job];
    streamed.tokens += static_cast<int>(delta.tokens.size());
    std::ranges::copy(delta.routed_experts, std::back_inserter(streamed.routed_experts));
    if (!delta.ending) return;
    const int tokens = prompt_tokens_ - options().routed_experts_start.value_or(0) + streamed.tokens;
    append_member(choice, "routed_experts",
                  routed_experts_json({.routed_experts = std::move(streamed.routed_experts)}, tokens, model()));
  }

  std::string with_choices(Json envelope, const std::vector<std::string>& choices) const {
    envelope.erase("choices");
    envelope["request_id"] = id();
    std::string text = to_text(envelope);
    append_member(text, "choices", fmt::format("[{}]", fmt::join(choices, ",")));
    return text;
  }

  static Json score_json(const engine::TokenScore& score) {
    return {{"token_id", score.id}, {"logprob", logprob_number(score.logprob)}, {"rank", score.rank}};
  }

  // Masks are written as text, since a tree of them would take many times the memory.
  std::string choice_text(size_t job, const ReplyDelta& delta) const {
    Json choice = new_choice(job, delta.ending);
    choice["token_ids"] = ids_of(delta.tokens);
    if (const std::optional<int> alternatives = options().logprobs) {
      Json& content = choice["logprobs"]["content"] = Json::array();
      for (const engine::ScoredToken& scored : delta.tokens) {
        Json& top = content.emplace_back(score_json(scored.token))["top_logprobs"] = Json::array();
        for (const engine::TokenScore& score : likeliest(scored, *alternatives)) top.push_back(score_json(score));
      }
    }
    std::string masks = has_masks_ ? "[" : "null";
    for (const engine::ScoredToken& scored : has_masks_ ? delta.tokens : std::span<const engine::ScoredToken>()) {
      fmt::format_to(std::back_inserter(masks), "{}[{}]", masks.size() > 1 ? "," : "",
                     fmt::join(scored.sampling_mask, ","));
    }
    std::string text = to_text(choice);
    append_member(text, "sampling_mask", has_masks_ ? masks + ']' : masks);
    return text;
  }

  int prompt_tokens_;
  bool has_masks_;
  std::map<size_t, Streamed> streamed_;  // by job
};

// Otherwise each token's mask would be the whole vocabulary.
bool filters_tokens(const engine::SamplingParams& sampling) {
  return sampling.temperature == 0 || sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0;
}

}  // namespace

ParsedRequest parse_generate(const ApiRequest& request) {
  const ServedModel& model = request.model;
  const Field body = open_body(request);
  body["features"].allow_only();
  CompletionOptions completion = read_generate_options(body, request);
  const Field ids = body["token_ids"];
  if (!ids) ids.refuse("is required, and must be a list of token ids");
  std::vector<TokenId> prompt = ids.token_ids(model.generator.vocabulary());
  close_body(request, body, "/inference/v1/generate");
  check_queue(request);

  engine::GenerationRequest generation = generation_request(std::move(prompt), completion.options, model, ids.path());
  generation.sampling_masks = model.rollout.sampling_masks && filters_tokens(generation.sampling);
  ParsedJobs parsed = completion_jobs({generation}, std::move(completion.options), model);
  return {parsed.needs, [request, prepare = std::move(parsed.prepare), output = std::move(completion.output)] {
            std::vector<Job> jobs = prepare();
            check_prompt_scores(jobs, "prompt_logprobs");
            auto format = std::make_unique<GenerateFormat>(request.model, output, jobs.front().request);
            return generate(request, std::move(jobs), std::move(format), output.delivery);
          }};
}

}  // namespace sluice::api
