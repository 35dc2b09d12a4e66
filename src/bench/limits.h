#pragma once

#include "bench/ceilings.h"
#include "bench/runs.h"

namespace sluice::bench {

// The bytes that a model or a rank's share of one reads, and the arithmetic that it does, from its headers.
class TokenCosts {
 public:
  TokenCosts(const checkpoint::Checkpoint& checkpoint, ops::CacheFormat cache_format);

  // A step reads the dense weights, `distinct_picks` experts of each layer, and each stream's part of the cache.
  double step_bytes(double distinct_picks, int streams, int context_tokens) const;
  // For the prompt's positions from `first` up to `end`.
  double prefill_flops(int first, int end) const;
  // The part of those that the last layer skips for rows whose logits nobody reads.
  double unread_flops(int first, int end) const;

  double step_weights() const { return linear_flops_ / 2 + head_weights_; }  // for one stream
  WeightFormat expert_format() const { return expert_format_; }              // of the last layer
  double head_bytes() const { return head_bytes_; }                          // that a step reads
  int moe_layers() const { return moe_layers_; }
  double picks() const { return picks_; }  // of a token's in one layer, those that fall on these experts on average
  double expert_bytes() const { return expert_bytes_; }  // of one, on average
  // Missed experts come from host memory, through the link and, if it can compute them, the CPU together.
  double miss_bytes_per_second(const Ceilings& ceilings) const {
    return ceilings.link + (cpu_shares_misses_ ? ceilings.host_read : 0);
  }

 private:
  double cache_bytes(int context_tokens) const;
  double attention_flops(const checkpoint::LayerKind& layer, int position) const;

  const checkpoint::ModelConfig& config_;
  double plane_row_bytes_;
  double dense_bytes_ = 0;
  double head_bytes_ = 0;
  double expert_bytes_ = 0;
  double picks_ = 0;
  double linear_flops_ = 0;      // for a token
  double last_layer_flops_ = 0;  // of those, the ones after its cache is written
  double head_weights_ = 0;
  WeightFormat expert_format_ = WeightFormat::kBf16;
  int moe_layers_ = 0;
  bool cpu_shares_misses_ = false;
};

// The least time that the machine's ceilings allow for what a timed run did.

class BenchLimits {
 public:
  BenchLimits(const checkpoint::Checkpoint& checkpoint, ops::CacheFormat cache_format, const Ceilings& ceilings);

  // A step reads the dense weights, its experts and its part of the cache once. Its misses come from host memory,
  // through the CPU and the link together. The disk is left out.
  double decode_seconds(const Timing& timing, int streams, int context_tokens) const;
  // The longer of the matmuls' time and that of reading the absent experts; 0 on the CPU, whose peak is not measured.
  double prefill_seconds(const Timing& timing, int prompt_tokens) const;

 private:
  const checkpoint::ModelConfig& config_;
  Ceilings ceilings_;
  TokenCosts costs_;
};

}  // namespace sluice::bench
