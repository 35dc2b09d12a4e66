#include <algorithm>

#include "base/fail.h"
#include "ops/cpu/low_rank.h"
#include "ops/cpu/operations.h"
#include "ops/cpu/targets.h"

namespace sluice::ops {
namespace {

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const cpu::SimdTarget& target, int threads, std::chrono::microseconds spin = ThreadPool::kBriefSpin,
             bool eager = false, int helpers = 0)
      : target_(target), eager_(eager), pool_(threads, spin, helpers) {}

  device::Device& device() override { return *device_; }

  std::string description() const override {
    return fmt::format("CPU, {} kernels, {} thread{}", target_.name, pool_.size(), pool_.size() == 1 ? "" : "s");
  }

  // Polling lets the CPU stand in for a GPU in the tests of the expert store.
  Capabilities capabilities() const override { return {.host_polling = !eager_}; }

  // Operations run one at a time, so they share one piece of memory.
  uint64_t scratch_bytes(const OpLimits& limits) const override {
    const int threads = pool_.size();
    return cpu::rotation_scratch_bytes(limits) +
           std::max({cpu::linear_scratch_bytes(limits, threads), cpu::select_blocks_scratch_bytes(limits),
                     cpu::attention_scratch_bytes(threads),
                     cpu::expert_mlp_scratch_bytes(limits, threads, tensor_core_ != nullptr),
                     cpu::sample_scratch_bytes(limits, threads)});
  }

  void reserve(const OpLimits& limits) override {
    scratch_ = {};  // first, so that the old and the new are never both held
    scratch_ = device::DeviceArray<std::byte>(*device_, scratch_bytes(limits));
    reserved_limits_ = limits;
    borrow_scratch(nullptr);
  }

  void borrow_scratch(const BorrowedScratch* borrowed) override {
    const OpLimits& limits = borrowed != nullptr ? borrowed->limits : reserved_limits_;
    in_use_ = {borrowed != nullptr ? borrowed->memory : scratch_.data(), scratch_bytes(limits)};
    rotation_bytes_ = cpu::rotation_scratch_bytes(limits);
  }

  void gather(const GatherArgs& args) override { cpu::gather(workspace(), args); }
  void add_norm(const AddNormArgs& args) override { cpu::add_norm(workspace(), args); }
  void linear(const LinearArgs& args) override {
    const bool imitates =
        tensor_core_ != nullptr && args.kind == RowKind::kPrefill && args.weights.shape.format == WeightFormat::kNvfp4;
    (imitates ? cpu::tensor_core_linear : cpu::linear)(workspace(), args);
  }
  void prepare_heads(const PrepareHeadsArgs& args) override { cpu::prepare_heads(workspace(), args); }
  void select_blocks(const SelectBlocksArgs& args) override { cpu::select_blocks(workspace(), args); }
  void attention(const AttentionArgs& args) override { cpu::attention(workspace(), args); }
  void route(const RouteArgs& args) override { cpu::route(workspace(), args); }
  void expert_mlp(const ExpertMlpArgs& args) override { cpu::expert_mlp(workspace(), args); }
  void post_picks(const MissReportArgs& args) override { cpu::post_picks(args); }
  void receive_plan(const MissReportArgs& args) override { cpu::receive_plan(args); }
  void collect_picks(const MissReportArgs& args) override { cpu::collect_picks(args); }
  void sample(const SampleArgs& args) override { cpu::sample(workspace(), args); }
  void add_parts(const AddPartsArgs& args) override { cpu::add_parts(workspace(), args); }
  void copy_rows(const CopyRowsArgs& args) override { cpu::copy_rows(args); }
  VisionOps& vision() override { return vision_; }
  DraftOps& draft_ops() override { return *draft_ops_; }
  AdapterOps& adapter_ops() override { return *adapter_ops_; }

  void read_memory(std::span<const std::byte> memory) override { cpu::read_memory(workspace(), memory); }

  void imitate(const TensorCore* core) override { tensor_core_ = core; }
  void interruptible_expert_mlp(const ExpertMlpArgs& args, const std::function<void()>& between_tasks) override {
    cpu::Workspace work = workspace();
    work.between_tasks = &between_tasks;
    cpu::expert_mlp(work, args);
  }
  void help(int helper) override { pool_.help(helper); }

 private:
  cpu::Workspace workspace() {
    return {*target_.kernels, pool_, in_use_.subspan(rotation_bytes_), in_use_.first(rotation_bytes_), tensor_core_};
  }

  cpu::SimdTarget target_;
  bool eager_;
  const TensorCore* tensor_core_ = nullptr;
  std::unique_ptr<device::Device> device_ = device::open_cpu_device();
  device::DeviceArray<std::byte> scratch_;
  OpLimits reserved_limits_;
  std::span<std::byte> in_use_;  // that scratch, or a borrowed one
  size_t rotation_bytes_ = 0;
  ThreadPool pool_;
  cpu::CpuVision vision_{*target_.kernels, pool_};
  std::unique_ptr<DraftOps> draft_ops_ = cpu::make_draft_ops(workspace());
  std::unique_ptr<AdapterOps> adapter_ops_ = cpu::make_adapter_ops(workspace());
};

}  // namespace

namespace cpu {
std::unique_ptr<Backend> open_backend(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(supported_targets().front(), options.threads, ThreadPool::kBriefSpin,
                                      options.eager);
}
}  // namespace cpu

std::vector<std::string> cpu_simd_targets() {
  std::vector<std::string> names;
  for (const cpu::SimdTarget& target : cpu::supported_targets()) names.emplace_back(target.name);
  return names;
}

std::unique_ptr<HostBackend> open_cpu_backend_on(const std::string& target, int threads) {
  for (const cpu::SimdTarget& supported : cpu::supported_targets()) {
    if (target == supported.name) return std::make_unique<CpuBackend>(supported, threads);
  }
  fail("there are no {} kernels for this processor", target);
}

std::unique_ptr<HostBackend> open_cpu_backend(int threads, std::chrono::microseconds spin, int helpers) {
  return std::make_unique<CpuBackend>(cpu::supported_targets().front(), threads, spin, /*eager=*/false, helpers);
}

}  // namespace sluice::ops
