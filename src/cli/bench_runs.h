#pragma once

// Timed requests, through the same Generator that the server uses. Prompts are random tokens.

#include "engine/generator.h"

namespace sluice {

// Tokens a second, from submitting the prompt to getting the first token of its reply.
double time_prefill(Generator& generator, const SamplingParams& sampling, int prompt_tokens);

struct DecodeRun {
  int streams = 1;
  int context_tokens = 0;
  int timed_tokens = 0;  // for each stream
};

inline constexpr int kWarmUpTokens = 16;

// Tokens a second over all the streams, timed from when every one of them has had kWarmUpTokens.
double time_decode(Generator& generator, const SamplingParams& sampling, const DecodeRun& run);

}  // namespace sluice
