#pragma once

#include <deque>
#include <thread>

#include "base/task_queue.h"
#include "experts/expert_cache.h"
#include "experts/promoter.h"

namespace sluice::experts {

// The thread that copies experts between the tiers. During a prefill batch it brings in what the batch needs, and then
// what its next layer probably will, and makes room for the hottest of those to stay. Otherwise it runs the
// Promoter, and sleeps once there is nothing worth moving. The engine's
// thread makes every call.
//
// Decode copies nothing ahead for its next layer, since an expert takes longer to copy than a layer to run. Even with
// every pick foretold that gained nothing.
//
// It never waits for the disk. Other threads read the next few experts, so that the disk stays busy while one expert
// is packed and another uploaded.
//
// A short prefill spends its time on the link, so it should not evict what its later layers would have to copy back.
// Until it has left enough slots behind, it computes a layer's experts in waves that reuse a few. So does any prefill
// on a device that has fewer slots than a layer has experts.
class ExpertPrefetcher {
 public:
  // `link_rate` and `help` are for the Promoter.
  ExpertPrefetcher(ExpertCache& cache, device::Device& device, double link_rate, Promoter::Help help);
  ~ExpertPrefetcher();
  ExpertPrefetcher(const ExpertPrefetcher&) = delete;
  ExpertPrefetcher& operator=(const ExpertPrefetcher&) = delete;

  // Says that heat has changed, or that slots have been released.
  void reconsider();
  // Waits until there is nothing to move.
  void settle();

  // A short prefill waits for the link, and a longer one hides its copies behind its matmuls.
  static int most_short_rows(const ExpertLayout& layout);
  void begin_prefill(int rows, int unread_rows, bool one_chunk, bool cpu_shares);
  // Says how many of the absent experts, from the first, the CPU should take from the link. Those with the fewest rows
  // come first. `in_flight` more are on their way.
  using CpuChoice = std::function<int(std::span<const ExpertId> absent, int in_flight)>;

  // Holds the picked experts of `layer` on the device, in place of those held before, whose readers must have finished.
  // Those with the most rows are copied first. Returns the first that `choice` takes, as hand_over() does.
  std::vector<ExpertId> need(int layer, const ExpertHistogram& picked, const CpuChoice& choice = {});
  // Gives up the needed experts that `choice` takes, each held for a host reader. Any thread may call this.
  std::vector<ExpertId> hand_over(const CpuChoice& choice) { return hand_over(Lock(cache_.mutex), choice); }
  // Waits for a wave of them, and sets their entries of `slots` and the others to null. Returns true if it is the last.
  // Any other must be released, once its readers have finished, before the next can come.
  bool await_wave(const std::byte** slots);
  void release_wave();
  void release_needed();
  void end_prefill();

  // As Directory::lend(), once the moves that are under way have ended. It waits.
  void lend(memory::LentSlots lent);

 private:
  struct Flight {
    Move move;
    device::Queue* queue;
  };

  std::vector<ExpertId> hand_over(const Lock& lock, const CpuChoice& choice);
  void run();
  bool stage_next(Lock& lock);
  bool stage(Lock& lock, ExpertId expert, bool guess);
  bool read_ahead(Lock& lock);
  void read(ExpertId expert);
  bool awaits_upload(ExpertId expert) const;
  void call_for_wave();
  std::optional<Move> stage_frugally(ExpertId expert, bool guess);
  bool keep_next(Lock& lock);
  device::Queue* free_queue(const CopyQueues& queues) const;
  void start_flight(Lock& lock, const Move& move, device::Queue& queue);
  void land_oldest(Lock& lock);
  void make_loan(memory::LentSlots lent);
  void guess(int layer);
  void release(const Lock& lock, ptrdiff_t count);

  ExpertCache& cache_;
  CopyQueues up_;
  CopyQueues down_;
  Promoter promoter_;
  std::deque<Flight> flights_;

  // The expert cache's mutex guards these.
  bool stopping_ = false;
  bool settled_ = false;
  std::optional<memory::LentSlots> loan_;  // that is yet to be made
  int prefill_rows_ = 0;                   // 0 between prefill batches
  int unread_rows_ = 0;                    // that skip the last layer's experts
  bool frugal_ = false;
  int rows_per_guess_ = 1;
  bool wave_due_ = false;
  int layer_ = 0;
  std::vector<ExpertId> needed_;  // the wave comes first
  ptrdiff_t wave_size_ = 0;
  std::vector<ExpertId> guesses_;  // the likeliest last
  // Experts that were on the disk, each held on the host until its upload begins, and those of them yet to arrive.
  std::vector<ExpertId> ahead_;
  std::vector<ExpertId> reading_;

  TaskQueue readers_;
  std::thread thread_;
};

}  // namespace sluice::experts
