#pragma once

// The scheduler runs the model for the requests, on one thread. The RequestQueue says which requests run, the
// PrefillPlanner which of their prompts' tokens make the next prefill batch, and the PrefillDecodeBalancer whether it
// is time for a layer of that batch or for a decode step. The Speculator adds drafts to a step.
//
// An iteration is at most one prefill layer and one decode step, and leaves the device idle. Queuing further ahead
// would make arrivals and cancellations wait longer, and the prefix cache could not move pages between iterations.
// Grammar masks are made on other threads while the model runs; a sequence whose mask is late sits out, and the others
// go on.

#include <string>
#include <vector>

#include "engine/sampling/rescorer.h"
#include "engine/scheduler/balancer.h"
#include "engine/scheduler/prefill_planner.h"
#include "engine/scheduler/request_queue.h"
#include "engine/speculative/speculator.h"
#include "model/model.h"

namespace sluice::engine {

class Scheduler {
 public:
  using Clock = Speculator::Clock;
  using Duration = PrefillDecodeBalancer::Duration;

  struct Counters {
    int64_t prefill_batches = 0;
    int64_t abandoned_prefills = 0;
    int64_t prefill_layers = 0;
    int64_t prefill_rows = 0;  // in finished batches
    int64_t steps = 0;
    int64_t steps_inside_prefills = 0;
    int64_t recomputed_rows = 0;  // decode rows that were run again, because their pages were dropped
    int64_t late_masks = 0;
    int most_sequences_in_prefill = 0;
    int most_sequences_in_step = 0;
  };

  static Duration steady_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

  explicit Scheduler(model::Model& model, std::unique_ptr<memory::DiskTier> disk = nullptr, Clock clock = steady_time,
                     DraftVerifier* verifier = nullptr);

  // The sequence must fit the window.
  void add(Sequence sequence) { queue_.add(std::move(sequence)); }
  // Prefills a prompt of whole blocks when there is nothing else to do. It must ask for no reply.
  void prepare(Sequence sequence) { queue_.add_preparation(std::move(sequence)); }
  void cancel(RequestId id, FinishReason reason = FinishReason::kCancelled) { queue_.cancel(id, reason); }
  void drop_preparations() { queue_.drop_preparations(); }
  // Ends every request without touching the device.
  void finish_all(FinishReason reason, const std::string& error);

  bool idle() const { return queue_.empty() && !cache_.busy(); }
  void run_iteration();
  // Lets go of the requests that have ended, as each iteration does.
  void retire();

  const Counters& counters() const { return counters_; }
  const memory::PrefixCache& cache() const { return cache_; }
  EngineStats stats() const;

 private:
  struct PrefillBatch {
    std::vector<BatchEntry> entries;  // none between batches
    int rows = 0;
    int layers_run = 0;
    Duration slowest_layer{};
  };

  bool has_streams();
  // These three return whether there was anything to do.
  bool run_prefill();
  bool move_pages();
  bool run_decode_step();

  bool is_worth_finishing_preparation() const;
  bool is_worth_starting_again();
  std::vector<BatchEntry> plan_prefill(PrefillPlanner& planner);
  void begin_prefill();
  void run_layer();
  void report_prefill(double share_done) const;
  void finish_prefill();
  void forget_prefill();
  void abandon_prefill();
  void propose_drafts(std::span<Sequence* const> sequences, int spare_rows);
  // `row_owners` has, for each row of the batch that was just queued, the sequence that draws from it, or null.
  std::span<const ops::LogitAdjustment> collect_adjustments(std::span<Sequence* const> row_owners);
  void await_other_threads();
  void count_batch(int rows);

  model::Model& model_;
  Clock clock_;
  TaskQueue mask_threads_;
  std::vector<ops::LogitAdjustment> adjustments_;
  memory::PrefixCache cache_;
  Speculator speculator_;
  Rescorer rescorer_{model_};
  RequestQueue queue_;
  PrefillPlanner planner_;
  PrefillDecodeBalancer balancer_{model_.limits().tiers.has_value()};
  PrefillBatch prefill_;
  int discarded_layers_ = 0;  // for newcomers, since a batch last finished
  Duration step_time_{};
  Counters counters_;
  decltype(EngineStats::batches_by_rows) batches_by_rows_{};
  int64_t batch_rows_ = 0;
  int64_t prompt_tokens_ = 0;  // of requests whose prefill has ended
  int64_t cached_tokens_ = 0;
};

}  // namespace sluice::engine
