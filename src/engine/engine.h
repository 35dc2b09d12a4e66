#pragma once

// The engine turns token requests into token updates, behind the Generator interface. One thread runs the scheduler,
// which does continuous batching: requests join and leave between decode steps, and each step has a row for every
// sequence that is decoding. Prompts go through chunked prefill, in batches of at most --max-num-batched-tokens rows.
//
// Unlike in vLLM, prefill and decode rows never share a batch. They run different kernels, so that a request's bits do
// not depend on what runs beside it. A prefill batch instead stops after each layer to let decode steps run, so it can
// be large enough to hide the copies of offloaded experts without stalling the streams.
//
// Other threads only add to the lists under `mutex_`, which the engine's thread takes between iterations. So the
// scheduler and the KV cache need no locks. With several ranks, only rank 0 has an Engine; see distributed/commands.h.

#include <atomic>
#include <condition_variable>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/cache/cache_folder.h"
#include "engine/cache/recent_prompts.h"
#include "engine/distributed/process_group.h"
#include "engine/generator.h"
#include "engine/scheduler/scheduler.h"
#include "engine/watchdog.h"

namespace sluice::engine {

// Throws InvalidInput, naming the field, for a value that cannot be used. It does not look at the media.
void check_request(const GenerationRequest& request, int window, int vocabulary);

class Engine final : public Generator {
 public:
  // How long the watchdog waits for progress. It is above the GPU's own wait for the host, whose error says more.
  static constexpr std::chrono::seconds kPatience{120};

  Engine(std::shared_ptr<ops::Backend> backend, std::unique_ptr<model::Model> model,
         std::unique_ptr<CacheFolder> folder = nullptr, std::vector<MemoryUse> memories = {},
         std::shared_ptr<ProcessGroup> group = nullptr, std::chrono::milliseconds patience = kPatience,
         DraftVerifier* verifier = nullptr);
  ~Engine() override;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  RequestId submit(GenerationRequest request, Listener listener) override;
  void cancel(RequestId id) override { end_request(id, FinishReason::kCancelled); }
  void prepare(GenerationRequest request) override;
  int window() const override { return model_->limits().window; }
  int concurrency(int tokens) const override;
  int vocabulary() const override { return model_->config().vocabulary; }
  std::optional<VisionInput> vision() const override;
  std::string device() const override;
  std::string drafter() const override;
  EngineStats stats() const override;
  Placement placement() const override { return {memories_, model_->expert_map()}; }
  std::optional<std::string> fault() const override;

  // For a ControlledEngine. Ids are unique in the process, so that a request can have one before it has an engine.
  static RequestId next_id();
  void check(const GenerationRequest& request) const;
  void submit_as(RequestId id, GenerationRequest request, Listener listener);
  void abort(RequestId id) { end_request(id, FinishReason::kAborted); }
  model::AdapterStore* adapters() const { return model_->adapters(); }   // or null
  const std::shared_ptr<ProcessGroup>& group() const { return group_; }  // or null
  // Its destruction will then free the back end's scratch too, and leave the other ranks asleep, where it would stop
  // them.
  void prepare_to_sleep() { sleeps_ = true; }
  // These three wait for the engine's thread. While it is frozen, requests can come and end, but nothing runs.
  void set_frozen(bool frozen);
  void drop_preparations();
  // As AdapterStore::load(), on every rank. A lone rank goes on serving meanwhile.
  Digest load_adapter(int slot, const std::string& source, int threads);

 private:
  // A request's last update waits for publish(), so that a client that has its reply finds it counted in stats().
  Listener hold_last_update(Listener listener);
  void publish();
  void end_request(RequestId id, FinishReason reason);
  // Waits for the engine's thread to call `work`, and throws what that throws.
  void between_iterations(const std::function<void()>& work);
  void run();
  // Runs `work` unless the engine has failed, and publishes. An exception from it is such a failure, and ends every
  // request.
  void attempt(const std::function<void()>& work);
  void end_job(const std::string& cause);
  void save();
  // Waits for work, and hands what has arrived to the scheduler. Returns false when it is time to stop.
  bool collect();

  std::shared_ptr<ProcessGroup> group_;  // or null
  std::shared_ptr<ops::Backend> backend_;
  std::unique_ptr<model::Model> model_;
  std::unique_ptr<CacheFolder> folder_;  // or null
  std::vector<MemoryUse> memories_;
  Scheduler scheduler_;
  std::atomic<uint64_t> ended_transfers_ = 0;  // of pages, which count as progress beside the model's work
  Watchdog watchdog_;
  RecentPrompts recent_prompts_;
  bool frozen_ = false;  // only the engine's thread uses this and the next
  std::vector<std::pair<Listener, GenerationUpdate>> last_updates_;
  std::atomic<bool> sleeps_ = false;

  mutable std::mutex mutex_;  // guards the seven below
  std::vector<Sequence> arrivals_;
  std::vector<Sequence> preparations_;
  std::vector<std::pair<RequestId, FinishReason>> cancellations_;
  std::vector<std::packaged_task<void()>> tasks_;
  EngineStats stats_;
  std::optional<std::string> fault_;
  bool stopping_ = false;

  std::condition_variable wake_;
  std::thread thread_;  // sleeps when there is nothing to do
};

}  // namespace sluice::engine
