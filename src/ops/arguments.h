#pragma once

// All that a kernel needs of ops/backend.h, whose standard headers would take nvcc seconds for each file.

#include <cstdint>

#include "ops/add_norm.h"
#include "ops/attention.h"
#include "ops/expert_mlp.h"
#include "ops/gather.h"
#include "ops/linear.h"
#include "ops/miss_report.h"
#include "ops/parts.h"
#include "ops/prepare_heads.h"
#include "ops/route.h"
#include "ops/sample.h"
#include "ops/select_blocks.h"

namespace sluice::ops {

// The largest calls that a back end must have scratch memory for.
struct OpLimits {
  int prefill_rows = 0;
  int decode_rows = 0;  // also the most rows sampled at once
  int hidden_width = 0;
  int widest_input = 0;  // of any linear operation
  int expert_width = 0;
  int experts = 0;
  int picks_per_row = 0;
  int kv_heads = 0;
  int max_blocks = 0;
  int vocabulary = 0;
  bool trellis = false;  // a trellis matrix may then have 2 * widest_input rows, or any number if its output is fp32
  int64_t prefill_inputs = 0;  // the most values in a prefill matmul's input, where the above allow too few
  int lane_rows = 0;           // of each lane but the first, if there are any
};

}  // namespace sluice::ops
