#include "experts/piece_copier.h"

#include <algorithm>
#include <utility>

namespace sluice::experts {

void PieceCopier::begin(const Copy& copy) {
  sending_ = copy;
  sent_ = 0;
}

std::optional<PieceCopier::Copy> PieceCopier::await_piece() {
  side_ = 1 - side_;
  queues_[side_]->synchronize();
  return std::exchange(arriving_[side_], std::nullopt);
}

uint64_t PieceCopier::send_piece(uint64_t most_bytes) {
  if (!sending_) return 0;
  const auto& [move, from, to, bytes, down_offset, staged] = *sending_;
  const uint64_t over_link = staged ? down_offset + staged->lacking : bytes;
  const uint64_t piece = std::min(most_bytes, over_link - sent_);
  queues_[side_]->copy(to + sent_, from + sent_, piece);
  sent_ += piece;
  if (sent_ < over_link) return piece;
  if (staged) queues_[side_]->copy(to + over_link, staged->memory + staged->lacking, bytes - over_link);
  arriving_[side_] = std::exchange(sending_, std::nullopt);
  return piece;
}

}  // namespace sluice::experts
