#include "experts/promoter.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/progress.h"
#include "base/trace.h"
#include "base/units.h"

namespace sluice::experts {
namespace {

// Where a miss may come at any time. Two pieces are under way, which is about 40 microseconds of PCIe 5. Each piece
// also costs the link 4, so smaller ones would promote less.
constexpr uint64_t kPieceBytes = kMiB;
constexpr uint64_t kLeastPieceBytes = kMiB / 4;
// About a layer's time. A step's own copies share the copy engine, and must not queue behind more.
constexpr uint64_t kLargestPieceBytes = 7 * kMiB;
constexpr uint64_t kPieceAlignment = 4096;
// The part of the link's rate that each direction gets when both are in use.
constexpr double kDuplexRate = 0.85;
// Attention may be reading keys and values over the link too. So pieces shrink while many arrive after their router.
constexpr double kLateSeconds = 15e-6;
constexpr double kShrinkIfLate = 0.95;
constexpr double kGrowIfOnTime = 1.02;
constexpr double kLeastLinkShare = 0.3;
// Between looks for other work.
constexpr double kHelpSeconds = 100e-6;
// A promotion pauses while misses are served, which gains a tenth on a 40 GB/s link. But with many streams there is
// always a miss, and promotions must still be made.
constexpr double kLongestPauseSeconds = 1e-3;

}  // namespace

Promoter::Promoter(ExpertCache& cache, const CopyQueues& up, const CopyQueues& down, double link_rate, Help help)
    : cache_(cache), up_(up), down_(down), link_rate_(link_rate), help_(std::move(help)) {}

void Promoter::run(Lock& lock, const std::function<bool()>& may_begin) {
  const TraceRange range("promote experts");
  PieceCopier up(up_);
  PieceCopier down(down_);
  std::optional<PieceCopier::Copy> uploaded;
  std::optional<PieceCopier::Copy> written_back;
  while (true) {
    if (uploaded) finish_copy(*uploaded);
    if (written_back) finish_copy(*written_back);
    if (may_begin() && up.wants_copy()) begin_copy(up, cache_.directory.promote());
    if (may_begin() && down.wants_copy()) begin_copy(down, cache_.directory.write_back());
    if (up.is_idle() && down.is_idle()) return;
    // Steps wait for the lock, so it is taken again only when a copy has been sent or has arrived.
    const auto wants = [&] { return std::pair(up.wants_copy(), down.wants_copy()); };
    const auto wanted = wants();
    lock.unlock();
    do {
      // A piece that should end with a router is waited for alone, which shows whether it was late.
      const bool timing = piece_due_.has_value();
      const double seconds = timing ? 0 : send_pieces(up, down);
      uploaded = up.await_piece();
      written_back = down.await_piece();
      link_free_at_ = cache_.clock.seconds() + seconds;
      if (timing) note_arrival(link_free_at_);
    } while (!uploaded && !written_back && wants() == wanted);
    lock.lock();
  }
}

// Returns how long they should take.
double Promoter::send_pieces(PieceCopier& up, PieceCopier& down) {
  if (up.wants_copy() && down.wants_copy()) return 0;
  if (down.is_urgent() && !up.is_urgent() && cache_.serving_misses > 0) {
    down.send_piece(kPieceBytes);
    return 0;
  }
  const double rate = link_rate_ * link_share_ * (up.wants_copy() || down.wants_copy() ? 1 : kDuplexRate);
  const Room room = up.is_urgent() ? Room{kPieceBytes} : await_link(rate);
  const uint64_t sent = std::max(up.send_piece(room.bytes), down.send_piece(room.bytes));
  if (sent == room.bytes) piece_due_ = room.router_due;
  return rate > 0 ? static_cast<double>(sent) / rate : 0;
}

// Waits until a piece would delay no miss, and returns how large it may be.
Promoter::Room Promoter::await_link(double rate) {
  for (const Stopwatch watch; watch.seconds() < kLongestPauseSeconds; std::this_thread::yield()) {
    help_();
    if (cache_.serving_misses > 0) continue;
    const double now = cache_.clock.seconds();
    const std::optional<double> due = cache_.routers.due(now);
    if (!due || rate == 0) break;
    const auto bytes = static_cast<uint64_t>(std::max(*due - std::max(now, link_free_at_), 0.0) * rate);
    if (bytes > kLargestPieceBytes) break;
    if (bytes >= kLeastPieceBytes) return {round_up(bytes, kPieceAlignment), due};
  }
  return {kPieceBytes};
}

void Promoter::note_arrival(double now) {
  const bool late = now > std::exchange(piece_due_, std::nullopt).value_or(now) + kLateSeconds;
  link_share_ = std::clamp(link_share_ * (late ? kShrinkIfLate : kGrowIfOnTime), kLeastLinkShare, 1.0);
}

bool Promoter::help_step(Lock& lock) {
  lock.unlock();
  bool wanted = true;
  for (const Stopwatch watch; wanted && watch.seconds() < kHelpSeconds; std::this_thread::yield()) wanted = help_();
  lock.lock();
  return wanted;
}

void Promoter::begin_copy(PieceCopier& copier, const std::optional<Move>& move) {
  if (!move) return;
  const auto [from, to] = cache_.ends_of(*move);
  const ops::ExpertShape& shape = cache_.layout.layers[cache_.layout.layer_of(move->expert)];
  copier.begin({*move, from, to, shape.bytes(), shape.down_offset(),
                move->to_device() ? cache_.staging.hold(move->expert) : std::nullopt});
}

void Promoter::finish_copy(const PieceCopier::Copy& copy) {
  cache_.directory.finish(copy.move);
  ++(copy.move.to_device() ? cache_.counters.promotions : cache_.counters.write_backs);
  if (copy.staged) {
    cache_.staging.release(*copy.staged);
    ++cache_.counters.staged_promotions;
  }
  cache_.changed.notify_all();
}

}  // namespace sluice::experts
