#pragma once

// MiniMax's markers. Their ids differ between tokenizers, so they are looked up with Tokenizer::find().

#include <string_view>

namespace sluice::marker {

inline constexpr std::string_view kEndOfTurn = "[e~[";
inline constexpr std::string_view kThinkOpen = "<mm:think>";
inline constexpr std::string_view kThinkClose = "</mm:think>";

}  // namespace sluice::marker
