#pragma once

// The least time that the machine's ceilings allow for what a timed run did.

#include "cli/bench_runs.h"
#include "engine/ceilings.h"

namespace sluice {

class BenchLimits {
 public:
  BenchLimits(const Checkpoint& checkpoint, CacheFormat cache_format, const Ceilings& ceilings);

  // A step reads the dense weights, its experts and its part of the cache once. Its misses come from host memory,
  // through the CPU and the link together. The disk is left out.
  double decode_seconds(const Timing& timing, int streams, int context_tokens) const;
  // The longer of the products' time and that of the experts' copies; 0 on the CPU, whose peak is not measured.
  double prefill_seconds(const Timing& timing, int prompt_tokens) const;

 private:
  double cache_bytes(int context_tokens) const;
  double attention_flops(int position) const;

  const ModelConfig& config_;
  Ceilings ceilings_;
  double plane_row_bytes_;
  double dense_bytes_ = 0;
  double expert_bytes_ = 0;  // of one, on average
  double linear_flops_ = 0;  // for a token
  int moe_layers_ = 0;
  bool cpu_shares_misses_ = false;
};

}  // namespace sluice
