#pragma once

// The routed experts, which are nine tenths of the model. Where they do not all fit the GPU, its memory is a cache of
// the host's, and that of the checkpoint's files. The Directory says where each expert is and how hot it is, and the
// ExpertPrefetcher moves them.
//
// A miss does not bring its expert in, as it would in an ordinary cache, because PCIe could not carry them all. It is
// computed where the expert lies, by the CPU and the link together, and only experts that stay hot are promoted. Both
// give the same bits, so placement never shows in a reply.

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/arena.h"
#include "experts/expert_layout.h"
#include "experts/miss_split.h"
#include "memory/expert_tiers.h"
#include "ops/backend.h"
#include "types/placement.h"

namespace sluice::experts {

// A step of more rows is not split into lanes, which would then each miss many of the same experts.
inline constexpr int kMostLaneRows = 16;

// The most prefill rows that a store's start() gives the back end, to compare its bits with the CPU's.
inline constexpr int kTrialRows = 8;

struct StepSize {
  int rows = 0;
  int sequences = 0;
  int most_lanes = 1;
  bool ranked = false;  // observe_rankings() will follow

  float tokens_per_sequence() const { return static_cast<float>(rows) / static_cast<float>(sequences); }
};

// Holds the routed experts, and computes each pick wherever its expert is, with the same bits. One thread calls it.
// After a read, a copy or a wait has failed, every call that would give a result throws.
class ExpertStore {
 public:
  virtual ~ExpertStore() = default;

  // Loading: make these reads, reserve the back end's scratch, and then start.
  virtual std::vector<ExpertRead> first_reads() const = 0;
  virtual void start() {}

  // A layer's work is announced as soon as its picks are made, and run at least one operation later. Both calls queue
  // it. They fill in the slots, count and shape. They may wait, unless the rows are decode rows that can_be_captured().
  virtual void announce(int /*layer*/, ops::ExpertMlpArgs /*args*/, std::span<const ops::RowRun> /*runs*/) {}
  virtual void run(int layer, ops::ExpertMlpArgs args) = 0;
  virtual bool can_be_captured() const { return true; }
  // Whether announce() sends work to another processor, and so must be given any adapters' update already.
  virtual bool computes_elsewhere() const { return true; }

  // Around each decode step and each prefill batch. The device must be idle at each end_...() call.
  // A step may run as several lanes, each with some of its sequences, so that one computes while another's misses are
  // served. begin_step() returns how many lanes pay, and use_lane() says whose layers come next.
  virtual int begin_step(const StepSize& /*size*/) { return 1; }
  virtual void use_lane(int /*lane*/) {}
  // Once the step is queued, lends the calling thread to its misses, until about its last layer.
  virtual void help_step() {}
  virtual void end_step() {}
  // An ended step's, as PickForecaster::forecast() takes them. Another step may be running.
  virtual void observe_rankings(std::span<const ops::RowRun> /*runs*/, std::span<const int32_t> /*rankings*/) {}
  // The last layer's experts will not see the batch's `unread_rows`.
  virtual void begin_prefill(int /*rows*/, int /*unread_rows*/) {}
  virtual void end_prefill_layer() {}
  virtual void end_prefill() {}

  // Clears these slots, and takes back all others. Only between steps and between layers.
  virtual void lend(const memory::LentSlots& /*lent*/) {}
  // The host's slots, or null unless they can be lent.
  virtual const device::Arena* lendable_host_slots() { return nullptr; }

  // Any thread may call counters() and map().
  virtual ExpertCounters counters() const = 0;
  virtual ExpertMap map() const = 0;
  // How much each expert has lately been used, by layer; empty where that does not matter.
  virtual std::vector<float> heat() const { return {}; }
  // Takes up the heat of an earlier run. Heat of another shape is ignored.
  virtual void warm(std::span<const float> /*heat*/) {}
};

// Every expert stays in the device's memory.
std::unique_ptr<ExpertStore> make_resident_store(ops::Backend& backend, ExpertLayout layout);

// For the CPU: host memory is a cache of the checkpoint's files.
std::unique_ptr<ExpertStore> make_paged_store(ops::Backend& backend, ExpertLayout layout, int slots,
                                              ExpertReader reader);

struct OffloadOptions {
  int threads = 1;  // that compute misses
  // Measured at start-up unless given.
  std::optional<MissRates> rates;
  // The most in a step. By default, steps are split while misses take much of their time.
  std::optional<int> lanes;
  // How long the device waits for the host. It allows for a layer's experts coming from a slow disk.
  std::chrono::milliseconds timeout = std::chrono::seconds(100);
  bool adapted = false;  // calls may have an adapter's update
};

struct OffloadRows {
  int prefill = 0;  // the most in a batch
  int chunk = 0;    // a batch of up to so many is never cut into chunks
  int decode = 0;
};

// The device's memory is a cache of the host's, and that of the files. Device slots fill `arena` from its end.
std::unique_ptr<ExpertStore> make_offload_store(ops::Backend& backend, ExpertLayout layout,
                                                const memory::ExpertTiers& tiers, const device::Arena& arena,
                                                const OffloadRows& rows, ExpertReader reader,
                                                const OffloadOptions& options);
// What that store takes of the device's memory, beside the arena.
uint64_t offload_scratch_bytes(const ExpertLayout& layout, int decode_rows);

}  // namespace sluice::experts
