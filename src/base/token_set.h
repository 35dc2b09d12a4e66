#pragma once

// A set of tokens is an array of words, in which token t is bit t % 32 of word t / 32.

#include <cstdint>

#include "base/numeric.h"

namespace sluice {

constexpr int token_set_words(int vocabulary) { return (vocabulary + 31) / 32; }

SLUICE_HOST_DEVICE bool has_token(const uint32_t* set, TokenId token) {
  return ((set[token / 32] >> (token % 32)) & 1U) != 0;
}

inline void add_token(uint32_t* set, TokenId token) { set[token / 32] |= 1U << (token % 32); }
inline void remove_token(uint32_t* set, TokenId token) { set[token / 32] &= ~(1U << (token % 32)); }

}  // namespace sluice
