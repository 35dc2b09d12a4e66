#include "engine/sequence.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sluice::engine {
namespace {

ScoredToken scored_token(const ops::SampleResult& result) {
  ScoredToken scored{{result.token, result.logprob, result.rank}};
  for (int place = 0; place < result.top_count; ++place) {
    scored.top.push_back({result.top_tokens[place], result.top_logprobs[place], place + 1});
  }
  return scored;
}

}  // namespace

Sequence::Sequence(RequestId id, GenerationRequest request, Generator::Listener listener)
    : id_(id),
      request_(std::move(request)),
      listener_(std::move(listener)),
      prompt_size_(static_cast<int>(request_.prompt.size())),
      first_pick_position_(request_.routed_experts_start.value_or(0)) {
  if (!request_.prompt_logprobs) keys_ = memory::block_keys(request_.prompt, request_.cache_salt, request_.media);
  if (wants_picks()) keys_.resize(std::min<size_t>(keys_.size(), first_pick_position_ / kBlockTokens));
}

std::span<const TokenId> Sequence::tokens(int first, int count) const {
  if (first >= prompt_size_) return std::span(reply_).subspan(first - prompt_size_, count);
  return std::span<const TokenId>(request_.prompt).subspan(first, count);
}

std::optional<Digest> Sequence::key_until(int end) const {
  const int blocks = end / kBlockTokens;
  if (blocks == 0 || blocks > std::ssize(keys_) || end > prompt_size_) return std::nullopt;
  if (end % kBlockTokens == 0) return keys_[blocks - 1];
  if (wants_picks()) return std::nullopt;
  return memory::partial_block_key(keys_[blocks - 1], tokens(0, end), media());
}

bool Sequence::continues(const Sequence& other, int end) const {
  const std::optional<Digest> key = key_until(end);
  return key && key == other.key_until(end);
}

// A row that is run again, after preemption or a late mask, counts once.
bool Sequence::note_prefilled(int first, int end) {
  if (end <= prefilled_until_) return false;
  prefilled_rows_ += end - std::max(first, prefilled_until_);
  prefilled_until_ = end;
  pending_.cached_tokens = cached_tokens();
  return end == prompt_size_;
}

void Sequence::report_prefill(int end, int rows, int rows_done) const {
  if (!request_.on_prefill || finished_ || !reply_.empty()) return;
  request_.on_prefill({.cached = std::max(end - rows - prefilled_rows_, 0), .processed = end - rows + rows_done});
}

void Sequence::start_logits_processor(int candidates, TaskQueue& threads) {
  if (!logits_processor_ && LogitsProcessor::is_needed(request_.logits_params))
    logits_processor_.emplace(request_, candidates, threads);
}

ops::LogitAdjustment Sequence::take_adjustment(int place) {
  if (place == 0) missed_draw_ = mask_pending();
  if (!logits_processor_ || missed_draw_) return {};
  if (place == 0) drafts_.resize(std::min<size_t>(drafts_.size(), logits_processor_->places_ready() - 1));
  if (place > std::ssize(drafts_)) return {};
  try {
    return logits_processor_->adjustment(place);
  } catch (const Error& error) {
    finish(FinishReason::kError, error.what());
    return {};
  }
}

int Sequence::most_drafts() const { return std::min(draft_depth().value_or(kMaxDrafts), greatest_size() - size() - 1); }

// A stop token needs no row, since nothing is drawn after it.
int Sequence::usable_drafts(std::span<const TokenId> drafts) const {
  if (logits_processor_ && (!logits_processor_->ready() || !logits_processor_->allows(drafts.front()))) return 0;
  const auto before_stop = std::ranges::find_first_of(drafts, request_.stop_tokens) - drafts.begin();
  return std::min(static_cast<int>(before_stop), most_drafts());
}

void Sequence::set_drafts(std::span<const TokenId> drafts) {
  drafts_.assign(drafts.begin(), drafts.end());
  if (logits_processor_ && !drafts.empty()) logits_processor_->look_ahead(drafts);
}

// A rejected draft's picks are overwritten by those of the token that takes its place.
void Sequence::note_picks(int first, int rows, std::span<const int32_t> picks) {
  picks_per_position_ = static_cast<int>(picks.size()) / rows;
  const size_t width = picks_per_position_;
  const int skipped = std::max(first_pick_position_ - first, 0);
  if (skipped >= rows) return;
  const size_t start = (first + skipped - first_pick_position_) * width;
  picks = picks.subspan(skipped * width);
  picks_.resize(std::max(picks_.size(), start + picks.size()));
  std::ranges::copy(picks, picks_.data() + start);
}

void Sequence::deliver() {
  const int noted = static_cast<int>(picks_.size() / picks_per_position_);
  const int positions = std::clamp(size() - 1 - first_pick_position_, 0, noted);
  const auto end = picks_.begin() + ptrdiff_t{positions} * picks_per_position_;
  pending_.routed_experts.assign(picks_.begin(), end);
  picks_.erase(picks_.begin(), end);
  first_pick_position_ += positions;
  listener_(std::exchange(pending_, {}));
}

bool Sequence::wants_prefill_logits(int position) const {
  if (position + 1 < prompt_size_) return request_.prompt_logprobs && position >= scored_rows_;
  return size() == prompt_size_ && request_.max_tokens > 0;
}

int Sequence::unread_rows(int first, int rows) const {
  int unread = 0;
  while (unread < rows && !wants_picks() && !wants_prefill_logits(first + unread)) ++unread;
  return unread;
}

ops::SampleRequest Sequence::request_for(int position) const {
  if (position + 1 < prompt_size_) {
    return {.forced_token = request_.prompt[position + 1], .top_count = request_.prompt_logprobs.value_or(0)};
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

int Sequence::accept(int position, std::span<const ops::SampleResult> results, int verified) {
  const std::vector<TokenId> drafts = std::exchange(drafts_, {});
  for (int place = 0; !finished_; ++place) {
    ops::SampleResult result = results[place];
    if (result.finite == 0) {
      // The tokens before it would have been delivered without drafts.
      if (place > 0) deliver();
      finish(FinishReason::kError, fmt::format("the model gave non-finite logits after position {}", position + place));
      return place;
    }
    if (position + 1 < prompt_size_) {
      pending_.prompt_scores.push_back(scored_token(result));
      ++scored_rows_;
      break;
    }
    if (missed_draw_) break;
    const bool is_draft = place < verified;
    if (is_draft) result.token = drafts[place];
    if (const std::optional<FinishReason> ending = append(result, place)) {
      finish(*ending);
      return place;
    }
    if (is_draft) continue;
    if (logits_processor_) logits_processor_->advance(std::span(reply_).last(place + 1));
    deliver();
    return place;
  }
  return 0;
}

std::optional<FinishReason> Sequence::append(const ops::SampleResult& result, int place) {
  reply_.push_back(result.token);
  pending_.tokens.push_back(scored_token(result));
  if (wants_sampling_masks()) pending_.tokens.back().sampling_mask = std::move(sampling_masks[place]);
  if (std::ranges::count(request_.stop_tokens, result.token) > 0) return FinishReason::kStop;
  return size() >= greatest_size() ? std::optional(FinishReason::kLength) : std::nullopt;
}

void Sequence::prefill_done() {
  if (request_.max_tokens == 0) finish(FinishReason::kLength);
}

void Sequence::finish(FinishReason reason, std::string error) {
  if (std::exchange(finished_, true)) return;
  if (reason == FinishReason::kError || reason == FinishReason::kCancelled) pending_ = {};
  pending_.finish = reason;
  pending_.error = std::move(error);
  deliver();
}

}  // namespace sluice::engine
