#pragma once

// The operations that a model is written against. Each has a header that states its arithmetic, its tie rule and what
// fixes its order of summation. A back end (such as cpu/) implements them all, and owns only scratch, reserved once.
//
// The operations are few and fused, instead of a general tensor library, because the order of a sum is part of the
// contract: within prefill or decode, a row gets the same bits whatever is batched with it. That is why batching,
// prefix caching and speculative decoding change no reply, and a vendor's GEMM, which picks its kernel by the batch
// size, would break it.

#include <bitset>
#include <memory>
#include <span>

#include "base/error.h"
#include "base/thread_pool.h"
#include "device/device.h"
#include "ops/arguments.h"
#include "ops/tensor_core.h"

namespace sluice::ops {

class VisionOps;   // in ops/vision.h
class DraftOps;    // in ops/drafting.h
class AdapterOps;  // in ops/low_rank.h

struct BackendOptions {
  int threads = 1;
  int gpu = 0;                    // modulo the number of visible GPUs
  bool portable_kernels = false;  // in place of the architecture's own, such as Hopper's, whose bits differ
  bool eager = false;             // no graphs, no overlapped launches and no host polling; the bits are the same
  bool named = true;              // and not tried by "auto", which takes no GPU that is emulated in software
};

// What a back end has. The memory plan refuses a model that needs more, or leaves out what it can do without.
struct Capabilities {
  std::bitset<64> weight_formats = ~0ULL;  // by WeightFormat
  std::bitset<64> cache_formats = ~0ULL;   // by CacheFormat
  bool vision = true;
  bool drafts = true;
  bool host_polling = false;  // kernels may wait on the host, and the operations of ops/miss_report.h exist
};

// Memory of Backend::scratch_bytes(limits) that a back end does not own.
struct BorrowedScratch {
  OpLimits limits;
  std::byte* memory = nullptr;
};

// Pointers are to the device's memory and aligned to 16 bytes where they hold rows; outputs overlap nothing; there is
// at least one row. A call is queued on the device, and never waits for it.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual device::Device& device() = 0;
  virtual std::string description() const = 0;  // for the start-up log
  virtual Capabilities capabilities() const = 0;

  virtual uint64_t scratch_bytes(const OpLimits& limits) const = 0;
  // Allocates that scratch, in place of any earlier. It must come before the first operation.
  virtual void reserve(const OpLimits& limits) = 0;
  // Later operations use this scratch and keep to its limits, or with null return to the reserved. Only on lane 0.
  virtual void borrow_scratch(const BorrowedScratch* borrowed) = 0;

  // Sends later operations, and the device's own work, to the queue of a lane. Each lane has its own scratch, so
  // their work may overlap. Those after lane 0 take only decode rows, up to OpLimits::lane_rows.
  virtual void use_lane(int /*lane*/) {}

  virtual void gather(const GatherArgs& args) = 0;
  virtual void add_norm(const AddNormArgs& args) = 0;
  virtual void linear(const LinearArgs& args) = 0;
  virtual void prepare_heads(const PrepareHeadsArgs& args) = 0;
  virtual void select_blocks(const SelectBlocksArgs& args) = 0;
  virtual void attention(const AttentionArgs& args) = 0;
  virtual void route(const RouteArgs& args) = 0;
  virtual void expert_mlp(const ExpertMlpArgs& args) = 0;
  virtual void sample(const SampleArgs& args) = 0;
  virtual void add_parts(const AddPartsArgs& args) = 0;
  virtual void copy_rows(const CopyRowsArgs& args) = 0;

  // Only where the capabilities say so.
  virtual VisionOps& vision() { lacks("vision"); }
  virtual DraftOps& draft_ops() { lacks("drafts"); }
  virtual AdapterOps& adapter_ops() { lacks("adapters"); }
  virtual void post_picks(const MissReportArgs& /*args*/) { lacks("host polling"); }
  virtual void receive_plan(const MissReportArgs& /*args*/) { lacks("host polling"); }
  virtual void collect_picks(const MissReportArgs& /*args*/) { lacks("host polling"); }

  // For measuring the machine: bandwidth, of the device's or pinned memory, and then FLOPs, whose count is returned.
  virtual void read_memory(std::span<const std::byte> memory) = 0;
  virtual double multiply_registers() { return 0; }

 private:
  [[noreturn]] void lacks(const char* what) const { throw Error(description() + " has no " + what); }
};

// The CPU, which also computes the experts that a GPU lacks. Its results are the same for any number of threads and any
// SIMD width.
class HostBackend : public Backend {
 public:
  // From the next reserve() on, prefill rows of NVFP4 experts get the bits of a GPU with this tensor core, or with null
  // the CPU's own. So do those of an NVFP4 linear, if they are on their InputGrid already.
  virtual void imitate(const TensorCore* core) = 0;
  // As expert_mlp(), and the calling thread calls `between_tasks` every few microseconds.
  virtual void interruptible_expert_mlp(const ExpertMlpArgs& args, const std::function<void()>& between_tasks) = 0;
  // As ThreadPool::help(), for the operation that another thread is running.
  virtual void help(int helper) = 0;
};

// After an operation, its threads spin for `spin` before they sleep.
std::unique_ptr<HostBackend> open_cpu_backend(int threads, std::chrono::microseconds spin = ThreadPool::kBriefSpin,
                                              int helpers = 0);

// For a back end that will run none of the text model's operations.
inline constexpr OpLimits kLeastOpLimits{.prefill_rows = 1,
                                         .decode_rows = 1,
                                         .hidden_width = kWidthMultiple,
                                         .widest_input = kWidthMultiple,
                                         .expert_width = kWidthMultiple,
                                         .experts = 1,
                                         .picks_per_row = 1,
                                         .kv_heads = 1,
                                         .max_blocks = 1,
                                         .vocabulary = kWidthMultiple};

}  // namespace sluice::ops
