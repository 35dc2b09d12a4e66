#include "model/expert_ranker.h"

#include <algorithm>

#include "base/trace.h"
#include "experts/ranking.h"

namespace sluice::model {
namespace {

int terms_in_row(const checkpoint::ModelConfig& config) {
  return static_cast<int>(config.layers.size()) * ops::router_rows(config.experts);
}

}  // namespace

uint64_t ExpertRanker::bytes_needed(const checkpoint::ModelConfig& config, int decode_rows) {
  return sizeof(float) * std::min(decode_rows, experts::kMostRankedRows) * terms_in_row(config);
}

ExpertRanker::ExpertRanker(device::Device& device, const checkpoint::ModelConfig& config,
                           const checkpoint::RankShard& shard, const DenseWeights& weights, int decode_rows)
    : device_(device),
      own_{.first_own = shard.experts.first, .own_experts = shard.experts.count},
      most_rows_(std::min(decode_rows, experts::kMostRankedRows)),
      row_terms_(terms_in_row(config)),
      biases_(config.layers.size()),
      terms_(device, bytes_needed(config, decode_rows) / sizeof(float)),
      scores_(config.experts) {
  // The dense layers' terms are never written, but are downloaded with the rest.
  const std::vector<float> zeros(static_cast<size_t>(most_rows_) * row_terms_);
  device.copy_now(terms_.data(), zeros.data(), sizeof(float) * zeros.size());
  for (size_t layer = 0; layer < biases_.size(); ++layer) {
    if (!config.layers[layer].moe) continue;
    biases_[layer].resize(config.experts);
    device.copy_now(biases_[layer].data(), weights.layers[layer].router_bias, sizeof(float) * config.experts);
  }
}

ops::View<float> ExpertRanker::router_terms(int rows) const {
  return rows <= most_rows_ ? ops::View<float>{terms_.data(), rows, row_terms_} : ops::View<float>{};
}

void ExpertRanker::follow_step(const ForwardBatch& step, experts::ExpertStore& store) {
  const int rows = step.rows();
  if (copied_rows_ > 0) report(store);
  copied_rows_ = rows <= most_rows_ ? rows : 0;
  if (copied_rows_ == 0) return;
  copied_runs_ = step.sequence_runs();
  terms_.download(0, static_cast<size_t>(rows) * row_terms_);
  const RouteTable* routes = step.chunks().front().routes;
  if (routes == nullptr) return;
  if (!forced_) forced_ = device_.allocate_staging(sizeof(int32_t) * rankings_size(most_rows_));
  device_.copy_staged(forced_.get(), routes->rankings(), sizeof(int32_t) * rankings_size(rows));
}

// The routers' own are ranked even where others replace them, so that a benchmark spends the usual time.
void ExpertRanker::report(experts::ExpertStore& store) {
  const TraceRange range("rank experts");
  rankings_.resize(rankings_size(copied_rows_));
  const ops::View<const float> terms{terms_.host(), copied_rows_, row_terms_};
  const int layer_terms = ops::router_rows(static_cast<int>(scores_.size()));
  for (int layer = 0; layer < std::ssize(biases_); ++layer) {
    const std::vector<float>& bias = biases_[layer];
    if (bias.empty()) continue;
    for (int row = 0; row < copied_rows_; ++row) {
      const float* own_terms = terms.columns(layer * layer_terms, layer_terms).row(row);
      for (size_t expert = 0; expert < bias.size(); ++expert) {
        scores_[expert] = ops::router_score(own_terms + expert * ops::kRouterTerms) + bias[expert];
      }
      const std::span ranking = std::span(rankings_).subspan((layer * copied_rows_ + row) * bias.size(), bias.size());
      experts::rank_experts(scores_, ranking);
      for (int32_t& expert : ranking) expert = own_.own_place(expert);
    }
  }
  store.observe_rankings(
      copied_runs_, {forced_ ? reinterpret_cast<const int32_t*>(forced_.get()) : rankings_.data(), rankings_.size()});
}

}  // namespace sluice::model
