#include <algorithm>
#include <atomic>
#include <utility>

#include "experts/expert_store.h"

namespace sluice::experts {
namespace {

std::vector<uint64_t> expert_bytes(const ExpertLayout& layout) {
  std::vector<uint64_t> sizes;
  for (const ops::ExpertShape& shape : layout.layers) sizes.insert(sizes.end(), layout.experts, shape.bytes());
  return sizes;
}

class ResidentStore final : public ExpertStore {
 public:
  ResidentStore(ops::Backend& backend, ExpertLayout layout)
      : backend_(backend), layout_(std::move(layout)), memory_(backend.device(), expert_bytes(layout_)) {
    if (!backend.device().is_gpu()) memory_.spread_over_nodes();
    std::vector<const std::byte*> slots(first_slot(static_cast<int>(layout_.layers.size())));
    for (const ExpertRead& read : first_reads()) slots[first_slot(read.layer) + read.expert] = read.place;
    slots_ = {backend.device(), slots};
  }

  std::vector<ExpertRead> first_reads() const override {
    std::vector<ExpertRead> reads;
    uint64_t offset = 0;
    for (int layer = layout_.next_layer(0); layer >= 0; layer = layout_.next_layer(layer + 1)) {
      for (int expert = 0; expert < layout_.experts; ++expert) {
        reads.push_back({layer, expert, memory_.at(std::exchange(offset, offset + layout_.layers[layer].bytes()))});
      }
    }
    return reads;
  }

  void run(int layer, ops::ExpertMlpArgs args) override {
    backend_.expert_mlp(layout_.complete(args, layer, slots_.data() + first_slot(layer)));
  }

  bool computes_elsewhere() const override { return false; }

  int begin_step(const StepSize& size) override {
    hits_ += int64_t{size.rows} * picks_per_token_;
    return 1;
  }
  // Where ranks divide the experts, each counts its expected share of the picks.
  ExpertCounters counters() const override {
    return {.hits = hits_ * layout_.experts / std::max(layout_.experts + layout_.foreign_experts, 1)};
  }
  ExpertMap map() const override {
    ExpertMap map;
    for (int layer = layout_.next_layer(0); layer >= 0; layer = layout_.next_layer(layer + 1)) {
      map.layers.push_back({layer, std::vector(layout_.experts, ExpertHome::kDevice)});
    }
    return map;
  }

 private:
  int first_slot(int layer) const { return layer * layout_.slots_per_layer(); }

  ops::Backend& backend_;
  ExpertLayout layout_;
  device::Arena memory_;
  device::DeviceArray<const std::byte*> slots_;
  int picks_per_token_ = layout_.count() / std::max(layout_.experts, 1) * layout_.picks_per_row;
  std::atomic<int64_t> hits_ = 0;
};

}  // namespace

std::unique_ptr<ExpertStore> make_resident_store(ops::Backend& backend, ExpertLayout layout) {
  return std::make_unique<ResidentStore>(backend, std::move(layout));
}

}  // namespace sluice::experts
