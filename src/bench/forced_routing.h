#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/forward_batch.h"

namespace sluice::bench {

// The experts that one conversation's tokens use in place of the router's. Benchmarks need them, because random weights
// do not route as trained ones do. Positions past the last start again from the first.
class ForcedPicks {
 public:
  // Only decode has a use for runners-up (experts/forecaster.h), so the positions before `first_decoded` have none.
  ForcedPicks(int positions, int layers, int picks, int runners_up = 0, int first_decoded = 0)
      : positions_(positions),
        picks_(picks),
        runners_up_(runners_up),
        first_decoded_(first_decoded),
        layer_size_(start_of(positions)),
        experts_(layers * layer_size_) {}

  int positions() const { return positions_; }
  // The picks, and then any runners-up.
  std::span<uint16_t> ranking(int position, int layer) {
    return {&experts_[index(position, layer)], size_of(position)};
  }
  std::span<const uint16_t> ranking(int position, int layer) const {
    return {&experts_[index(position, layer)], size_of(position)};
  }
  std::span<uint16_t> at(int position, int layer) { return ranking(position, layer).first(picks_); }
  std::span<const uint16_t> at(int position, int layer) const { return ranking(position, layer).first(picks_); }

 private:
  size_t start_of(int position) const {
    return position * picks_ + std::max(position - first_decoded_, 0) * runners_up_;
  }
  size_t size_of(int position) const { return picks_ + (position % positions_ < first_decoded_ ? 0 : runners_up_); }
  size_t index(int position, int layer) const { return layer * layer_size_ + start_of(position % positions_); }

  int positions_;
  size_t picks_;
  size_t runners_up_;
  int first_decoded_;
  size_t layer_size_;
  std::vector<uint16_t> experts_;
};

// Routes every token by ForcedPicks, with equal weights. Rank 0 looks them up, and sends each other rank its own.
class ForcedRouting final : public model::RoutingOverride {
 public:
  // `draft` is a draft's place in its round, or -1 for a token of the request itself.
  using Lookup = std::function<const ForcedPicks&(RequestId request, int draft)>;

  ForcedRouting(const checkpoint::Checkpoint& whole, Lookup lookup) : whole_(whole), lookup_(std::move(lookup)) {}

  std::unique_ptr<model::RouteTable> open(device::Device& device, const checkpoint::RankShard& shard,
                                          device::Collectives* collectives, ops::RowKind kind, int max_rows) override;

 private:
  class Table;

  const checkpoint::Checkpoint& whole_;
  Lookup lookup_;
};

}  // namespace sluice::bench
