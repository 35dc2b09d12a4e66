#include <algorithm>

#include "base/fail.h"
#include "ops/backend.h"
#include "ops/cuda/device.h"
#include "ops/cuda/draft/drafting.h"
#include "ops/cuda/ggml/kernels.h"
#include "ops/cuda/kernels.h"
#include "ops/cuda/lora/low_rank.h"
#include "ops/cuda/overlap.h"
#include "ops/cuda/vision/vision.h"

namespace sluice::ops::cuda {
namespace {

size_t no_scratch(const OpLimits& /*limits*/) { return 0; }

template <Gemm* kForGgml, Gemm* kForOthers>
void gemm_by_format(const Context& context, const LinearArgs& args, const GroupedRows& grouped) {
  (is_ggml(args.weights.shape.format) ? kForGgml : kForOthers)(context, args, grouped);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options)
      : eager_(options.eager), device_(options.gpu, /*graphs=*/!eager_) {
    context_.overlap_launches = load_kernels(device_.stream().gpu(), device_.traits()) && !eager_;
    context_.stream = &device_.stream();
    context_.multiprocessors = device_.traits().multiprocessors;
    context_.gemm = gemm_by_format<ggml_gemm, portable_gemm>;
#if defined(SLUICE_HOPPER_KERNELS) && !defined(SLUICE_HIP)
    if (!options.portable_kernels && device_.traits().chip == "sm_90") {
      context_.gemm = gemm_by_format<hopper_ggml_gemm, hopper_gemm>;
      context_.gemm_on_grid = hopper_gemm_on_grid;
      gemm_scratch_bytes_ = hopper_ggml_gemm_scratch;
      context_.score_prefill = hopper_score_prefill;
      context_.attend_prefill = hopper_attention;
      multiply_registers_ = hopper_multiply_registers;
      vision_.attend = hopper_patch_attention;
      kernel_set_ = "Hopper";
    }
#endif
  }

  device::Device& device() override { return device_; }
  std::string description() const override {
    return fmt::format("{} ({}), {} kernels", device_.name(), device_.traits().chip, kernel_set_);
  }

  Capabilities capabilities() const override { return {.host_polling = kVendor.host_polling && !eager_}; }

  uint64_t scratch_bytes(const OpLimits& limits) const override {
    BumpAllocator counter;
    lay_out_lanes(limits, counter);
    return counter.used();
  }

  void reserve(const OpLimits& limits) override {
    scratch_.reset();
    scratch_ = device_.allocate(scratch_bytes(limits));
    BumpAllocator allocator(scratch_.get());
    lanes_ = lay_out_lanes(limits, allocator);
    use_lane(0);
  }

  void borrow_scratch(const BorrowedScratch* borrowed) override {
    use_lane(0);
    if (borrowed == nullptr) return;
    BumpAllocator allocator(borrowed->memory);
    context_ = lay_out_lanes(borrowed->limits, allocator).front();
  }

  void use_lane(int lane) override {
    device_.use_lane(lane);
    context_ = lanes_[lane];
    context_.stream = &device_.stream();
    overlap_ = {};
  }

