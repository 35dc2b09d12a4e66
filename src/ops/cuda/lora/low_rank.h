#pragma once

#include "ops/cuda/kernels.h"
#include "ops/low_rank.h"

namespace sluice::ops::cuda {

// The two halves of low_rank(): A's product and then B's, for decode rows and for prefill rows.
void update_rows(const Context& context, const LowRankArgs& args);
void update_tiles(const Context& context, const LowRankArgs& args);
// In place of A's product, where the input is tokens.
void look_up_hidden(const Context& context, const LowRankArgs& args);
void activate(const Context& context, const ActivateArgs& args);

class CudaAdapterOps final : public AdapterOps {
 public:
  explicit CudaAdapterOps(const Context& context) : context_(context) {}

  void low_rank(const LowRankArgs& args) override {
    if (args.tokens != nullptr) look_up_hidden(context_, args);
    (args.kind == RowKind::kDecode ? update_rows : update_tiles)(context_, args);
  }
  void activate(const ActivateArgs& args) override { cuda::activate(context_, args); }

 private:
  const Context& context_;
};

}  // namespace sluice::ops::cuda
