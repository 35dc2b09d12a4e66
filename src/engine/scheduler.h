#pragma once

#include <deque>
#include <list>
#include <string>
#include <vector>

#include "engine/sequence.h"
#include "model/model.h"

namespace sluice {

// Decides what the model runs next, on one thread.
//
// Requests start in order of arrival, once there is a slot and pages for their prompt. Each turn runs a few layers of
// the prompt pass and then one step for every sequence that is replying. When a reply needs a page and none is free,
// the youngest sequence gives up its own. It later computes them again, its prompt as prompt rows and its reply as
// reply rows, which gives the bits that it had.
//
// Masks are made on other threads while the model runs. A sequence whose mask is late loses its draw and sits out until
// the mask comes; the others go on.
class Scheduler {
 public:
  struct Counters {
    int64_t prompt_passes = 0;
    int64_t steps_inside_passes = 0;
    int64_t evictions = 0;
    int64_t replayed_rows = 0;
    int64_t late_masks = 0;
    int most_sequences_in_pass = 0;
    int most_sequences_in_step = 0;
  };

  explicit Scheduler(Model& model);

  // The sequence must fit the window.
  void add(Sequence sequence);
  void cancel(RequestId id);
  // Ends every request without touching the device.
  void finish_all(FinishReason reason, const std::string& error);

  bool idle() const { return waiting_.empty() && running_.empty(); }
  void take_turn();

  const Counters& counters() const { return counters_; }
  EngineStats stats() const;

 private:
  struct Running {
    Sequence sequence;
    int slot = 0;
    int computed = 0;  // positions in the cache
    bool in_pass = false;

    bool replying() const { return !sequence.finished() && computed >= sequence.prompt_size(); }
    TokenRun next_tokens(int count) const { return {sequence.tokens().subspan(computed, count), computed, slot}; }
  };
  struct Share {
    Running* owner;
    int rows;
  };

  void retire();
  void admit();
  void begin_pass();
  void advance_pass();
  void finish_pass();
  // Returns whether there was a row to run.
  bool step_replies();
  // `drawers` has, for each row of the batch that was just queued, the sequence that draws from it, or null.
  std::span<const LogitAdjustment> collect_adjustments(std::span<Sequence* const> drawers);
  void await_held_up();
  bool make_room(std::list<Running>::iterator needy);
  void release(const Running& running);

  Model& model_;
  MaskThreads mask_threads_;
  std::vector<LogitAdjustment> adjustments_;
  std::deque<Sequence> waiting_;
  std::list<Running> running_;  // oldest first
  std::vector<int> free_slots_;
  std::vector<Share> pass_;
  int pass_rows_ = 0;
  Counters counters_;
};

}  // namespace sluice
