#pragma once

#include <functional>
#include <optional>

#include "experts/expert_cache.h"
#include "experts/piece_copier.h"

namespace sluice::experts {

// Promotes hot experts and writes back cold ones, on the link's two directions at once, in the time that steps' misses
// leave. It runs on the prefetcher's thread, which computes misses while it makes way for them.
class Promoter {
 public:
  // Lends the calling thread to a step's misses for a moment. Returns false if no step may have any.
  using Help = std::function<bool()>;

  // `link_rate` is in bytes a second, or 0 if it is not known.
  Promoter(ExpertCache& cache, const CopyQueues& up, const CopyQueues& down, double link_rate, Help help);

  // Returns once no move is under way, and either none is worth making or `may_begin`, which has the lock, says no.
  void run(Lock& lock, const std::function<bool()>& may_begin);
  // For a thread with nothing to move. Returns whether the step may have more misses.
  bool help_step(Lock& lock);

 private:
  struct Room {
    uint64_t bytes = 0;
    std::optional<double> router_due;  // if so many should arrive just before it
  };

  double send_pieces(PieceCopier& up, PieceCopier& down);
  Room await_link(double rate);
  void note_arrival(double now);
  void begin_copy(PieceCopier& copier, const std::optional<Move>& move);
  void finish_copy(const PieceCopier::Copy& copy);

  ExpertCache& cache_;
  const CopyQueues& up_;
  const CopyQueues& down_;
  double link_rate_;
  Help help_;
  double link_free_at_ = 0;          // when the pieces that were sent should have arrived
  double link_share_ = 1;            // of its rate, that pieces have lately had
  std::optional<double> piece_due_;  // while the newest piece is one that should end with a router
};

}  // namespace sluice::experts
