#include "engine/sequence.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "memory/block_keys.h"

namespace sluice {
namespace {

ScoredToken scored_token(const SampleResult& result) {
  ScoredToken scored{{result.token, result.logprob, result.rank}};
  for (int place = 0; place < result.top_count; ++place) {
    scored.top.push_back({result.top_tokens[place], result.top_logprobs[place], place + 1});
  }
  return scored;
}

}  // namespace

Sequence::Sequence(RequestId id, GenerationRequest request, Generator::Listener listener)
    : id_(id), request_(std::move(request)), listener_(std::move(listener)), prompt_size_(size()) {
  if (!request_.prompt_logprobs) keys_ = block_keys(request_.prompt, request_.cache_salt, request_.media);
}

// A row that is run again, after a pause or a late mask, counts once.
bool Sequence::note_read(int first, int end) {
  if (end <= read_until_) return false;
  read_rows_ += end - std::max(first, read_until_);
  read_until_ = end;
  pending_.cached_tokens = cached_tokens();
  return end == prompt_size_;
}

void Sequence::start_steering(int candidates, MaskThreads& threads) {
  if (!guide_ && Guide::is_needed(request_.steering)) guide_.emplace(request_, candidates, threads);
}

LogitAdjustment Sequence::take_adjustment() {
  missed_draw_ = mask_pending();
  if (!guide_ || missed_draw_) return {};
  try {
    return guide_->adjustment();
  } catch (const Error& error) {
    finish(FinishReason::kError, error.what());
    return {};
  }
}

bool Sequence::wants_prompt_row(int position) const {
  if (position + 1 < prompt_size_) return request_.prompt_logprobs && position >= scored_rows_;
  return size() == prompt_size_ && request_.max_tokens > 0;
}

SampleRequest Sequence::request_for(int position) const {
  if (position + 1 < prompt_size_) {
    return {.forced_token = tokens()[position + 1], .top_count = request_.prompt_logprobs.value_or(0)};
  }
  const SamplingParams& sampling = request_.sampling;
  return {.seed = sampling.seed,
          .position = position + 1,
          .temperature = sampling.temperature,
          .top_k = sampling.top_k,
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .top_count = request_.logprobs.value_or(-1)};
}

void Sequence::accept(int position, const SampleResult& result) {
  if (finished_) return;
  if (result.finite == 0) {
    finish(FinishReason::kError, fmt::format("the model gave non-finite logits after position {}", position));
    return;
  }
  if (position + 1 < prompt_size_) {
    pending_.prompt_scores.push_back(scored_token(result));
    ++scored_rows_;
    return;
  }
  if (missed_draw_) return;
  request_.prompt.push_back(result.token);
  pending_.tokens.push_back(scored_token(result));
  if (std::ranges::count(request_.stop_tokens, result.token) > 0) {
    finish(FinishReason::kStop);
  } else if (size() - prompt_size_ >= request_.max_tokens) {
    finish(FinishReason::kLength);
  } else {
    if (guide_) guide_->advance(result.token);
    listener_(std::exchange(pending_, {}));
  }
}

void Sequence::prompt_done() {
  if (request_.max_tokens == 0) finish(FinishReason::kLength);
}

void Sequence::finish(FinishReason reason, std::string error) {
  if (std::exchange(finished_, true)) return;
  if (reason == FinishReason::kError || reason == FinishReason::kCancelled) pending_ = {};
  pending_.finish = reason;
  pending_.error = std::move(error);
  listener_(std::move(pending_));
}

}  // namespace sluice
