#pragma once

#include <array>
#include <memory>
#include <optional>

#include "device/device.h"
#include "experts/directory.h"
#include "experts/staging_slots.h"

namespace sluice::experts {

// While one queue's copy runs the next waits on the other, so the link stays busy while the copying thread wakes.
using CopyQueues = std::array<std::unique_ptr<device::Queue>, 2>;

// Makes moves in one direction of the link, a piece at a time, so that its caller can make way for a step's misses.
// The next move may begin before the last has arrived.
class PieceCopier {
 public:
  struct Copy {
    Move move;
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
    uint64_t bytes = 0;
    // The expert ends with its down matrix. What the device has of that, from `down_offset` on, need not cross the
    // link.
    uint64_t down_offset = 0;
    std::optional<StagedMatrix> staged;
  };

  explicit PieceCopier(const CopyQueues& queues) : queues_(queues) {}

  bool is_idle() const { return !sending_ && !arriving_[0] && !arriving_[1]; }
  bool wants_copy() const { return !sending_; }
  bool is_urgent() const { return sending_ && sending_->move.urgent; }
  void begin(const Copy& copy);

  // Returns how many bytes it sent over the link. await_piece() must come between two calls.
  uint64_t send_piece(uint64_t most_bytes);
  // Waits for the older of the two pieces that may be under way, and returns its copy if that is done.
  std::optional<Copy> await_piece();

 private:
  const CopyQueues& queues_;
  size_t side_ = 0;  // the queue of the next piece
  std::optional<Copy> sending_;
  uint64_t sent_ = 0;
  std::array<std::optional<Copy>, 2> arriving_;  // by the queue of its last piece
};

}  // namespace sluice::experts
