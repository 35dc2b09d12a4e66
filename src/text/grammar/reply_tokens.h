#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace sluice {

// A marker's token, and the ordinary tokens that could spell it instead.
class MarkerTokens {
 public:
  // Throws InvalidInput if the tokenizer has no token for `marker`.
  MarkerTokens(const Tokenizer& tokenizer, std::string_view marker);

  TokenId id() const { return id_; }

  // Both take from `allowed` the tokens that, after `text`, would finish spelling the marker: all of them, or those
  // that would also go on past its end.
  void bar_spelling(std::string_view text, uint32_t* allowed) const { bar(text, /*overruns_only=*/false, allowed); }
  void bar_overruns(std::string_view text, uint32_t* allowed) const { bar(text, /*overruns_only=*/true, allowed); }

 private:
  struct Ending {
    TokenId token;
    size_t begun;  // how many of the marker's bytes come before the token
    bool overruns;
  };

  void bar(std::string_view text, bool overruns_only, uint32_t* allowed) const;

  std::string_view marker_;
  TokenId id_;
  std::vector<Ending> endings_;
};

// What constraints need to know of a tokenizer.
struct ReplyTokens {
  explicit ReplyTokens(const Tokenizer& source);

  // A token's text in a grammar.
  std::string_view grammar_text(TokenId token) const;

  const Tokenizer& tokenizer;
  TokenId end_of_turn;
  TokenId think_open;
  MarkerTokens think_close;
  MarkerTokens call;
  std::vector<uint32_t> ordinary;  // all but the markers of turns, media and calls
};

}  // namespace sluice
