#pragma once

// The distribution that a token was really drawn from, which a trainer needs for its importance ratios. The sampler
// never forms it, so the host does, from the row's logits and by the rules of ops/sample.h. Only requests that ask pay.

#include <optional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "engine/sequence.h"
#include "model/model.h"

namespace sluice::engine {

// Scores `result`'s token after the adjustment, the temperature and the filters, and lists the likeliest likewise.
// Returns the tokens that those kept, in no order. A greedy draw is scored at temperature 1, unfiltered, as in vLLM.
std::vector<TokenId> rescore(std::span<float> logits, const ops::SampleRequest& request,
                             const ops::LogitAdjustment& adjustment, ops::SampleResult& result);

class Rescorer {
 public:
  explicit Rescorer(const model::Model& model) : model_(model) {}

  // For the rows that the model has just sampled, each with the sequence that draws from it, or null. Returns their
  // results as those sequences want them, and gives them their sampling masks.
  std::span<const ops::SampleResult> run(std::span<const ops::SampleResult> results,
                                         std::span<const ops::SampleRequest> requests,
                                         std::span<const ops::LogitAdjustment> adjustments,
                                         std::span<Sequence* const> row_owners);

 private:
  const model::Model& model_;
  std::optional<ThreadPool> threads_;  // made for the first request that needs them
  std::vector<ops::SampleResult> results_;
};

}  // namespace sluice::engine
