#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/generation/generation.h"
#include "api/openai/request.h"
#include "api/served_model.h"
#include "text/json/json.h"

namespace sluice::api {

// What the replies of OpenAI's chat and completions routes have in common.
class OpenAiFormat : public ReplyFormat {
 public:
  std::string id() const final { return id_; }
  std::string stream_end(const Usage& usage) final;
  std::string stream_error(const ApiError& error) final;

 protected:
  struct Names {
    std::string_view id_prefix, body_object, chunk_object;
  };

  OpenAiFormat(const Names& names, const ServedModel& model, OutputOptions options);

  const ServedModel& model() const { return model_; }
  const OutputOptions& options() const { return options_; }
  const text::Tokenizer& tokenizer() const { return model_.tokenizer; }

  // Both leave `choices` empty.
  Json new_body(const Usage& usage) const;
  Json new_chunk(const Usage& usage) const;
  // With `index`, `finish_reason`, `stop_reason`, and a null `logprobs`.
  Json new_choice(size_t index, const std::optional<Ending>& ending) const;
  // Clients read a chunk's first choice without looking, so this event has one, with `nothing` in it.
  std::string progress_chunk(const Json& fields, const Json& nothing, const Usage& usage) const;

  // A token as log-probabilities name it: its text, or "token_id:N".
  std::string token_label(TokenId token) const;
  // vLLM's `prompt_logprobs`: null, and then for each token {id: {logprob, rank, decoded_token}}.
  // As JSON text: a tree of it would take several times the memory.
  std::string prompt_logprobs(std::span<const engine::ScoredToken> scores, int alternatives) const;

 private:
  Json envelope(std::string_view object) const;

  Names names_;
  const ServedModel& model_;
  OutputOptions options_;
  std::string id_;
  int64_t created_;
};

// A float becomes a double, which is exact, and then printed with enough digits to be read back bit for bit. JSON has
// no infinity; OpenAI writes -9999.
double logprob_number(float logprob);

// The likeliest `count` tokens, or all that the engine gave.
std::span<const engine::TokenScore> likeliest(const engine::ScoredToken& scored, int count);

std::vector<TokenId> ids_of(std::span<const engine::ScoredToken> tokens);

}  // namespace sluice::api
