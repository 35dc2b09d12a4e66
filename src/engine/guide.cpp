#include "engine/guide.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/architecture.h"
#include "base/fail.h"

namespace sluice {
namespace {

using TokenSet = std::vector<uint32_t>;

bool is_empty(const TokenSet& set) {
  return std::ranges::all_of(set, [](uint32_t word) { return word == 0; });
}

}  // namespace

void check_steering(const Steering& steering, int vocabulary) {
  const auto require = [](bool holds, const char* field, std::string_view rule) {
    if (!holds) throw InvalidInput(field, fmt::format("{} {}", field, rule));
  };
  const auto check_token = [&](TokenId token, const char* field) {
    if (token >= 0 && token < vocabulary) return;
    require(false, field, fmt::format("has token id {}, outside the vocabulary of {}", token, vocabulary));
  };
  for (const TokenId token : steering.allowed_tokens) check_token(token, "allowed_token_ids");
  for (const std::vector<TokenId>& word : steering.bad_words) {
    require(!word.empty(), "bad_words", "must not hold an empty word");
    for (const TokenId token : word) check_token(token, "bad_words");
  }
  require(steering.logit_bias.size() <= kMaxBiasedTokens, "logit_bias",
          fmt::format("may name at most {} tokens", kMaxBiasedTokens));
  for (const auto& [token, bias] : steering.logit_bias) {
    check_token(token, "logit_bias");
    require(std::isfinite(bias), "logit_bias", "must be finite");
  }
  require(std::isfinite(steering.repetition_penalty) && steering.repetition_penalty > 0, "repetition_penalty",
          "must be above 0");
  require(std::abs(steering.frequency_penalty) <= 2, "frequency_penalty", "must be from -2 to 2");
  require(std::abs(steering.presence_penalty) <= 2, "presence_penalty", "must be from -2 to 2");
}

// Belongs to whoever runs prepare() while `ready` is false, and to the engine's thread otherwise.
class Guide::State {
 public:
  State(const GenerationRequest& request, int candidates)
      : steering_(request.steering), stop_tokens_(request.stop_tokens), candidates_(candidates) {
    if (!steering_.allowed_tokens.empty()) listed_ = set_of(steering_.allowed_tokens);
    if (steering_.repetition_penalty != 1) repeated_ = set_of(request.prompt);
    for (const auto& [token, bias] : steering_.logit_bias) {
      if (token < candidates_) edit_for(token).bias = bias;
    }
  }

  void add(TokenId token) {
    reply_.push_back(token);
    if (!repeated_.empty()) add_token(repeated_.data(), token);
    if (steering_.frequency_penalty == 0 && steering_.presence_penalty == 0) return;
    if (counts_.size() == kMaxPenalizedTokens && !counts_.contains(token)) return;
    const auto count = static_cast<float>(++counts_[token]);
    edit_for(token).penalty = steering_.frequency_penalty * count + steering_.presence_penalty;
  }

  void prepare() {
    try {
      fill_mask();
    } catch (const std::exception& error) {
      error_ = error.what();
    }
    ready = true;
  }

  LogitAdjustment adjustment() const {
    if (error_) fail("the reply cannot go on after {} tokens: {}", reply_.size(), *error_);
    return {.allowed = masked_ ? allowed_.data() : nullptr,
            .repeated = repeated_.empty() ? nullptr : repeated_.data(),
            .edits = edits_.data(),
            .edit_count = static_cast<int32_t>(edits_.size()),
            .repetition_penalty = steering_.repetition_penalty};
  }

  std::atomic<bool> ready = false;

 private:
  TokenSet set_of(std::span<const TokenId> tokens) const {
    TokenSet set(token_set_words(candidates_));
    for (const TokenId token : tokens) {
      if (token < candidates_) add_token(set.data(), token);
    }
    return set;
  }

  TokenEdit& edit_for(TokenId token) {
    const auto place = std::ranges::lower_bound(edits_, token, {}, &TokenEdit::token);
    return place != edits_.end() && place->token == token ? *place : *edits_.insert(place, {token});
  }

  bool ask_constraint() {
    if (!steering_.constraint) return false;
    if (reply_.empty()) {
      constraint_ = steering_.constraint();
    } else {
      constraint_->advance(reply_.back());
    }
    return constraint_->fill(allowed_);
  }

  void start_mask() {
    if (!std::exchange(masked_, true)) std::ranges::fill(allowed_, ~0U);
    if (candidates_ % 32 != 0) allowed_.back() &= (1U << (candidates_ % 32)) - 1;
  }

  // Returns whether the token had been allowed.
  bool bar(TokenId token) {
    start_mask();
    if (token < 0 || token >= candidates_ || !has_token(allowed_.data(), token)) return false;
    remove_token(allowed_.data(), token);
    return true;
  }

  void fill_mask() {
    allowed_.resize(token_set_words(candidates_));
    masked_ = ask_constraint();
    if (masked_ || !listed_.empty()) start_mask();
    for (size_t word = 0; word < listed_.size(); ++word) allowed_[word] &= listed_[word];
    for (const std::vector<TokenId>& word : steering_.bad_words) {
      const bool is_next =
          word.size() <= reply_.size() + 1 && std::equal(word.rbegin() + 1, word.rend(), reply_.rbegin());
      if (is_next) bar(word.back());
    }
    if (masked_ && is_empty(allowed_)) throw Error("the request's constraints leave no token to choose");

    if (std::ssize(reply_) >= steering_.min_tokens) return;
    for (const TokenId token : stop_tokens_) {
      if (bar(token) && is_empty(allowed_)) add_token(allowed_.data(), token);
    }
  }

  Steering steering_;
  std::vector<TokenId> stop_tokens_;
  int candidates_;
  std::vector<TokenId> reply_;
  std::unique_ptr<TokenConstraint> constraint_;
  std::unordered_map<TokenId, int> counts_;
  std::vector<TokenEdit> edits_;
  TokenSet listed_;    // empty without allowed_tokens
  TokenSet repeated_;  // empty without a repetition penalty
  TokenSet allowed_;
  bool masked_ = false;  // whether `allowed_` counts for the next token
  std::optional<std::string> error_;
};

bool Guide::is_needed(const Steering& steering) {
  return steering.constraint || !steering.allowed_tokens.empty() || !steering.bad_words.empty() ||
         steering.min_tokens > 0 || !steering.logit_bias.empty() || steering.repetition_penalty != 1 ||
         steering.frequency_penalty != 0 || steering.presence_penalty != 0;
}

Guide::Guide(const GenerationRequest& request, int candidates, MaskThreads& threads)
    : state_(std::make_shared<State>(request, candidates)), threads_(request.steering.constraint ? &threads : nullptr) {
  prepare();
}

bool Guide::ready() const { return state_->ready; }

LogitAdjustment Guide::adjustment() const { return state_->adjustment(); }

void Guide::advance(TokenId token) {
  state_->add(token);
  prepare();
}

void Guide::prepare() {
  if (threads_ == nullptr) return state_->prepare();
  state_->ready = false;
  threads_->post([state = state_] { state->prepare(); });
}

}  // namespace sluice
