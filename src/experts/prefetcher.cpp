#include "experts/prefetcher.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/trace.h"

namespace sluice::experts {
namespace {

// A prefill of 2,048 rows or more guesses at all 128 experts, and one of a few rows at none.
constexpr int kRowsPerGuess = 16;
// Where the CPU shares the batch, a wrong copy takes host memory's time from it. Guesses then only keep the link busy
// until the next layer's picks are known.
constexpr int kRowsPerSharedGuess = 256;
// A wave must leave the link two copies to go on with, and be worth its kernels' launch.
constexpr int kFewestWaveSlots = 3;
constexpr int kMostWaves = 16;
// PCIe 5 copies this many in the time that the GPU takes to read a layer's.
constexpr ptrdiff_t kLastWaveExperts = 3;
// One expert's reads fill the disk's queue while the last pieces of the other are packed.
constexpr size_t kReadingThreads = 2;

}  // namespace

ExpertPrefetcher::ExpertPrefetcher(ExpertCache& cache, device::Device& device, double link_rate, Promoter::Help help)
    : cache_(cache),
      up_{device.open_queue(), device.open_queue()},
      down_{device.open_queue(), device.open_queue()},
      promoter_(cache, up_, down_, link_rate, std::move(help)),
      readers_(kReadingThreads),
      thread_([this] { run(); }) {}

ExpertPrefetcher::~ExpertPrefetcher() {
  {
    const Lock lock(cache_.mutex);
    stopping_ = true;
  }
  cache_.changed.notify_all();
  thread_.join();
}

void ExpertPrefetcher::reconsider() {
  {
    const Lock lock(cache_.mutex);
    settled_ = false;
  }
  cache_.changed.notify_all();
}

void ExpertPrefetcher::settle() {
  Lock lock(cache_.mutex);
  cache_.await(lock, [&] { return settled_; });
}

int ExpertPrefetcher::most_short_rows(const ExpertLayout& layout) { return kRowsPerGuess * layout.experts - 1; }

void ExpertPrefetcher::begin_prefill(int rows, int unread_rows, bool one_chunk, bool cpu_shares) {
  const Lock lock(cache_.mutex);
  frugal_ = one_chunk && rows <= most_short_rows(cache_.layout);
  prefill_rows_ = rows;
  unread_rows_ = unread_rows;
  rows_per_guess_ = cpu_shares ? kRowsPerSharedGuess : kRowsPerGuess;
  layer_ = 0;
  guess(cache_.layout.next_layer(0));
  cache_.changed.notify_all();
}

void ExpertPrefetcher::guess(int layer) {
  guesses_.clear();
  for (int expert = 0; layer >= 0 && expert < cache_.layout.experts; ++expert) {
    const ExpertId id = cache_.layout.id(layer, expert);
    if (!cache_.directory[id].on_device()) guesses_.push_back(id);
  }
  std::ranges::sort(guesses_, {}, [&](ExpertId id) { return cache_.directory.heat()[id]; });
  const int rows = prefill_rows_ - (layer + 1 == std::ssize(cache_.layout.layers) ? unread_rows_ : 0);
  guesses_.erase(guesses_.begin(), guesses_.end() - std::min<ptrdiff_t>(rows / rows_per_guess_, std::ssize(guesses_)));
}

std::vector<ExpertId> ExpertPrefetcher::need(int layer, const ExpertHistogram& picked, const CpuChoice& choice) {
  std::vector experts(picked.experts().begin(), picked.experts().end());
  std::ranges::sort(experts, std::greater(), [&](int32_t expert) { return picked.rows(expert); });
  const Lock lock(cache_.mutex);
  release(lock, std::ssize(needed_));
  layer_ = layer;
  for (const int32_t expert : experts) {
    ++cache_.directory[needed_.emplace_back(cache_.layout.id(layer, expert))].device_readers;
  }
  guess(cache_.layout.next_layer(layer + 1));
  cache_.changed.notify_all();
  return choice ? hand_over(lock, choice) : std::vector<ExpertId>();
}

std::vector<ExpertId> ExpertPrefetcher::hand_over(const Lock& lock, const CpuChoice& choice) {
  cache_.throw_if_faulty(lock);
  Directory& directory = cache_.directory;
  std::vector<ExpertId> absent;
  int in_flight = 0;
  for (const ExpertId id : std::views::reverse(needed_)) {
    const ExpertPlace& place = std::as_const(directory)[id];
    if (place.on_device()) continue;
    place.moving || !place.on_host() ? static_cast<void>(++in_flight) : absent.push_back(id);
  }
  absent.resize(choice(absent, in_flight));
  for (const ExpertId id : absent) {
    --directory[id].device_readers;
    ++directory[id].host_readers;
    std::erase(needed_, id);
  }
  cache_.changed.notify_all();
  return absent;
}

bool ExpertPrefetcher::await_wave(const std::byte** slots) {
  const TraceRange range("wait for experts");
  Lock lock(cache_.mutex);
  const Directory& directory = cache_.directory;
  const auto present = [&](ExpertId id) { return directory[id].on_device(); };
  // Most of the work is done beside the last copies, so that the next layer's picks are known soon after those.
  const ptrdiff_t left_behind = frugal_ && std::ssize(needed_) >= 4 * kLastWaveExperts ? kLastWaveExperts : 0;
  cache_.await(
      lock, [&] { return wave_due_ || std::ssize(needed_) - std::ranges::count_if(needed_, present) <= left_behind; });
  wave_size_ = std::ranges::stable_partition(needed_, present).begin() - needed_.begin();
  std::fill_n(slots, cache_.layout.slots_per_layer(), nullptr);
  for (const ExpertId id : std::span(needed_).first(wave_size_)) {
    slots[id % cache_.layout.experts] = cache_.device_slot(directory[id].device);
  }
  return wave_size_ == std::ssize(needed_);
}

void ExpertPrefetcher::release_wave() {
  const Lock lock(cache_.mutex);
  release(lock, wave_size_);
  cache_.changed.notify_all();
}

void ExpertPrefetcher::release(const Lock& /*lock*/, ptrdiff_t count) {
  for (const ExpertId id : std::span(needed_).first(count)) --cache_.directory[id].device_readers;
  needed_.erase(needed_.begin(), needed_.begin() + count);
  wave_due_ = false;
}

void ExpertPrefetcher::release_needed() {
  const Lock lock(cache_.mutex);
  release(lock, std::ssize(needed_));
  ++layer_;
  cache_.changed.notify_all();
}

void ExpertPrefetcher::end_prefill() {
  const Lock lock(cache_.mutex);
  release(lock, std::ssize(needed_));
  guesses_.clear();
  prefill_rows_ = 0;
  settled_ = false;
  cache_.changed.notify_all();
}

void ExpertPrefetcher::lend(memory::LentSlots lent) {
  Lock lock(cache_.mutex);
  loan_ = std::move(lent);
  cache_.changed.notify_all();
  cache_.await(lock, [&] { return !loan_; });
}

void ExpertPrefetcher::run() {
  Lock lock(cache_.mutex);
  try {
    while (!stopping_) {
      cache_.throw_if_faulty(lock);
      if (read_ahead(lock)) continue;
      if (!loan_ && (stage_next(lock) || keep_next(lock))) continue;
      if (!flights_.empty()) {
        land_oldest(lock);
      } else if (loan_) {
        make_loan(*loan_);
      } else if (prefill_rows_ > 0 || !ahead_.empty()) {
        cache_.changed.wait(lock);
      } else if (settled_) {
        if (promoter_.help_step(lock)) continue;
        cache_.changed.wait(lock, [&] { return !settled_ || stopping_ || loan_ || prefill_rows_ > 0; });
      } else {
        const auto is_free = [this] { return !stopping_ && !loan_ && prefill_rows_ == 0; };
        promoter_.run(lock, is_free);
        settled_ = is_free();
        cache_.changed.notify_all();
      }
    }
  } catch (const std::exception& error) {
    if (!lock.owns_lock()) lock.lock();
    cache_.record_fault(lock, error.what());
  }
}

// Returns false, without having released the lock, if there is nothing to do yet.
bool ExpertPrefetcher::stage_next(Lock& lock) {
  if (free_queue(up_) == nullptr) return false;
  const auto awaited = [&](ExpertId id) { return awaits_upload(id); };
  const auto ready = [&](ExpertId id) { return awaited(id) && std::as_const(cache_.directory)[id].on_host(); };
  if (std::ranges::any_of(needed_, awaited)) {
    const auto needed = std::ranges::find_if(needed_, ready);
    return needed != needed_.end() && stage(lock, *needed, false);
  }
  while (!guesses_.empty() && !awaited(guesses_.back())) guesses_.pop_back();
  const auto likeliest = std::find_if(guesses_.rbegin(), guesses_.rend(), ready);
  return likeliest != guesses_.rend() && stage(lock, *likeliest, true);
}

bool ExpertPrefetcher::awaits_upload(ExpertId expert) const {
  const ExpertPlace& place = std::as_const(cache_.directory)[expert];
  return !place.on_device() && !(place.on_host() && place.moving);
}

bool ExpertPrefetcher::stage(Lock& lock, ExpertId expert, bool guess) {
  const std::optional<Move> move =
      frugal_ ? stage_frugally(expert, guess) : cache_.directory.stage(expert, layer_, guess);
  if (move) start_flight(lock, *move, *free_queue(up_));
  if (!move && !guess && cache_.directory.device_slots() < cache_.layout.experts) call_for_wave();
  return move.has_value();
}

// Returns false, without having released the lock, if it began no read.
bool ExpertPrefetcher::read_ahead(Lock& lock) {
  Directory& directory = cache_.directory;
  const auto has = [](const std::vector<ExpertId>& list, ExpertId id) { return std::ranges::count(list, id) > 0; };
  std::vector<ExpertId> wanted;
  const auto consider = [&](ExpertId id) {
    if (std::ssize(wanted) == cache_.most_prefill_reads() || !awaits_upload(id)) return;
    if (!std::as_const(directory)[id].on_host() || has(ahead_, id)) wanted.push_back(id);
  };
  std::ranges::for_each(needed_, consider);
  std::ranges::for_each(std::views::reverse(guesses_), consider);
  const auto spent = std::ranges::partition(ahead_, [&](ExpertId id) { return has(wanted, id) || has(reading_, id); });
  for (const ExpertId id : spent) --directory[id].host_readers;
  ahead_.erase(spent.begin(), spent.end());

  const auto next = std::ranges::find_if(wanted, [&](ExpertId id) { return !has(ahead_, id); });
  if (next == wanted.end() || std::ssize(ahead_) == cache_.most_prefill_reads()) return false;
  ++directory[ahead_.emplace_back(*next)].host_readers;
  reading_.push_back(*next);
  lock.unlock();
  readers_.post([this, expert = *next] { read(expert); });
  lock.lock();
  return true;
}

void ExpertPrefetcher::read(ExpertId expert) {
  Lock lock(cache_.mutex);
  try {
    cache_.bring_to_host(lock, std::span(&expert, 1));
  } catch (const std::exception& error) {
    cache_.record_fault(lock, error.what());
  }
  std::erase(reading_, expert);
  cache_.changed.notify_all();
}

void ExpertPrefetcher::call_for_wave() {
  if (!std::exchange(wave_due_, true)) cache_.changed.notify_all();
}

std::optional<Move> ExpertPrefetcher::stage_frugally(ExpertId expert, bool guess) {
  Directory& directory = cache_.directory;
  // Once a layer's picks are known, those of its experts that are not held are spent too.
  const std::optional<Move> move = directory.stage_behind(expert, layer_ + (needed_.empty() ? 0 : 1));
  if (move || guess) return move;
  const auto reusable = std::ranges::count_if(needed_, [&](ExpertId id) {
    const ExpertPlace& place = std::as_const(directory)[id];
    return place.on_host() && (place.on_device() || place.moving);
  });
  if (reusable < std::max(kFewestWaveSlots, cache_.layout.experts / kMostWaves)) {
    return directory.stage(expert, layer_, false);
  }
  call_for_wave();
  return std::nullopt;
}

// A write-back slows the uploads beside it by a fifth, so only the urgent ones are made while there are any. A short
// prefill makes none: it would wait a tenth longer, and its conversation's experts are mostly in place.
bool ExpertPrefetcher::keep_next(Lock& lock) {
  if (prefill_rows_ <= most_short_rows(cache_.layout) || free_queue(down_) != down_[0].get()) return false;
  const std::optional<Move> move = cache_.directory.write_back(layer_, !flights_.empty());
  if (move) start_flight(lock, *move, *down_[0]);
  return move.has_value();
}

device::Queue* ExpertPrefetcher::free_queue(const CopyQueues& queues) const {
  for (const auto& queue : queues) {
    if (std::ranges::count(flights_, queue.get(), &Flight::queue) == 0) return queue.get();
  }
  return nullptr;
}

void ExpertPrefetcher::start_flight(Lock& lock, const Move& move, device::Queue& queue) {
  flights_.push_back({move, &queue});
  const auto [from, to] = cache_.ends_of(move);
  lock.unlock();
  queue.copy(to, from, cache_.bytes_of(move.expert));
  lock.lock();
}

void ExpertPrefetcher::land_oldest(Lock& lock) {
  const TraceRange range("prefetch expert");
  const Flight flight = flights_.front();
  flights_.pop_front();
  lock.unlock();
  flight.queue->synchronize();
  lock.lock();
  cache_.directory.finish(flight.move);
  ++(flight.move.to_device() ? cache_.counters.prefill_copies : cache_.counters.write_backs);
  cache_.changed.notify_all();
}

// The engine's thread is waiting and no step is running, so the lock may as well be kept.
void ExpertPrefetcher::make_loan(memory::LentSlots lent) {
  device::Queue& queue = *up_[0];  // only one, since a move may fill the slot that an earlier one left
  cache_.counters.displaced += cache_.directory.lend(std::move(lent), [&](const Move& move) {
    const auto [from, to] = cache_.ends_of(move);
    queue.copy(to, from, cache_.bytes_of(move.expert));
  });
  queue.synchronize();
  loan_.reset();
  settled_ = false;
  cache_.changed.notify_all();
}

}  // namespace sluice::experts
