#include "text/grammar/reply_tokens.h"

#include "base/fail.h"
#include "base/token_set.h"
#include "text/grammar/ebnf.h"
#include "text/markers.h"

namespace sluice {
namespace {

TokenId token_for(const Tokenizer& tokenizer, std::string_view marker) {
  if (const std::optional<TokenId> token = tokenizer.find(marker)) return *token;
  throw InvalidInput("", fmt::format("replies cannot be constrained, since the model has no token {}", marker));
}

}  // namespace

MarkerTokens::MarkerTokens(const Tokenizer& tokenizer, std::string_view marker)
    : marker_(marker), id_(token_for(tokenizer, marker)) {
  for (TokenId token = 0; token < tokenizer.size(); ++token) {
    const std::string_view text = tokenizer.bytes(token);
    if (token == id_ || text.find(marker.back()) == std::string_view::npos) continue;
    if (text.find(marker) != std::string_view::npos) endings_.push_back({token, 0, !text.ends_with(marker)});
    for (size_t begun = 1; begun < marker.size(); ++begun) {
      if (text.starts_with(marker.substr(begun)))
        endings_.push_back({token, begun, begun + text.size() > marker.size()});
    }
  }
}

void MarkerTokens::bar(std::string_view text, bool overruns_only, uint32_t* allowed) const {
  for (const auto& [token, begun, overruns] : endings_) {
    if ((overruns || !overruns_only) && text.ends_with(marker_.substr(0, begun))) remove_token(allowed, token);
  }
}

ReplyTokens::ReplyTokens(const Tokenizer& source)
    : tokenizer(source),
      end_of_turn(token_for(source, marker::kEndOfTurn)),
      think_open(token_for(source, marker::kThinkOpen)),
      think_close(source, marker::kThinkClose),
      call(source, marker::kNamespace),
      ordinary(token_set_words(source.size())) {
  for (TokenId token = 0; token < source.size(); ++token) add_token(ordinary.data(), token);
  remove_token(ordinary.data(), call.id());
  for (const std::string_view control : marker::kControl) {
    if (const std::optional<TokenId> token = source.find(control)) remove_token(ordinary.data(), *token);
  }
}

std::string_view ReplyTokens::grammar_text(TokenId token) const {
  if (token == call.id()) return {&kMarkerByte, 1};
  const std::string_view text = tokenizer.bytes(token);
  return has_token(ordinary.data(), token) && text.find(kMarkerByte) == std::string_view::npos ? text : "";
}

}  // namespace sluice
