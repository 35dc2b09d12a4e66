#pragma once

#include <string>
#include <string_view>

namespace sluice {

// A tokenizer.json with the release's pipeline and markers, and a vocabulary of the 256 bytes and a few merges.
std::string small_tokenizer();

// A chat template with the release's turns, thinking prefixes and tool markup, and none of its instructions.
std::string_view small_chat_template();

}  // namespace sluice
