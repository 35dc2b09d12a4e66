#include "experts/piece_copier.h"

#include <algorithm>
#include <utility>

#include "base/units.h"

namespace sluice::experts {
namespace {

// Two are under way at a time. That is about 40 microseconds of PCIe 5, and the most that a miss waits for a promotion.
// Each piece also costs the link 4, so smaller ones would promote less.
constexpr uint64_t kPieceBytes = kMiB;

}  // namespace

void PieceCopier::begin(const Copy& copy) {
  sending_ = copy;
  sent_ = 0;
}

std::optional<PieceCopier::Copy> PieceCopier::await_piece() {
  queues_[side_]->synchronize();
  return std::exchange(arriving_[side_], std::nullopt);
}

void PieceCopier::send_piece() {
  const size_t side = std::exchange(side_, 1 - side_);
  if (!sending_) return;
  const auto& [move, from, to, bytes, staged] = *sending_;
  const uint64_t over_link = bytes - staged.size();
  const uint64_t piece = std::min(kPieceBytes, over_link - sent_);
  queues_[side]->copy(to + sent_, from + sent_, piece);
  sent_ += piece;
  if (sent_ < over_link) return;
  if (!staged.empty()) queues_[side]->copy(to + over_link, staged.data(), staged.size());
  arriving_[side] = std::exchange(sending_, std::nullopt);
}

}  // namespace sluice::experts
