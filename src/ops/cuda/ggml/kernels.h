#pragma once

// The operations on weights in ggml's types.

#include "ops/cuda/kernels.h"

namespace sluice::ops::cuda {

void ggml_gather(const Context& context, const GatherArgs& args);
void ggml_gemv(const Context& context, const LinearArgs& args, bool beside);
Gemm ggml_gemm;
Gemm hopper_ggml_gemm;
size_t hopper_ggml_gemm_scratch(const OpLimits& limits);  // which is enough for hopper_gemm too

// Decode rows of experts that have such a matrix. Their other matrix may have another format.
void ggml_expert_gemv(const Context& context, const ExpertMlpArgs& args, bool settled);
size_t ggml_expert_gemv_scratch(const OpLimits& limits);

}  // namespace sluice::ops::cuda
