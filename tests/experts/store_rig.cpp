#include "experts/store_rig.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "ops/pack.h"

namespace sluice::experts {
namespace {

constexpr int kHidden = 256;
constexpr int kInner = 128;
constexpr uintptr_t kElsewhere = uintptr_t{1} << 60;  // in no address of the host

void pack_random(const ops::MatrixShape& shape, std::mt19937& random, std::byte* out) {
  if (is_trellis(shape.format) || is_ggml(shape.format)) {  // any codes will do, and these factors are below 1
    const unsigned mask = is_ggml(shape.format) ? 0x97 : 0xBB;
    std::generate_n(out, shape.bytes(), [&] { return static_cast<std::byte>(random() & mask); });
    return;
  }
  std::vector<std::byte> codes(shape.rows * ops::stored_code_bytes(shape.format, shape.columns));
  std::vector<std::byte> scales(shape.rows * ops::stored_scale_bytes(shape.format, shape.columns, 0));
  const bool nvfp4 = shape.format == WeightFormat::kNvfp4;
  for (std::byte& code : codes) code = static_cast<std::byte>(random() & (nvfp4 ? 0xFF : 0xBF));
  for (std::byte& scale : scales) scale = static_cast<std::byte>((nvfp4 ? 0x30 : 122) + random() % 4);
  ops::pack_matrix(shape, {codes.data(), scales.data(), static_cast<float>(1 + random() % 9) / 64}, out);
}

class FaultyQueue final : public device::Queue {
 public:
  FaultyQueue(std::unique_ptr<device::Queue> real, const std::atomic<bool>& fails)
      : real_(std::move(real)), fails_(fails) {}
  void copy(void* to, const void* from, uint64_t bytes) override { real_->copy(to, from, bytes); }
  void signal(device::Event& event) override { real_->signal(event); }
  void await(device::Event& event) override { real_->await(event); }
  void synchronize() override {
    real_->synchronize();
    if (fails_) throw Error("the GPU has fallen off the bus");
  }

