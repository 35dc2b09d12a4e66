// Request bodies, taken from the route to the last byte of the answer. No body may cause a 5xx, or an answer that is
// not JSON.

#include <algorithm>

#include "api/anthropic/routes.h"
#include "api/responses/routes.h"
#include "api/scripted_model.h"
#include "api/wire.h"
#include "fuzz/targets.h"
#include "fuzz/writer.h"
#include "text/markers.h"

namespace sluice {
namespace {

using Endpoint = api::ParsedRequest (*)(const api::ApiRequest&);

constexpr size_t kMostWrittenTokens = 60;
constexpr std::string_view kFreeReply =
    "Hm</mm:think>Yes é]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name=\"f\">]<]minimax[>[<a>1]<]minimax[>[</a>"
    "]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>[e~[";

// The one 5xx that the made-up replies can cause.
constexpr std::string_view kModelsFault = "compaction_failed";

// What the engine checks for itself.
void refuse_bad_prompt(const engine::GenerationRequest& request) {
  const auto is_unknown = [](TokenId token) { return token < 0 || token >= api::ScriptedGenerator::kVocabulary; };
  if (request.prompt.empty() || std::ranges::any_of(request.prompt, is_unknown)) throw InvalidInput("prompt", "is bad");
}

std::vector<TokenId> write_reply(const engine::GenerationRequest& request, const text::Tokenizer& tokenizer,
                                 std::string_view body) {
  if (!request.logits_params.constraint) return tokenizer.encode(kFreeReply);
  const std::vector<TokenId> closers = {*tokenizer.find(text::marker::kEndOfTurn),
                                        *tokenizer.find(text::marker::kThinkClose),
                                        *tokenizer.find(text::marker::kNamespace),
                                        '"',
                                        '}',
                                        ']'};
  const std::unique_ptr<TokenConstraint> constraint = request.logits_params.constraint();
  RandomWriter writer(body, tokenizer.size());
  std::vector<uint32_t> allowed(token_set_words(api::ScriptedGenerator::kVocabulary));
  std::vector<TokenId> tokens;
  while (tokens.size() < kMostWrittenTokens) {
    if (!constraint->fill(allowed)) std::ranges::fill(allowed, ~0U);
    tokens.push_back(writer.choose(allowed, closers));
    if (tokens.back() == closers.front()) break;
    constraint->advance(tokens.back());
  }
  return tokens;
}

engine::GenerationUpdate whole_reply(const engine::GenerationRequest& request, std::span<const TokenId> tokens) {
  const auto scored = [](TokenId token, std::optional<int> top) {
    const engine::TokenScore score{.id = token, .logprob = -1, .rank = 1};
    return engine::ScoredToken{score, std::vector(top.value_or(0), score)};
  };
  engine::GenerationUpdate update{.finish = engine::FinishReason::kLength};
  for (size_t index = 1; request.prompt_logprobs && index < request.prompt.size(); ++index) {
    update.prompt_scores.push_back(scored(request.prompt[index], request.prompt_logprobs));
  }
  for (const TokenId token : tokens.first(std::min<size_t>(tokens.size(), request.max_tokens))) {
    update.tokens.push_back(scored(token, request.logprobs));
    if (std::ranges::count(request.stop_tokens, token) == 0) continue;
    update.finish = engine::FinishReason::kStop;
    break;
  }
  return update;
}

void check_events(std::string_view stream) {
  promise(stream.ends_with("\n\n"), "a stream ends with a whole event", stream);
  promise(
      stream.find("\"server_error\"") == std::string_view::npos || stream.find(kModelsFault) != std::string_view::npos,
      "no body causes a server's error", stream);
  for (std::string_view rest = stream; !rest.empty(); rest.remove_prefix(rest.find('\n') + 1)) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    const bool is_json = line.starts_with("data: ") && Json::accept(line.substr(6));
    promise(is_json || line.empty() || line == "data: [DONE]" || line.starts_with("event: "), "events are JSON", line);
  }
}

// `run_engine` answers what has been submitted. A compaction submits its reply only after the summary.
void check_answer(api::Answer& answer, const std::function<void()>& run_engine) {
  std::string bytes;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    run_engine();
    const api::AnswerPart part = answer.take();
    if (part.error) throw api::ApiError(*part.error);
    bytes += part.bytes;
    if (!part.last) continue;
    return answer.streamed() ? check_events(bytes) : promise(Json::accept(bytes), "an answer is JSON", bytes);
  }
  promise(false, "an answer ends");
}

void exchange(Endpoint endpoint, std::string_view body) {
  static const api::ScriptedModel shared;  // for the parts that are slow to make
  const text::Tokenizer& tokenizer = shared.tokenizer;
  api::ScriptedGenerator engine;
  engine.vision_input = {.image_token = *tokenizer.find(text::marker::kImage),
                         .video_token = *tokenizer.find(text::marker::kVideo)};
  RequestId submitted = 0;
  engine.before_submit = [&](const engine::GenerationRequest& request) {
    refuse_bad_prompt(request);
    ++submitted;
  };
  // By default no URL is fetched. A video would start ffmpeg.
  const api::ServedModel model{
      .name = "m",
      .tokenizer = tokenizer,
      .chat_template = shared.chat_template,
      .generator = engine,
      .defaults = {.stop_tokens = {*tokenizer.find(text::marker::kEndOfTurn)}},
      .media = std::make_unique<media::MediaReader>(media::MediaOptions{.most_videos = 0}, *engine.vision_input)};
  std::unique_ptr<api::Answer> answer;
  const auto blaming_the_client = [](const auto& work) {
    try {
      work();
    } catch (const Error& error) {
      const api::ApiError refusal = api::to_api_error(error);
      promise(refusal.status() < 500 || refusal.code() == kModelsFault, "no body causes a 5xx", error.what());
      promise(Json::accept(api::openai_error(refusal)) && Json::accept(api::anthropic_error(refusal)),
              "a refusal is JSON");
      throw;
    }
  };
  blaming_the_client([&] { answer = endpoint({model, body, [] {}}).prepare(); });
  std::vector<TokenId> reply;
  RequestId answered = 0;
  const auto run_engine = [&] {
    for (const RequestId first = answered; answered < submitted; ++answered) {
      const engine::GenerationRequest request = engine.request(answered);
      if (answered == first) reply = write_reply(request, tokenizer, body);
      engine.send(answered, whole_reply(request, reply));
    }
  };
  blaming_the_client([&] { check_answer(*answer, run_engine); });
}

template <Endpoint endpoint>
void post(std::string_view body) {
  exchange(endpoint, body);
}

}  // namespace

std::vector<FuzzTarget> api_fuzz_targets() {
  return {{"chat", post<api::parse_chat_completion>},
          {"completions", post<api::parse_completion>},
          {"responses", post<api::parse_response>},
          {"compaction", post<api::parse_compaction>},
          {"messages", post<api::parse_message>},
          {"tokenize", post<api::parse_tokenize>},
          {"detokenize", post<api::at_once<api::detokenize>>}};
}

}  // namespace sluice
