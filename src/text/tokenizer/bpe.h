#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/numeric.h"

namespace sluice::text {

// Byte-pair encoding: a word starts as one token for each byte, and the neighbours with the earliest merge are joined,
// leftmost first, until none has a merge. A long word is merged in pieces, so it needs little memory beside its tokens.
// Methods may be called from any thread.
class Bpe {
 public:
  // `tokens` must outlive this. Throws Error if a byte has no token, or a merge names a token that does not exist.
  Bpe(std::span<const std::string> tokens, std::span<const std::pair<std::string, std::string>> merges);

  void encode(std::string_view word, std::vector<TokenId>& out) const;
  std::optional<TokenId> find(std::string_view bytes) const;

 private:
  static constexpr TokenId kNone = -1;

  struct Merge {
    TokenId left = kNone;  // kNone in an empty slot
    TokenId right = kNone;
    TokenId result = kNone;
    uint32_t rank = 0;
  };

  size_t slot(TokenId left, TokenId right) const;
  void merge(std::string_view word, std::vector<TokenId>& out) const;
  void merge_in_pieces(std::string_view word, std::vector<TokenId>& out) const;

  std::span<const std::string> tokens_;
  std::unordered_map<std::string_view, TokenId> ids_;
  std::array<TokenId, 256> byte_ids_{};
  std::vector<Merge> merges_;  // open addressing, a power of two in size and at most half full
  // By id: merging the token's own bytes gives that token, which the merges do not promise. Most words are one token,
  // and skip the merging. It is filled at the start, so that no text's speed depends on what others have sent.
  std::vector<bool> reachable_;
};

}  // namespace sluice::text