  void gather(const GatherArgs& args) override {
    (args.ggml.data != nullptr ? ggml_gather : cuda::gather)(context_, args);
  }
  void add_norm(const AddNormArgs& args) override { cuda::add_norm(context_, args); }
  void linear(const LinearArgs& args) override {
    multiply(context_, args, {.beside = overlap_.begin_linear(args, queued())});
    overlap_.end_at(queued());
  }
  void prepare_heads(const PrepareHeadsArgs& args) override { cuda::prepare_heads(context_, args); }
  void select_blocks(const SelectBlocksArgs& args) override { cuda::select_blocks(context_, args); }
  void attention(const AttentionArgs& args) override {
    (args.rows.kind == RowKind::kDecode ? attention_decode : context_.attend_prefill)(context_, args);
  }
  void route(const RouteArgs& args) override {
    overlap_.begin_route(args, queued());
    cuda::route(context_, args);
    overlap_.end_at(queued());
  }
  void expert_mlp(const ExpertMlpArgs& args) override {
    const bool settled = overlap_.begin_experts(args, queued());
    if (args.kind != RowKind::kDecode || !args.shape.decodes_in_integers())
      return grouped_experts(context_, args, settled);
#ifndef SLUICE_HIP
    if (suits_batched_expert_gemv(args)) return batched_expert_gemv(context_, args);
#endif
    const bool has_ggml = is_ggml(args.shape.gate_up.format) || is_ggml(args.shape.down.format);
    (has_ggml ? ggml_expert_gemv : expert_gemv)(context_, args, settled);
  }
#ifndef SLUICE_HIP
  void post_picks(const MissReportArgs& args) override {
    cuda::post_picks(context_, args, overlap_.begin_post(args.work, queued()));
    overlap_.end_at(queued());
  }
  void receive_plan(const MissReportArgs& args) override {
    overlap_.begin_receive(queued());
    cuda::receive_plan(context_, args);
    overlap_.end_at(queued());
  }
  void collect_picks(const MissReportArgs& args) override {
    overlap_.begin_collect(args);
    cuda::collect_picks(context_, args);
    overlap_.end_at(queued());
  }
#endif
  void sample(const SampleArgs& args) override { cuda::sample(context_, args); }
  void add_parts(const AddPartsArgs& args) override { cuda::add_parts(context_, args); }
  void copy_rows(const CopyRowsArgs& args) override { cuda::copy_rows(context_, args); }
  VisionOps& vision() override { return vision_; }
  DraftOps& draft_ops() override { return draft_ops_; }
  AdapterOps& adapter_ops() override { return adapter_ops_; }

  void read_memory(std::span<const std::byte> memory) override { cuda::read_memory(context_, memory); }
  double multiply_registers() override { return multiply_registers_(context_); }

 private:
  uint64_t queued() { return device_.stream().uses(); }

  std::vector<Context> lay_out_lanes(OpLimits limits, BumpAllocator& allocator) const {
    std::vector lanes(limits.lane_rows > 0 ? device::kMostLanes : 1, context_);
    for (Context& lane : lanes) {
      lane.limits = limits;
      lane.rotation_scratch = allocator.take<std::byte>(rotation_scratch(limits));
      lane.gemm_scratch = allocator.take<std::byte>(gemm_scratch_bytes_(limits));
      lane.scratch_bytes = shared_scratch_bytes(limits);
      lane.scratch = allocator.take<std::byte>(lane.scratch_bytes);
      limits.prefill_rows = 1;
      limits.prefill_inputs = 0;
      limits.decode_rows = limits.lane_rows;
    }
    return lanes;
  }

  static size_t shared_scratch_bytes(const OpLimits& limits) {
    return std::max({select_blocks_scratch(limits), attention_decode_scratch(limits), grouped_experts_scratch(limits),
#ifndef SLUICE_HIP
                     batched_expert_gemv_scratch(limits),
#endif
                     ggml_expert_gemv_scratch(limits), sample_scratch(limits), attention_prefill_scratch(limits)});
  }

  bool eager_;
  CudaDevice device_;
  device::Buffer scratch_ = device::no_buffer();
  Context context_;  // of the lane in use
  std::vector<Context> lanes_;
  OverlapTracker overlap_;
  CudaVision vision_{context_};
  CudaDraftOps draft_ops_{context_};
  CudaAdapterOps adapter_ops_{context_};
  size_t (*gemm_scratch_bytes_)(const OpLimits&) = no_scratch;
  double (*multiply_registers_)(const Context&) = portable_multiply_registers;
  const char* kernel_set_ = "portable";
};

}  // namespace

std::unique_ptr<Backend> open_backend(const BackendOptions& options) { return std::make_unique<CudaBackend>(options); }

}  // namespace sluice::ops::cuda
