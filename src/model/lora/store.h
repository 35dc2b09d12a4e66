#pragma once

// LoRA adapters, in slots that are allocated with the model. They are never merged, since that would requantise the
// base. Kernels find an adapter through a table on the device, so loading one changes no captured graph.
//
// Routed experts' adapters are in the slot too, wherever the experts themselves are. They are a twentieth of an
// expert's size, and reading them over the link would take longer than the misses do.

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/digest.h"
#include "base/progress.h"
#include "device/arena.h"
#include "model/lora/layout.h"
#include "ops/low_rank.h"

namespace sluice::model {

inline constexpr int kNoAdapter = -1;

// What some adapters together ask of the model. Batches with the same one queue the same operations.
struct AdapterMix {
  int id = 0;               // from 1 up
  std::vector<int> hidden;  // by site: the widest of the adapters', or 0 if none adapts it
};

// The adapters of some rows.
struct AdaptedRows {
  const AdapterMix* mix = nullptr;  // null if no row has one
  const ops::LowRank* table = nullptr;
  const int32_t* places = nullptr;  // as LowRankArgs::row_adapters

  bool has(SiteId site) const { return mix != nullptr && mix->hidden[site.index()] > 0; }
  AdaptedRows from(int row) const { return {mix, table, places == nullptr ? nullptr : places + row}; }
  // Without the input and the output. `scratch` takes the hidden values of `rows` rows.
  ops::LowRankArgs arguments(SiteId site, ops::RowKind kind, int rows, Bf16* scratch) const {
    return {.kind = kind,
            .adapters = table + site.index(),
            .row_adapters = places,
            .hidden = {scratch, rows, mix->hidden[site.index()]}};
  }
};

class AdapterStore {
 public:
  // With `on_host` the slots are in pinned host memory, where the device's kernels read them.
  AdapterStore(device::Device& device, std::shared_ptr<const AdapterLayout> layout, bool on_host = false);

  const std::shared_ptr<const AdapterLayout>& layout() const { return layout_; }

  // Any one thread may call these two, for a slot that no batch uses. load() takes what checkpoint::open_adapter()
  // does, and returns a digest of all that the slot then computes with. If it throws, the slot must not be used.
  Digest load(int slot, const std::string& source, int threads, const Progress& progress = {});
  // From a store with an equal layout.
  void copy(int slot, const AdapterStore& from);

  // The rest is for the thread that runs the model. The first gives rows that have these slots, but for their `places`.
  AdaptedRows mixed_rows(std::span<const int> slots);
  AdaptedRows rows_of(int slot);  // which all have this one
  int32_t place_of(int slot) const { return slot == kNoAdapter ? -1 : slot * static_cast<int>(offsets_.size()); }
  // Zeros unless the slot's adapter changes what the vision tower gives.
  Digest tower_digest(int slot) const { return slot == kNoAdapter ? Digest{} : slots_[slot].tower_digest; }

 private:
  struct Slot {
    std::vector<ops::LowRank> sites;  // with no addresses
    std::vector<std::array<int64_t, ops::kMaxLowRankParts>> b_offsets;
    Digest tower_digest{};
  };

  Bf16* room_of(int slot, size_t site) const;
  void publish(int slot);

  device::Device& device_;
  std::shared_ptr<const AdapterLayout> layout_;
  bool on_host_;
  std::vector<uint64_t> offsets_;  // of each site in a slot
  uint64_t slot_bytes_ = 0;
  device::Arena memory_;
  device::DeviceArray<ops::LowRank> table_;  // [slot][site]
  std::vector<Slot> slots_;
  std::map<std::vector<int>, AdapterMix> mixes_;
};

// Which adapter each row of a batch has.
class RowAdapters {
 public:
  RowAdapters(device::Device& device, AdapterStore& store, int rows) : store_(store), places_(device, rows) {}

  // A slot for each row. The device must have finished with the last ones.
  void assign(std::vector<int> slots);
  void upload();
  int slot(int row) const { return slots_[row]; }
  const AdaptedRows& rows() const { return rows_; }

 private:
  AdapterStore& store_;
  std::vector<int> slots_;
  device::MirroredArray<int32_t> places_;
  AdaptedRows rows_;
};

}  // namespace sluice::model
