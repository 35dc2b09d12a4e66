#include "model/lora/store.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/thread_pool.h"
#include "model/lora/packing.h"

namespace sluice::model {
namespace {

struct CopiedPiece {
  size_t site;
  const PackedSite::Piece* piece;
  uint64_t checksum = 0;
  bool is_zero = false;
};

}  // namespace

AdapterStore::AdapterStore(device::Device& device, std::shared_ptr<const AdapterLayout> layout, bool on_host)
    : device_(device), layout_(std::move(layout)), on_host_(on_host), slots_(layout_->room().slots) {
  for (const Site& site : layout_->sites()) offsets_.push_back(std::exchange(slot_bytes_, slot_bytes_ + site.bytes()));
  std::vector<uint64_t> sizes;
  for (size_t item = 0; item < slots_.size() * offsets_.size(); ++item) {
    if (const uint64_t bytes = layout_->sites()[item % offsets_.size()].bytes(); bytes > 0) sizes.push_back(bytes);
  }
  memory_ = on_host ? device::Arena::pinned(device, sizes) : device::Arena(device, sizes);
  table_ = {device, slots_.size() * offsets_.size()};
}

Bf16* AdapterStore::room_of(int slot, size_t site) const {
  return reinterpret_cast<Bf16*>(memory_.at(slot * slot_bytes_ + offsets_[site]));
}

Digest AdapterStore::load(int slot, const std::string& source, int threads, const Progress& progress) {
  const checkpoint::LoraAdapter adapter = checkpoint::open_adapter(source, layout_->whole());
  require_room(source, room_for(adapter, layout_->whole()), layout_->room());
  const std::vector<Site>& sites = layout_->sites();
  std::vector<PackedSite> packed(sites.size());
  std::vector<CopiedPiece> pieces;
  for (size_t site = 0; site < sites.size(); ++site) {
    packed[site] = plan_packing(adapter, sites[site]);
    for (const PackedSite::Piece& piece : packed[site].pieces) pieces.push_back({site, &piece});
  }

  std::mutex mutex;
  uint64_t done = 0;
  ThreadPool(threads).for_each(std::ssize(pieces), [&](int64_t index, int /*thread*/) {
    CopiedPiece& copied = pieces[index];
    const std::vector<Bf16> values = copied.piece->make();
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    copied.checksum = checksum(bytes);
    copied.is_zero = std::ranges::all_of(values, [](Bf16 value) { return to_float(value) == 0; });
    device_.copy_now(room_of(slot, copied.site) + copied.piece->offset, bytes.data(), bytes.size());
    const std::lock_guard lock(mutex);
    if (progress) progress(++done, pieces.size());
  });

  // A module that was never trained still has the zeros that its B began with, and then costs nothing.
  Slot loaded{std::vector<ops::LowRank>(sites.size())};
  for (const auto& [site, piece, sum, is_zero] : pieces) {
    if (piece->part >= 0 && !is_zero) loaded.sites[site] = packed[site].shape;
  }
  for (const PackedSite& site : packed) loaded.b_offsets.push_back(site.b_offsets);

  Digester all;
  bool adapts_tower = false;
  for (const auto& [site, piece, sum, is_zero] : pieces) {
    const ops::LowRank& shape = loaded.sites[site];
    if (shape.hidden == 0) continue;
    const ops::LowRankPart part = piece->part >= 0 ? shape.parts[piece->part] : ops::LowRankPart{};
    all.value(site)
        .value(piece->part)
        .value(sum)
        .value(part.first_hidden)
        .value(part.rank)
        .value(float_bits(part.scale));
    adapts_tower |= sites[site].kind > SiteKind::kHead;
  }
  const Digest digest = all.finish();
  if (adapts_tower) loaded.tower_digest = digest;
  slots_[slot] = std::move(loaded);
  publish(slot);
  return digest;
}

void AdapterStore::copy(int slot, const AdapterStore& from) {
  slots_[slot] = from.slots_[slot];
  device::Device& copier = from.device_.is_gpu() ? from.device_ : device_;
  for (size_t site = 0; site < offsets_.size(); ++site) {
    if (slots_[slot].sites[site].hidden == 0) continue;
    copier.copy_now(room_of(slot, site), from.room_of(slot, site), layout_->sites()[site].bytes());
  }
  publish(slot);
}

void AdapterStore::publish(int slot) {
  std::vector<ops::LowRank> sites = slots_[slot].sites;
  for (size_t site = 0; site < sites.size(); ++site) {
    if (sites[site].hidden == 0) continue;
    const auto* room = reinterpret_cast<const std::byte*>(room_of(slot, site));
    sites[site].a = reinterpret_cast<const Bf16*>(on_host_ ? memory_.on_device(room) : room);
    for (int part = 0; part < ops::kMaxLowRankParts; ++part) {
      sites[site].parts[part].b = sites[site].a + slots_[slot].b_offsets[site][part];
    }
  }
  device_.copy_now(table_.data() + place_of(slot), sites.data(), sites.size() * sizeof(ops::LowRank));
}

AdaptedRows AdapterStore::mixed_rows(std::span<const int> slots) {
  std::vector<int> hidden(offsets_.size());
  std::vector<bool> seen(slots_.size());
  for (const int slot : slots) {
    if (slot == kNoAdapter || seen[slot]) continue;
    seen[slot] = true;
    for (size_t site = 0; site < hidden.size(); ++site)
      hidden[site] = std::max(hidden[site], slots_[slot].sites[site].hidden);
  }
  if (std::ranges::max(hidden) == 0) return {};
  AdapterMix& mix = mixes_[hidden];
  if (mix.id == 0) mix = {static_cast<int>(mixes_.size()), std::move(hidden)};
  return {&mix, table_.data()};
}

AdaptedRows AdapterStore::rows_of(int slot) {
  if (slot == kNoAdapter) return {};
  return {mixed_rows({&slot, 1}).mix, table_.data() + place_of(slot)};
}

void RowAdapters::assign(std::vector<int> slots) {
  slots_ = std::move(slots);
  std::ranges::transform(slots_, places_.host(), [this](int slot) { return store_.place_of(slot); });
  rows_ = store_.mixed_rows(slots_);
  rows_.places = places_.data();
}

void RowAdapters::upload() {
  if (rows_.mix != nullptr) places_.upload(0, slots_.size());
}

}  // namespace sluice::model