 private:
  std::unique_ptr<device::Queue> real_;
  const std::atomic<bool>& fails_;
};

}  // namespace

RandomExperts::RandomExperts(WeightFormat format) {
  const int inner = is_ggml(format) ? kHidden : kInner;  // a superblock
  ops::ExpertShape shape{{format, 2 * inner, kHidden}, {format, kHidden, inner}};
  if (is_trellis(format)) {
    shape.gate_up.modules = {{{kInner, 3}, {kInner, 3}}};
    shape.down.modules = {{{kHidden, 3}}};
  }
  layout_ = {{shape, {}, shape, shape, shape}, 12, 3};
  std::mt19937 random(1);
  for (ExpertId id = 0; id < layout_.id_count(); ++id) {
    std::vector<std::byte>& bytes = bytes_.emplace_back(shape.bytes());
    pack_random(shape.gate_up, random, bytes.data());
    pack_random(shape.down, random, bytes.data() + shape.down_offset());
  }
}

ExpertReader RandomExperts::reader(std::function<void()> before) const {
  return [this, before = std::move(before)](std::span<const ExpertRead> reads) {
    before();
    for (const ExpertRead& read : reads) std::ranges::copy(bytes_[layout_.id(read.layer, read.expert)], read.place);
  };
}

void RandomExperts::load(device::Device& device, ExpertStore& store) const {
  for (const ExpertRead& read : store.first_reads()) {
    const std::vector<std::byte>& bytes = bytes_[layout_.id(read.layer, read.expert)];
    device.copy_now(read.place, bytes.data(), bytes.size());
  }
  store.start();
}

Routed RoutedSource::next(int layer, int rows) {
  if (below(100) == 0) favourite_ = below(layout_.experts);
  Routed routed{layer, rows, std::vector<Bf16>(static_cast<size_t>(rows) * kHidden)};
  for (Bf16& value : routed.input) value = to_bf16(static_cast<float>(below(2001) - 1000) / 1000);
  for (int row = 0; row < rows; ++row) {
    const auto first = std::ssize(routed.picks);
    while (std::ssize(routed.picks) < first + layout_.picks_per_row) {
      const int expert = (favourite_ + below(below(4) == 0 ? layout_.experts : 4)) % layout_.experts;
      if (std::find(routed.picks.begin() + first, routed.picks.end(), expert) == routed.picks.end()) {
        routed.picks.push_back(expert);
      }
    }
  }
  return routed;
}

StoreDriver::StoreDriver(ops::Backend& backend, const ExpertLayout& layout)
    : backend_(backend),
      layout_(layout),
      layer_values_(static_cast<size_t>(kRigRows) * layout.picks_per_row * kHidden),
      inputs_(backend.device(), layout.layers.size() * layer_values_),
      picks_(backend.device(), inputs_.size()),
      outputs_(backend.device(), inputs_.size()) {
  backend.reserve({.prefill_rows = kRigRows,
                   .decode_rows = kRigRows,
                   .hidden_width = kHidden,
                   .widest_input = kHidden,
                   .expert_width = layout.first_shape().inner_width(),
                   .experts = layout.experts,
                   .picks_per_row = layout.picks_per_row,
                   .kv_heads = 1,
                   .max_blocks = 1,
                   .vocabulary = kWidthMultiple,
                   .trellis = true,
                   .lane_rows = kMostLaneRows});
}

std::vector<Bf16> StoreDriver::run(ExpertStore& store, ops::RowKind kind, std::span<const Routed> layers, int lanes) {
  device::Device& device = backend_.device();
  for (const Routed& routed : layers) {
    const size_t offset = routed.layer * layer_values_;
    const std::vector poison(routed.picks.size() * kHidden, Bf16{0xFFE5});
    device.copy_now(inputs_.data() + offset, routed.input.data(), std::span(routed.input).size_bytes());
    device.copy_now(picks_.data() + offset, routed.picks.data(), std::span(routed.picks).size_bytes());
    device.copy_now(outputs_.data() + offset, poison.data(), std::span(poison).size_bytes());
  }
  const auto in_lane = [&](int lane, const Routed& routed) {
    backend_.use_lane(lane);
    store.use_lane(lane);
    const size_t offset = routed.layer * layer_values_;
    return ops::ExpertMlpArgs{.kind = kind,
                              .rows = routed.rows,
                              .input = inputs_.data() + offset,
                              .picks = picks_.data() + offset,
                              .picks_per_row = layout_.picks_per_row,
                              .swiglu = {1.702F, 7},
                              .out = outputs_.data() + offset};
  };
  for (size_t first = 0; first < layers.size(); first += lanes) {
    for (int lane = 0; lane < lanes; ++lane) {
      const ops::ExpertMlpArgs args = in_lane(lane, layers[first + lane]);
      store.announce(layers[first + lane].layer, args, {});
      backend_.read_memory(std::as_bytes(std::span(args.input, kHidden)));  // in place of the shared expert
    }
    for (int lane = 0; lane < lanes; ++lane) store.run(layers[first + lane].layer, in_lane(lane, layers[first + lane]));
  }
  for (int lane = lanes - 1; lane >= 0; --lane) {
    in_lane(lane, layers.front());
    device.synchronize();
  }
  std::vector<Bf16> outputs;
  for (const Routed& routed : layers) {
    const size_t values = routed.picks.size() * kHidden;
    outputs.resize(outputs.size() + values);
    device.copy_now(&outputs[outputs.size() - values], outputs_.data() + routed.layer * layer_values_,
                    values * sizeof(Bf16));
  }
  return outputs;
}

std::vector<Bf16> StoreDriver::step(ExpertStore& store, std::span<const Routed> layers) {
  store.begin_step({.rows = layers.front().rows, .sequences = layers.front().rows});
  std::vector<Bf16> outputs = run(store, ops::RowKind::kDecode, layers);
  store.end_step();
  return outputs;
}

std::vector<Bf16> StoreDriver::step_in_lanes(ExpertStore& store, std::span<const Routed> layers) {
  const int lanes = store.begin_step({.rows = std::max(2 * layers.front().rows, 4), .sequences = 4, .most_lanes = 4});
  std::vector<Bf16> outputs = run(store, ops::RowKind::kDecode, layers, lanes);
  store.help_step();
  store.end_step();
  return outputs;
}

std::vector<Bf16> StoreDriver::chunk(ExpertStore& store, const Routed& routed) {
  return run(store, ops::RowKind::kPrefill, {&routed, 1});
}

device::Buffer FaultyBackend::allocate(uint64_t bytes) {
  if (bytes > pretended.largest_allocation) throw Error("too much to allocate at once");
  return real_.device().allocate(bytes);
}

device::Pinning FaultyBackend::pin(std::span<std::byte> memory) {
  if (refuses_pinning) throw Error("cannot pin host memory: not allowed");
  if (memory.size() > pretended.largest_pinning) throw Error("too much to pin at once");
  pinned.push_back(memory);
  device::Pinning pinning = real_.device().pin(memory);
  if (maps_elsewhere) pinning.on_device += kElsewhere;
  return pinning;
}

const std::byte* FaultyBackend::on_host(const std::byte* address) const {
  if (!maps_elsewhere) return address;
  for (const std::span<std::byte> memory : pinned) {
    if (address >= memory.data() && address < memory.data() + memory.size()) throw Error("a host address in a kernel");
  }
  return address - (reinterpret_cast<uintptr_t>(address) & kElsewhere);
}

void FaultyBackend::linear(const ops::LinearArgs& args) {
  real_.linear(args);
  if (has_unknown_sums) *static_cast<std::byte*>(args.out.data) ^= std::byte{1};
}

void FaultyBackend::expert_mlp(const ops::ExpertMlpArgs& args) {
  if (!maps_elsewhere) return real_.expert_mlp(args);
  std::vector slots(args.slots, args.slots + args.experts);
  for (const std::byte*& slot : slots) slot = on_host(slot);
  ops::ExpertMlpArgs translated = args;
  translated.slots = slots.data();
  ops::DividedExpert divided = args.divided != nullptr ? *args.divided : ops::DividedExpert{};
  divided.weights = on_host(divided.weights);
  translated.divided = &divided;
  real_.expert_mlp(translated);
}

void FaultyBackend::collect_picks(const ops::MissReportArgs& args) {
  for (ops::Fetch& matrix : std::span(args.device.plan.fetched(), maps_elsewhere ? ops::kMostSharedMisses : 0))
    matrix.from = on_host(matrix.from);
  real_.collect_picks(args);
}

std::unique_ptr<device::Queue> FaultyBackend::open_queue() {
  return std::make_unique<FaultyQueue>(real_.device().open_queue(), copies_fail);
}

}  // namespace sluice::experts
