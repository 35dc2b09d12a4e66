#pragma once

#include <cstdint>
#include <functional>

#include "text/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::api {

// Estimates that need no chat template, and fetch no media.
int64_t rough_tokens(const text::Message& message, const text::Tokenizer& tokenizer);
int64_t rough_tokens(const text::Conversation& conversation, const text::Tokenizer& tokenizer);

// Drops the oldest turns of a conversation that has over `most_tokens`, until it fits or only the last turn is left.
// Instructions stay, and so does the latest user message. `size_of` counts a conversation's tokens.
//
// The cut moves in steps of a quarter of `window`, counted from the conversation's start. So the turns that follow
// are cut at the same place, and find their prefix cached.
void drop_oldest_turns(text::Conversation& conversation, int64_t most_tokens, int window,
                       const text::Tokenizer& tokenizer,
                       const std::function<int64_t(const text::Conversation&)>& size_of);

}  // namespace sluice::api
