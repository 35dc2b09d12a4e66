#pragma once

#include <atomic>
#include <functional>
#include <random>

#include "experts/expert_store.h"

namespace sluice::experts {

inline constexpr int kRigRows = 160;  // the most in a step or a tile

// A dense layer and four of twelve random experts, small enough to stay in any cache that could go stale.
class RandomExperts {
 public:
  explicit RandomExperts(WeightFormat format = WeightFormat::kNvfp4);

  const ExpertLayout& layout() const { return layout_; }
  // `before` may throw or block.
  ExpertReader reader(std::function<void()> before = [] {}) const;
  void load(device::Device& device, ExpertStore& store) const;

 private:
  ExpertLayout layout_;
  std::vector<std::vector<std::byte>> bytes_;
};

// One layer's input.
struct Routed {
  int layer = 0;
  int rows = 0;
  std::vector<Bf16> input;
  std::vector<int32_t> picks;
};

// Picks favour a few experts, and which those are changes now and then.
class RoutedSource {
 public:
  explicit RoutedSource(const ExpertLayout& layout) : layout_(layout) {}
  Routed next(int layer, int rows);
  int below(int bound) { return static_cast<int>(random_() % bound); }

 private:
  const ExpertLayout& layout_;
  std::mt19937 random_{7};
  int favourite_ = 0;
};

// Calls a store as the model does.
class StoreDriver {
 public:
  StoreDriver(ops::Backend& backend, const ExpertLayout& layout);
  std::vector<Bf16> step(ExpertStore& store, std::span<const Routed> layers);
  // If the store allows it, the layers go by pairs, one to each lane, and both are posted before either is run.
  std::vector<Bf16> step_in_lanes(ExpertStore& store, std::span<const Routed> layers);
  std::vector<Bf16> chunk(ExpertStore& store, const Routed& routed);

 private:
  std::vector<Bf16> run(ExpertStore& store, ops::RowKind kind, std::span<const Routed> layers, int lanes = 1);

  ops::Backend& backend_;
  const ExpertLayout& layout_;
  size_t layer_values_;
  device::DeviceArray<Bf16> inputs_;
  device::DeviceArray<int32_t> picks_;
  device::DeviceArray<Bf16> outputs_;
};

// Passes everything on to a back end, but can refuse to pin and to copy, and can be a device with other limits.
class FaultyBackend final : public ops::Backend, private device::Device {
  ops::Backend& real_;

 public:
  explicit FaultyBackend(ops::Backend& real) : real_(real) {}

  int posts = 0;
  bool has_unknown_sums = false;  // a matmul's last bit differs from any model's. Only for the CPU
  bool refuses_pinning = false;
  std::atomic<bool> copies_fail = false;
  device::DeviceInfo pretended = real_.device().info();
  uint64_t pretended_free_bytes = UINT64_MAX;
  // As under WSL2, kernels see pinned memory at other addresses than the host does. Only for the CPU.
  bool maps_elsewhere = false;
  std::vector<std::span<std::byte>> pinned;

  device::Device& device() override { return *this; }
  std::string description() const override { return real_.description(); }
  ops::Capabilities capabilities() const override { return real_.capabilities(); }
  uint64_t scratch_bytes(const ops::OpLimits& limits) const override { return real_.scratch_bytes(limits); }
  void reserve(const ops::OpLimits& limits) override { real_.reserve(limits); }
  void borrow_scratch(const ops::BorrowedScratch* borrowed) override { real_.borrow_scratch(borrowed); }
  void use_lane(int lane) override { real_.use_lane(lane); }
  void gather(const ops::GatherArgs& args) override { real_.gather(args); }
  void add_norm(const ops::AddNormArgs& args) override { real_.add_norm(args); }
  void linear(const ops::LinearArgs& args) override;
  void prepare_heads(const ops::PrepareHeadsArgs& args) override { real_.prepare_heads(args); }
  void select_blocks(const ops::SelectBlocksArgs& args) override { real_.select_blocks(args); }
  void attention(const ops::AttentionArgs& args) override { real_.attention(args); }
  void route(const ops::RouteArgs& args) override { real_.route(args); }
  void expert_mlp(const ops::ExpertMlpArgs& args) override;
  void post_picks(const ops::MissReportArgs& args) override {
    ++posts;
    real_.post_picks(args);
  }
  void receive_plan(const ops::MissReportArgs& args) override { real_.receive_plan(args); }
  void collect_picks(const ops::MissReportArgs& args) override;
  void sample(const ops::SampleArgs& args) override { real_.sample(args); }
  void add_parts(const ops::AddPartsArgs& args) override { real_.add_parts(args); }
  void copy_rows(const ops::CopyRowsArgs& args) override { real_.copy_rows(args); }
  void read_memory(std::span<const std::byte> memory) override {
    real_.read_memory({on_host(memory.data()), memory.size()});
  }

 private:
  const device::DeviceInfo& info() const override { return pretended; }
  uint64_t free_bytes() const override { return pretended_free_bytes; }
  device::Buffer allocate(uint64_t bytes) override;
  device::Buffer allocate_staging(uint64_t bytes) override { return real_.device().allocate_staging(bytes); }
  device::Pinning pin(std::span<std::byte> memory) override;
  std::unique_ptr<device::Queue> open_queue() override;
  std::unique_ptr<device::Event> create_event() override { return real_.device().create_event(); }
  void signal(device::Event& event) override { real_.device().signal(event); }
  void await(device::Event& event) override { real_.device().await(event); }
  void copy(void* to, const void* from, uint64_t bytes) override { real_.device().copy(to, from, bytes); }
  void copy_now(void* to, const void* from, uint64_t bytes) override { real_.device().copy_now(to, from, bytes); }
  void synchronize() override { real_.device().synchronize(); }
  device::Graph capture(std::function<void()> work) override { return real_.device().capture(std::move(work)); }

  const std::byte* on_host(const std::byte* address) const;
};

}  // namespace sluice::experts
