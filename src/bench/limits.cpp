#include "bench/limits.h"

#include <algorithm>
#include <cmath>

#include "ops/matrix.h"

namespace sluice::bench {
namespace {

struct Size {
  double bytes = 0;
  double weights = 0;

  void add(const checkpoint::StoredLinear& linear) {
    for (const checkpoint::Tensor* tensor : {linear.codes, linear.scales, linear.biases}) {
      if (tensor != nullptr) bytes += static_cast<double>(tensor->bytes());
    }
    weights += static_cast<double>(linear.rows) * linear.columns;
  }
  void add(const checkpoint::StoredMlp& mlp) {
    for (const checkpoint::StoredLinear& linear : {mlp.gate, mlp.up, mlp.down}) add(linear);
  }
};

}  // namespace

TokenCosts::TokenCosts(const checkpoint::Checkpoint& checkpoint, ops::CacheFormat cache_format)
    : config_(checkpoint.config()),
      plane_row_bytes_(static_cast<double>(ops::plane_bytes(cache_format)) / kBlockTokens) {
  Size dense;
  Size experts;  // one of each layer
  for (const checkpoint::StoredLayer& layer : checkpoint.weights().layers) {
    for (const auto& linear : {layer.query, layer.key, layer.value, layer.output, layer.index_query, layer.index_key}) {
      dense.add(linear);
    }
    dense.add(layer.mlp);
    if (layer.experts.empty()) continue;
    dense.bytes += static_cast<double>(layer.router->bytes());
    experts.add(layer.experts.front());
    ++moe_layers_;
    picks_ = config_.experts_per_token * static_cast<double>(layer.experts.size()) / config_.experts;
    expert_format_ = layer.experts.front().gate.format;
    cpu_shares_misses_ = cpu_shares_misses_ || !is_rotated(expert_format_);
  }
  linear_flops_ = 2 * (dense.weights + experts.weights * picks_);
  const checkpoint::StoredLayer& last = checkpoint.weights().layers.back();
  Size after_cache;
  after_cache.add(last.output);
  after_cache.add(last.mlp);
  last_layer_flops_ = 2 * (after_cache.weights + (last.experts.empty() ? 0 : experts.weights * picks_ / moe_layers_));
  Size head;  // which only a prompt's last row needs
  head.add(checkpoint.weights().head);
  head_weights_ = head.weights;
  if (checkpoint.weights().head.format == WeightFormat::kBf16) {
    head.bytes *= 1.0 * ops::streamed_tile_bytes(WeightFormat::kSplitBf16) / ops::tile_bytes(WeightFormat::kBf16);
  }
  head_bytes_ = head.bytes;
  dense_bytes_ = dense.bytes + head.bytes;
  expert_bytes_ = experts.bytes / std::max(moe_layers_, 1);
}

double TokenCosts::cache_bytes(int context_tokens) const {
  const int selected = std::min(context_tokens, config_.kept_blocks * kBlockTokens);
  double rows = 0;
  for (const checkpoint::LayerKind& layer : config_.layers) {
    rows += layer.sparse_attention ? context_tokens + 2.0 * config_.kv_heads * selected
                                   : 2.0 * config_.kv_heads * context_tokens;
  }
  return rows * plane_row_bytes_;
}

double TokenCosts::attention_flops(const checkpoint::LayerKind& layer, int position) const {
  const int selected = std::min(position, config_.kept_blocks * kBlockTokens);
  const double products = layer.sparse_attention
                              ? 1.0 * config_.kv_heads * position + 2.0 * config_.query_heads() * selected
                              : 2.0 * config_.query_heads() * position;
  return products * 2 * kHeadWidth;
}

double TokenCosts::step_bytes(double distinct_picks, int streams, int context_tokens) const {
  return dense_bytes_ + distinct_picks * moe_layers_ * expert_bytes_ + streams * cache_bytes(context_tokens);
}

double TokenCosts::prefill_flops(int first, int end) const {
  double flops = 0;
  for (int position = first; position < end; ++position) {
    flops += linear_flops_;
    for (const checkpoint::LayerKind& layer : config_.layers) flops += attention_flops(layer, position + 1);
  }
  return flops;
}

double TokenCosts::unread_flops(int first, int end) const {
  double flops = 0;
  for (int position = first; position < end; ++position) {
    flops += last_layer_flops_ + attention_flops(config_.layers.back(), position + 1);
  }
  return flops;
}

BenchLimits::BenchLimits(const checkpoint::Checkpoint& checkpoint, ops::CacheFormat cache_format,
                         const Ceilings& ceilings)
    : config_(checkpoint.config()), ceilings_(ceilings), costs_(checkpoint, cache_format) {}

double BenchLimits::decode_seconds(const Timing& timing, int streams, int context_tokens) const {
  const double steps = static_cast<double>(timing.tokens) / streams;
  const double fraction_picked = static_cast<double>(config_.experts_per_token) / std::max(config_.experts, 1);
  const double distinct = timing.distinct_picks > 0 ? timing.distinct_picks
                                                    : config_.experts * (1 - std::pow(1 - fraction_picked, streams));
  const double bytes = steps * costs_.step_bytes(distinct, streams, context_tokens);
  if (ceilings_.gpu_read == 0) return bytes / ceilings_.host_read;
  const ExpertCounters done = timing.after.experts - timing.before.experts;
  const double missed = static_cast<double>(done.on_cpu + done.shared + done.over_link) * costs_.expert_bytes();
  return (bytes - missed) / ceilings_.gpu_read + missed / costs_.miss_bytes_per_second(ceilings_);
}

double BenchLimits::prefill_seconds(const Timing& timing, int prompt_tokens) const {
  if (ceilings_.gpu_flops == 0) return 0;
  const int first = prompt_tokens - static_cast<int>(timing.tokens);
  const double flops = costs_.prefill_flops(first, prompt_tokens) - costs_.unread_flops(first, prompt_tokens - 1);
  const ExpertCounters done = timing.after.experts - timing.before.experts;
  const double absent_bytes = static_cast<double>(done.prefill_copies + done.prefill_on_cpu) * costs_.expert_bytes();
  return std::max(flops / ceilings_.gpu_flops,
                  absent_bytes / (done.prefill_on_cpu > 0 ? costs_.miss_bytes_per_second(ceilings_) : ceilings_.link));
}

}  // namespace sluice::bench
