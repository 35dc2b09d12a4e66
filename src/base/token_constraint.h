#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "base/numeric.h"

namespace sluice {

// Follows one reply and says which tokens may come next. What it allows depends only on the tokens that it holds. It is
// used by one thread at a time, though not always the same one. It may be slow, and if it throws only its own request
// fails.
//
// To check drafts, a caller alternates fill() and advance() along them, and rewinds those that were not kept.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Writes all of `allowed`, a set of tokens as in base/token_set.h. If every token is allowed, it may return false
  // and write nothing instead.
  virtual bool fill(std::span<uint32_t> allowed) = 0;
  // `token` must be one that is allowed.
  virtual void advance(TokenId token) = 0;
  // Takes back the last `count` tokens.
  virtual void rewind(int count) = 0;
};

// Makes a constraint at the start of a reply. Any thread may call it, once for each reply.
using ConstraintMaker = std::function<std::unique_ptr<TokenConstraint>()>;

}  // namespace sluice
