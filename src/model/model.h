#pragma once

// The model runner. It owns the weights, the KV cache and all scratch, allocated once at the sizes of ModelLimits, and
// runs the batches that the engine's scheduler builds. It knows rows and positions, and decides nothing about requests.
//
// Prefill and decode are separate batches, never mixed in one, because their kernels round differently. A decode step
// runs whole, as one graph for each lane. A prefill batch advances a layer at a time and keeps its own activations, so
// that decode steps can run between its layers, and offloaded experts are fetched once for a long batch instead of once
// a chunk.

#include <atomic>
#include <span>

#include "memory/borrowed_pages.h"
#include "model/decoder/decoder.h"
#include "model/decoder/head.h"
#include "model/expert_ranker.h"
#include "model/limits.h"
#include "model/parallel/pipeline_schedule.h"
#include "model/vision/media_feed.h"

namespace sluice::model {

// The caller takes, claims and maps a row's page before running the row.
class Model {
 public:
  // With tiers, `checkpoint` must outlive the model.
  Model(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits, int threads,
        const Progress& progress, const Peers& peers = {});

  const checkpoint::ModelConfig& config() const { return config_; }
  const ModelLimits& limits() const { return limits_; }
  const MediaFeed* media() const { return media_.get(); }  // null without a tower
  Drafter* drafter() { return drafter_.get(); }            // or null
  AdapterStore* adapters() { return adapters_.get(); }     // or null
  memory::KvCache& cache() { return cache_; }
  memory::PageListener* page_listener() const { return peers_.listener; }  // or null
  memory::BorrowedPages* borrowed_pages() { return borrowed_pages_ ? &*borrowed_pages_ : nullptr; }
  // Takes the memory below cache().pages_spanned(), and that of the borrowed pages, from the expert cache. Call it
  // between taking a page and using it.
  void claim_pages() { claim_pages(cache_.pages_spanned()); }

  // Queues decode rows through the whole model, up to their logits, with a request for each. The host is then free, to
  // make the rows' masks for instance, until it finishes the step. Only a blocking miss channel makes this call wait.
  void submit_step(std::span<const TokenRun> runs, std::span<const ops::SampleRequest> requests);
  // Samples, with an adjustment for each row or none at all, and waits. The results last until the next submission.
  std::span<const ops::SampleResult> finish_step(std::span<const ops::LogitAdjustment> adjustments = {});

  void begin_prefill(std::span<const TokenRun> runs);
  // While this holds, the prefill batch's media has to be encoded, a part at a time, before its first layer.
  bool awaits_media() const { return media_ && media_->busy(); }
  void advance_media();
  // Runs the prefill batch's next tick, which is at most a layer, and waits. Returns true after the last.
  bool advance_prefill();
  int prefill_ticks() const { return schedule_.ticks(prefill_); }
  void abandon_prefill();
  // As submit_step() and finish_step(), to sample rows of the finished prefill batch, other than its unread ones. They
  // last until the next step or batch.
  void submit_prefill_logits(std::span<const int32_t> rows, std::span<const ops::SampleRequest> requests);
  std::span<const ops::SampleResult> finish_prefill_logits(std::span<const ops::LogitAdjustment> adjustments = {}) {
    return head_.sample(adjustments);
  }

  // What the other ranks do when rank 0 broadcasts a call. They use its advance_prefill() and abandon_prefill().
  void claim_pages(int pages);
  void follow_step(std::span<const TokenRun> runs);
  void follow_prefill(std::span<const TokenRun> runs);
  void follow_projection(int rows, bool captured);

  // Of a row that the last call sampled. Any number of threads may ask at once.
  std::vector<float> logits(int row) const { return head_.logits(row); }

  // As ForwardBatch::picks(), for the last step or the last prefill batch. Rank 0 gives every stage's layers.
  std::vector<int32_t> picks(ops::RowKind kind, int first_row, int rows) const;

  // Waits for what was queued.
  void wait() { backend_.device().synchronize(); }

  std::vector<float> expert_heat() const { return experts_->heat(); }
  void warm_experts(std::span<const float> heat) { experts_->warm(heat); }
  // Any thread may call expert_counters(), expert_map() and pulse(), which changes whenever work advances.
  ExpertCounters expert_counters() const;
  ExpertMap expert_map() const { return experts_->map(); }
  uint64_t pulse() const { return pulse_; }

 private:
  // What is borrowed from the expert cache.
  struct Loans {
    int pages = 0;
    uint64_t scratch_bytes = 0;
    int64_t host_changes = 0;  // as BorrowedPages::changes()

    bool operator==(const Loans&) const = default;
  };
  // A decoder for steps, with scratch of its own.
  struct Lane {
    device::DeviceArray<std::byte> scratch;
    std::unique_ptr<Decoder> decoder;
    std::unique_ptr<device::Event> event;
  };

  void borrow(const Loans& loans);
  bool has_room_for(uint64_t scratch_bytes, int pages) const;
  uint64_t place_scratch(int chunk_rows);  // returns how much of it is to be borrowed
  void try_long_chunks();
  void begin_step(std::span<const TokenRun> runs);
  void queue_step();
  void queue_inputs();
  void queue_one_lane();
  void queue_lanes(int lanes);
  void project_step();
  void adapt_logits(const AdaptedRows& adapted, const Bf16* normed, int rows);
  int64_t graph_variant(int of_lanes = 0) const;
  void use_lane(int lane);
  void queue_tick(const ForwardBatch& batch, Decoder& decoder, int tick);
  void tap(const TokenChunk& chunk, int layer);
  Lane make_lane(int rows);
  Decoder& step_decoder() const { return *lanes_.front().decoder; }
  ForwardBatch make_batch(const BatchLimits& limits);
  std::unique_ptr<experts::ExpertStore> make_store(const checkpoint::Checkpoint& checkpoint, int threads);
  std::unique_ptr<experts::ExpertStore> with_recorder(const checkpoint::Checkpoint& checkpoint,
                                                      std::unique_ptr<experts::ExpertStore> store);
  void norm_embeddings();

  ops::Backend& backend_;
  checkpoint::ModelConfig config_;
  ModelLimits limits_;
  Peers peers_;
  bool skips_unread_rows_;
  std::atomic<uint64_t> pulse_ = 0;
  memory::ArenaLayout arena_layout_;
  device::Arena arena_;
  std::unique_ptr<experts::ExpertStore> experts_;
  std::optional<memory::BorrowedPages> borrowed_pages_;
  Loans loans_;
  memory::LentSlots lent_slots_;
  Weights weights_;
  std::unique_ptr<AdapterStore> adapters_;
  std::optional<RowAdapters> sampled_adapters_;  // of the prefill rows that go on to the head
  memory::KvCache cache_;
  PrefillScratch prefill_scratch_;
  Decoder prefill_decoder_;
  std::vector<Lane> lanes_;  // the first takes any step, and the others only parts of a small one
  std::unique_ptr<MediaFeed> media_;
  Head head_;
  PipelineSchedule schedule_;
  ForwardBatch prefill_;
  std::optional<int> next_prefill_tick_;  // while a batch is in progress
  ForwardBatch decode_;
  device::DeviceArray<std::byte> decode_hidden_;
  std::optional<ExpertRanker> ranker_;  // with offloaded experts
  std::unique_ptr<Drafter> drafter_;
  device::GraphCache graphs_;
};

}  // namespace sluice::model
