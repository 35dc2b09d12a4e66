#pragma once

// Only rank 0 has a scheduler and a prefix cache. Its model and its cache broadcast each call as a worker command, and
// every other rank runs a loop that makes the same call on its own shard. So there is one set of decisions, where
// schedulers that ran in step on each rank would drift apart, since they go by measured time.
//
// A command is a few bytes for each row, and goes out before rank 0 starts its own part of the work. Commands that
// nobody waits for are sent with the next one that somebody does.

#include <mutex>

#include "engine/cache/cache_folder.h"
#include "model/model.h"
#include "ranks/job.h"

namespace sluice::engine {

enum class WorkerCommand : uint8_t {
  kClaimPages,
  kBeginPrefill,
  kAdvancePrefill,
  kAbandonPrefill,
  kStep,
  kProject,
  kMap,
  kCopy,
  kStartTransfer,
  kTransferState,
  kMarkUsed,
  kLoadAdapter,
  kStop,
};

class CommandBroadcaster final : public model::ModelListener {
 public:
  CommandBroadcaster(ranks::RankJob& job, const checkpoint::RankShard& shard)
      : job_(job), stage_ranks_(shard.layout.tensor) {}

  void claim_pages(int pages) override;
  void begin_prefill(std::span<const model::TokenRun> runs) override;
  void abandon_prefill() override;
  void project(int rows, bool captured) override;
  void step(std::span<const model::TokenRun> runs) override;
  void advance_prefill() override;
  void await_others() override;
  ExpertCounters total(const ExpertCounters& own) const override;

  void map(int sequence, int first_block, std::span<const int32_t> pages) override;
  void copy(memory::PagePlace to, memory::PagePlace from) override;
  void start_transfer(int buffer, const Digest& key, bool is_read) override;
  memory::TransferState transfer_state(int buffer) override;
  void mark_used(const Digest& key) override;

  // As AdapterStore::load(), while each other rank reads its own shard. The digest covers them all, and if any fails,
  // this throws its error.
  Digest load_adapter(model::AdapterStore& own, int slot, const std::string& source, int threads);

  // The last command. It returns once the other ranks have saved what they keep.
  void stop();

 private:
  using enum WorkerCommand;

  void send(const auto&... values);  // after whatever is still unsent
  void send_runs(WorkerCommand command, std::span<const model::TokenRun> runs);

  ranks::RankJob& job_;
  int stage_ranks_;
  ranks::RankMessage unsent_;
  mutable std::mutex mutex_;  // guards the one below
  ExpertCounters others_;
};

// Returns after the command to stop. `folder` may be null.
void follow_commands(ranks::RankJob& job, model::Model& model, CacheFolder* folder);

}  // namespace sluice::engine
