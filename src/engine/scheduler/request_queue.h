#pragma once

#include <functional>
#include <list>
#include <vector>

#include "engine/sequence.h"

namespace sluice::engine {

// Decides which requests hold a slot and KV pages, and which wait.
//
// Requests are ordered by priority and then by arrival. One runs as soon as it fits beside the running ones ahead of
// it, and those behind it are preempted if it needs their room. So a small request may pass a large one that has to
// wait, yet never delays it, and the first request always gets to its end. A preempted request loses only its hold on
// its blocks. Preparations, the prefills that no client waits for, run one at a time when there is no request at all.
class RequestQueue {
 public:
  // `abandon_prefill` must clear every sequence's `in_prefill`. `leaving` is called before a sequence lets go of its
  // slot and pages.
  RequestQueue(memory::PrefixCache& cache, int slots, std::function<void()> abandon_prefill,
               std::function<void(const Sequence&)> leaving);

  void add(Sequence sequence) { enter(std::move(sequence), false); }
  void add_preparation(Sequence sequence);
  void cancel(RequestId id, FinishReason reason);
  void drop_preparations();
  void finish_all(FinishReason reason, const std::string& error);

  // Removes finished sequences, unless the prefill batch still writes to their pages.
  void retire();
  // Gives decoding sequences the blocks that they have grown into, and then starts what fits.
  void make_room();
  // The most tokens that a waiting request adds to the first `tokens` of a preparation, if they all begin with those.
  std::optional<int> tokens_added_to(const Sequence& preparation, int tokens) const;

  std::list<Sequence>& running() { return running_; }  // in queue order
  bool empty() const { return running_.empty() && waiting_.empty() && preparations_.empty(); }
  int running_requests() const { return is_preparing() ? 0 : static_cast<int>(running_.size()); }
  int waiting_requests() const { return static_cast<int>(waiting_.size()); }
  int64_t preemptions() const { return preemptions_; }

 private:
  using Position = std::list<Sequence>::iterator;

  Position enter(Sequence sequence, bool is_preparation);
  void admit();
  void begin_preparation();
  bool is_preparing() const { return !running_.empty() && running_.back().is_preparation; }
  void start(Position sequence);
  void preempt_last();
  Sequence remove(Position sequence);

  memory::PrefixCache& cache_;
  std::function<void()> abandon_prefill_;
  std::function<void(const Sequence&)> leaving_;
  std::list<Sequence> running_;
  std::list<Sequence> waiting_;  // in queue order
  std::list<Sequence> preparations_;
  std::vector<int> free_slots_;
  bool changed_ = false;  // since admit() last looked, which takes time in proportion to the prompts' lengths
  int64_t preemptions_ = 0;
};

}  // namespace sluice::engine
