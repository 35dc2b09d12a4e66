#pragma once

// MiniMax's tokenizer, with the ids that Hugging Face's `tokenizers` gives: added tokens are cut out of the raw text,
// and what lies between them goes through NFC, the file's regex and byte-level BPE. A tokenizer.json with any other
// pipeline is refused.
//
// Its tables are built at start-up and never change. Unlike `tokenizers` it keeps no cache of words, since the time
// that a text took would then tell what other API keys had sent.

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace sluice::text {

// Every method may be called from any thread.
class Tokenizer {
 public:
  // Decides whether the added token spelled at this byte offset of the text is that token, or only text.
  using AddedTokenFilter = std::function<bool(TokenId id, size_t offset)>;

  // Takes the text of tokenizer.json. Throws Error, naming the part, if it is malformed or asks for another pipeline.
  explicit Tokenizer(std::string_view tokenizer_json);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Adds no bos or eos. Throws InvalidInput, with no field, unless `text` is UTF-8.
  std::vector<TokenId> encode(std::string_view text, const AddedTokenFilter& accept = {}) const;
  // The same, added to `out`. A vector that grows holds its tokens twice, so reserve a token for each byte first: the
  // system gives no memory to the part that stays unused.
  void encode_into(std::string_view text, const AddedTokenFilter& accept, std::vector<TokenId>& out) const;
  // Special tokens are printed like any other. Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const TokenId> tokens) const;

  // May be part of a character (see Utf8Stream). Empty for an id that has no text.
  std::string_view bytes(TokenId id) const;
  bool is_special(TokenId id) const;
  // Ids from 0 to size() - 1 have text. A model may have more logit rows; those must never be sampled.
  int size() const;
  // The one token, added or ordinary, whose bytes are `text`.
  std::optional<TokenId> find(std::string_view text) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace sluice::text
