#include "engine/sampling/rescorer.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace sluice::engine {
namespace {

void adjust_logits(std::span<float> logits, const ops::LogitAdjustment& adjustment) {
  std::span edits(adjustment.edits, adjustment.edit_count);
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    const bool is_edited = !edits.empty() && edits.front().token == token;
    logits[token] = ops::adjusted_logit(adjustment, logits[token], is_edited ? edits.front() : ops::TokenEdit{token});
    if (is_edited) edits = edits.subspan(1);
  }
}

// The candidates that a draw may take, as ranking keys.
class KeptTokens {
 public:
  KeptTokens(std::span<const float> logits, float best, float temperature) : probabilities_(logits.size()) {
    keys.reserve(logits.size());
    for (TokenId token = 0; token < std::ssize(logits); ++token) {
      probabilities_[token] = ops::relative_probability(logits[token], best, temperature);
      if (std::isfinite(logits[token])) keys.push_back(ops::ranking_key(logits[token], token));
    }
  }

  void filter(const ops::SampleRequest& request) {
    if (request.top_k > 0 && request.top_k < std::ssize(keys)) {
      std::ranges::nth_element(keys, keys.begin() + request.top_k, std::greater());
      keys.resize(request.top_k);
    }
    if (request.top_p < 1) keep_nucleus(request.top_p);
    std::erase_if(keys, [&](uint64_t key) { return probabilities_[ops::ranked_index(key)] < request.min_p; });
  }

  uint64_t mass_of(std::span<const uint64_t> some) const {
    uint64_t mass = 0;
    for (const uint64_t key : some) mass += ops::probability_mass(probabilities_[ops::ranked_index(key)]);
    return mass;
  }

  std::vector<uint64_t> keys;

 private:
  // A search by halves, which orders no more of the keys than it must.
  void keep_nucleus(float top_p) {
    const uint64_t total = mass_of(keys);
    uint64_t kept_mass = 0;
    auto kept_end = keys.begin();
    for (auto end = keys.end(); kept_end != end;) {
      const auto middle = kept_end + (end - kept_end) / 2;
      std::nth_element(kept_end, middle, end, std::greater());
      if (const uint64_t before = kept_mass + mass_of({kept_end, middle}); ops::within_top_p(before, total, top_p)) {
        kept_end = middle + 1;
        kept_mass = before + mass_of({middle, kept_end});
      } else {
        end = middle;
      }
    }
    keys.erase(kept_end, keys.end());
  }

  std::vector<float> probabilities_;
};

}  // namespace

std::vector<TokenId> rescore(std::span<float> logits, const ops::SampleRequest& request,
                             const ops::LogitAdjustment& adjustment, ops::SampleResult& result) {
  if (adjustment.changes_anything()) adjust_logits(logits, adjustment);
  const bool is_greedy = request.temperature == 0;
  const float temperature = is_greedy ? 1 : request.temperature;
  const float best = std::ranges::max(logits);
  KeptTokens kept(logits, best, temperature);
  if (!is_greedy) kept.filter(request);
  std::vector<uint64_t>& keys = kept.keys;

  const double log_total =
      std::log(static_cast<double>(kept.mass_of(keys)) / static_cast<double>(ops::probability_mass(1)));
  const auto logprob = [&](TokenId token) {
    return static_cast<float>((static_cast<double>(logits[token]) - best) / temperature - log_total);
  };
  const uint64_t own_key = ops::ranking_key(logits[result.token], result.token);
  result.logprob = logprob(result.token);
  result.rank = 1 + static_cast<int32_t>(std::ranges::count_if(keys, [&](uint64_t key) { return key > own_key; }));
  result.top_count = std::min(result.top_count, static_cast<int32_t>(keys.size()));
  std::ranges::partial_sort(keys, keys.begin() + result.top_count, std::greater());
  for (int place = 0; place < result.top_count; ++place) {
    result.top_tokens[place] = ops::ranked_index(keys[place]);
    result.top_logprobs[place] = logprob(result.top_tokens[place]);
  }
  if (is_greedy) return {result.token};
  std::vector<TokenId> tokens(keys.size());
  std::ranges::transform(keys, tokens.begin(), [](uint64_t key) { return ops::ranked_index(key); });
  return tokens;
}

std::span<const ops::SampleResult> Rescorer::run(std::span<const ops::SampleResult> results,
                                                 std::span<const ops::SampleRequest> requests,
                                                 std::span<const ops::LogitAdjustment> adjustments,
                                                 std::span<Sequence* const> row_owners) {
  const auto asks = [](const Sequence* owner) {
    return owner != nullptr && (owner->wants_processed_logprobs() || owner->wants_sampling_masks());
  };
  if (std::ranges::none_of(row_owners, asks)) return results;
  if (!threads_) threads_.emplace(model_.limits().offload.threads);
  results_.assign(results.begin(), results.end());
  std::vector<std::vector<TokenId>> masks(results.size());
  threads_->for_each(std::ssize(results), [&](int64_t row, int /*thread*/) {
    const Sequence* owner = row_owners[row];
    if (!asks(owner) || results[row].finite == 0) return;
    std::vector<float> logits = model_.logits(static_cast<int>(row));
    ops::SampleResult result = results[row];
    std::vector<TokenId> kept =
        rescore(std::span(logits).first(model_.limits().candidates), requests[row], adjustments[row], result);
    if (owner->wants_processed_logprobs()) results_[row] = result;
    if (!owner->wants_sampling_masks()) return;
    std::ranges::sort(kept);
    masks[row] = std::move(kept);
  });
  for (size_t row = 0; row < results.size(); ++row) {
    if (!asks(row_owners[row])) continue;
    if (row == 0 || row_owners[row - 1] != row_owners[row]) row_owners[row]->sampling_masks.clear();
    row_owners[row]->sampling_masks.push_back(std::move(masks[row]));
  }
  return results_;
}

}  // namespace sluice::engine
