#include <algorithm>

#include "base/fail.h"
#include "ops/cuda/kernels.h"

namespace sluice {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend() {
    const int compiled = cuda::compiled_architecture();
    if (compiled == 0) {
      fail("no CUDA device: this build has no code for {} (sm_{}); rebuild with SLUICE_CUDA_ARCHS={}", device_.name(),
           device_.architecture(), device_.architecture());
    }
    context_.stream = device_.stream();
    context_.multiprocessors = device_.multiprocessors();
    // Older code run through the driver's compiler would not wait for the kernel before it.
    context_.overlap_launches = compiled >= 90;
  }

  Device& device() override { return device_; }
  std::string description() const override { return fmt::format("{} (sm_{})", device_.name(), device_.architecture()); }

  uint64_t scratch_bytes(const OpLimits& limits) const override {
    return std::max({cuda::select_blocks_scratch(limits), cuda::attention_reply_scratch(limits),
                     cuda::expert_prompt_scratch(limits), cuda::expert_reply_scratch(limits),
                     cuda::sample_scratch(limits)});
  }

  void reserve(const OpLimits& limits) override {
    scratch_.reset();
    context_.scratch_bytes = scratch_bytes(limits);
    scratch_ = device_.allocate(context_.scratch_bytes);
    context_.scratch = scratch_.get();
  }

  void gather(const GatherArgs& args) override { cuda::gather(context_, args); }
  void add_norm(const AddNormArgs& args) override { cuda::add_norm(context_, args); }
  void linear(const LinearArgs& args) override {
    (args.kind == RowKind::kReply ? cuda::linear_reply : cuda::linear_prompt)(context_, args);
  }
  void prepare_heads(const PrepareHeadsArgs& args) override { cuda::prepare_heads(context_, args); }
  void select_blocks(const SelectBlocksArgs& args) override { cuda::select_blocks(context_, args); }
  void attention(const AttentionArgs& args) override {
    (args.rows.kind == RowKind::kReply ? cuda::attention_reply : cuda::attention_prompt)(context_, args);
  }
  void route(const RouteArgs& args) override { cuda::route(context_, args); }
  void expert_mlp(const ExpertMlpArgs& args) override {
    (args.kind == RowKind::kReply && args.shape.is_nvfp4() ? cuda::expert_reply : cuda::expert_prompt)(context_, args);
  }
  void sample(const SampleArgs& args) override { cuda::sample(context_, args); }

 private:
  CudaDevice device_;
  Buffer scratch_ = no_buffer();
  cuda::Context context_;
};

}  // namespace

std::unique_ptr<Backend> open_cuda_backend() { return std::make_unique<CudaBackend>(); }

}  // namespace sluice
