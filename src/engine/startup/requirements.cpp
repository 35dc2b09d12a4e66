#include "engine/startup/requirements.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/fail.h"
#include "checkpoint/load/open.h"
#include "platform/machine.h"

namespace sluice::engine {
namespace {

constexpr int kGpuChunkRows = 8192;
constexpr int kCpuChunkRows = 512;
// Each expert then gets twice or four times the rows, so less of its matmuls is padding. The plan keeps no room for
// this scratch, which would shorten the window.
constexpr int kLongChunkRows = 2 * kGpuChunkRows;
// A prefill batch whose experts have to be fetched takes enough rows for their GEMMs to hide the copies.
constexpr int kChunksInTieredBatch = 4;
// A pipeline's batch is as long, in smaller chunks, since its stages are all at work only once each has had a chunk.
constexpr int kPipelineChunkDivisor = 2;
// Scoring a prompt and recomputing dropped pages go this many rows at a time, however few sequences are allowed.
constexpr int kFewestDecodeRows = 32;
// With a drafter: eight sequences and all their drafts.
constexpr int kFewestDraftedRows = 8 * (kMaxDrafts + 1);

// More than the rows of the largest segment, or of six images of the default size.
constexpr int kCachedMediaRows = 32768;

constexpr int kMediaRowsOfLargestImage = 16384;
// More than the rows of one image of the default size.
constexpr int kMediaRowsOfOneImage = 6144;

// In order of preference. Batches of several chunks come before a long window, since each copies most of the experts.
constexpr auto kLowVramSizes = std::to_array<LowVramSizes>({
    {131072, kGpuChunkRows, 4, 64, kCachedMediaRows},
    {131072, 4096, 8, 32, kCachedMediaRows},
    {131072, 4096, 4, 8, kMediaRowsOfLargestImage},
    {65536, 4096, 4, 16, kCachedMediaRows},
    {memory::kUsefulWindow, kGpuChunkRows, 4, 64, kCachedMediaRows},
    {memory::kUsefulWindow, 4096, 4, 16, kCachedMediaRows},
    {memory::kUsefulWindow, 4096, 1, 4, kMediaRowsOfOneImage},
    {memory::kUsefulWindow, 2048, 1, 0, kMediaRowsOfOneImage},
    {memory::kUsefulWindow, 4096, 1, 16, kMediaRowsOfOneImage, /*head_on_host=*/true},
    {memory::kUsefulWindow, 1024, 1, 0, kMediaRowsOfOneImage, /*head_on_host=*/true},
});
// Enough for a wave of experts beside the two that are on their way.
constexpr int kFewestLowVramSlots = 8;
// Beyond what it has already. Only a GPU that can hold a layer's experts spares this.
constexpr uint64_t kDesktopBytes = 512 * kMiB;
// The CPU's back end stands in for that of a GPU which is only described. CUDA's scratch is up to this much larger,
// which a small GPU cannot afford to leave out.
constexpr uint64_t kScratchBeyondCpusBytes = 288 * kMiB;
// With fewer of the experts on the GPU than one in this many, most of a step goes on misses, and a draft's rows bring
// nearly as many of those as they would as steps of their own.
constexpr int kMostExpertsPerSlotForDrafts = 3;

// Scratch is sized for the longest window that could be chosen; the one that fits needs no more.
model::ModelLimits first_limits(const checkpoint::Checkpoint& own, const EngineOptions& options,
                                const EngineRequirements& required, bool tiered) {
  const checkpoint::ModelConfig& config = own.config();
  const bool gpu = !required.memory.gpu.empty();
  const LowVramSizes sizes = required.low_vram.value_or(LowVramSizes{.window = config.max_positions,
                                                                     .chunk_rows = gpu ? kGpuChunkRows : kCpuChunkRows,
                                                                     .media_rows = kCachedMediaRows});
  const bool drafted = !required.shard.taps.empty();
  return {.prefill_rows = prefill_batch_rows(options, required, tiered),
          .decode_rows = std::max(options.max_num_seqs, drafted ? kFewestDraftedRows : kFewestDecodeRows),
          .sequences = options.max_num_seqs,
          .window = std::min(options.max_model_len.value_or(sizes.window), config.max_positions),
          .candidates = std::min(options.tokens_with_text.value_or(config.vocabulary), config.vocabulary),
          .cache_format = options.cache_format,
          .chunk_rows = options.ranks.pipeline > 1 ? sizes.chunk_rows / kPipelineChunkDivisor : sizes.chunk_rows,
          .tiers = tiered ? std::optional(memory::ExpertTiers{.device_slots = gpu ? 1 : 0}) : std::nullopt,
          .drafter = required.drafter.get(),
          .draft_depth = options.draft_depth,
          .routing = options.routing,
          .media_rows = required.loads_tower ? sizes.media_rows : 0,
          .shard = required.shard,
          .borrows_scratch = tiered && required.may_lend_scratch,
          .seldom_read_on_host = required.memory.host_weight_bytes > 0,
          .low_vram =
              required.low_vram ? std::optional(model::LowVram{sizes.cached_blocks, sizes.head_on_host}) : std::nullopt,
          .adapters = required.adapters,
          .keeps_picks = options.keeps_picks && required.shard.place() == 0};
}

memory::Budget gpu_budget(const Machine& machine, const EngineOptions& options) {
  if (!options.gpu_memory_fraction) return {machine.gpu_free_bytes, options.gpu_memory};
  const double allowed = *options.gpu_memory_fraction * static_cast<double>(machine.gpu_memory.total_bytes);
  return {machine.gpu_free_bytes, std::min(static_cast<uint64_t>(allowed), machine.gpu_free_bytes)};
}

memory::Budget divided(memory::Budget budget, int ranks) {
  budget.free_bytes /= ranks;
  if (budget.limit) *budget.limit /= ranks;
  return budget;
}

bool loads_tower(const ops::Backend& backend, const checkpoint::Checkpoint& own, const EngineOptions& options) {
  return options.vision && backend.capabilities().vision && own.weights().tower != nullptr;
}

// Completes `required`, which has its drafter, its shard and any low-VRAM sizes.
EngineRequirements requirements_with(EngineRequirements required, ops::Backend& backend, const Machine& machine,
                                     const checkpoint::Checkpoint& own, const EngineOptions& options,
                                     const RankSeat& seat) {
  required.loads_tower = loads_tower(backend, own, options);
  required.may_lend_scratch =
      !machine.gpu.empty() && backend.device().info().largest_allocation >= machine.gpu_memory.total_bytes;
  if (required.drafter) required.shard.taps = required.drafter->config().taps;

  const checkpoint::ModelConfig& config = own.config();
  const experts::ExpertLayout experts = model::expert_layout(own);
  memory::MemoryRequirements& memory = required.memory;
  memory = {.gpu = machine.gpu,
            .gpu_memory = divided(gpu_budget(machine, options), seat.on_gpu),
            .host_memory = divided({machine.host_free_bytes, options.host_memory}, seat.on_host),
            .unified = machine.gpu_memory.unified,
            .dense_bytes = model::Weights::dense_bytes(own),
            .expert_bytes = experts.bytes(),
            .slot_bytes = experts.slot_bytes(),
            .experts = experts.count(),
            .layer_experts = experts.experts,
            .expert_sizes = experts.sizes(),
            .page_bytes = model::page_layout(config, options.cache_format, required.drafter.get()).bytes(),
            .longest_window = config.max_positions,
            .window = options.max_model_len,
            .sequences = options.max_num_seqs};
  const model::ModelLimits tiered = first_limits(own, options, required, experts.count() > 0);
  memory.resident_scratch_bytes = model::scratch_bytes(backend, own, first_limits(own, options, required, false));
  memory.tiered_scratch_bytes = model::scratch_bytes(backend, own, tiered);
  memory.lent_scratch_bytes = model::borrowed_scratch_bytes(backend, own, tiered);
  if (required.loads_tower) {
    memory.tower_bytes = model::measure_tower(own).bytes;
    memory.dense_bytes += memory.tower_bytes;
    memory.media_bytes = model::TowerCache::bytes_needed(tiered.media_rows, config.hidden_width);
  }
  if (seat.shard.rank == 0) {
    memory.request_bytes = options.request_memory.value_or(memory::default_request_bytes(memory.host_memory));
  }
  if (required.drafter) memory.dense_bytes += model::DrafterWeights::bytes_needed(*required.drafter);
  if (required.adapters) {
    const bool can_offload = !memory.gpu.empty() && !memory.unified;
    memory.adapter_bytes = required.adapters->dense_bytes();
    (can_offload ? memory.routed_adapter_bytes : memory.adapter_bytes) += required.adapters->routed_bytes();
    memory.expert_adapter_bytes = required.adapters->expert_bytes();
  }
  memory.dense_bytes += memory.adapter_bytes;
  if (options.gpu_expert_percent && memory.experts > 0) {
    memory.gpu_experts = memory.experts * *options.gpu_expert_percent / 100;
  }
  return required;
}

// The embedding and the tower's matrices, which are read sparsely or seldom, and the head if it must go too.
void move_weights_to_host(EngineRequirements& required, const checkpoint::Checkpoint& own, bool with_head) {
  memory::MemoryRequirements& memory = required.memory;
  memory.host_weight_bytes = model::Weights::host_bytes(own, {.embedding = true, .head = with_head});
  if (required.loads_tower) {
    const model::TowerWeights tower = model::measure_tower(own);
    memory.host_weight_bytes += tower.matrix_bytes;
    memory.resident_scratch_bytes += tower.largest_layer_matrix_bytes();
    memory.tiered_scratch_bytes += tower.largest_layer_matrix_bytes();
  }
  memory.dense_bytes -= memory.host_weight_bytes;
}

// `required.low_vram` has already sized the scratch.
void move_to_host(EngineRequirements& required, const checkpoint::Checkpoint& own, const EngineOptions& options) {
  const LowVramSizes& sizes = *required.low_vram;
  memory::MemoryRequirements& memory = required.memory;
  move_weights_to_host(required, own, sizes.head_on_host);
  memory.dense_bytes -= memory.adapter_bytes;
  memory.host_weight_bytes += memory.adapter_bytes;
  const bool whole_layer = sizes.chunks > 1;
  memory.window = options.max_model_len.value_or(std::min(sizes.window, memory.longest_window));
  memory.low_vram = {
      .resident_page_bytes =
          model::page_layout(own.config(), options.cache_format, required.drafter.get()).resident_bytes(),
      .fewest_slots = whole_layer ? memory.layer_experts : std::min(memory.layer_experts, kFewestLowVramSlots),
      .desktop_bytes = whole_layer && !memory.gpu_memory.limit ? kDesktopBytes : 0};
}

std::optional<memory::MemoryPlan> try_plan(const EngineRequirements& required) {
  try {
    return memory::plan_memory(required.memory);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Chooses among a rank's ways to be placed. A drafter that the user did not ask for gives way, rather than stop the
// model from starting.
class Chooser {
 public:
  using Drafter = std::shared_ptr<const checkpoint::DrafterCheckpoint>;

  EngineRequirements choose(const Drafter& drafter) const {
    EngineRequirements usual = find(drafter);
    if (may_drop(drafter) && !try_plan(usual)) usual = dropping(drafter, find(nullptr));
    if (const char* objection = objection_to_low_vram(usual.memory)) {
      if (options.low_vram == LowVramUse::kOn) fail("--low-vram on {}", objection);
      return usual;
    }
    const std::optional<memory::MemoryPlan> plan = try_plan(usual);
    const bool is_useful =
        plan && (options.max_model_len || plan->window >= std::min(memory::kUsefulWindow, usual.memory.longest_window));
    const bool is_settled =
        options.low_vram == LowVramUse::kOff || (options.low_vram == LowVramUse::kAuto && is_useful);
    if (is_settled && plan && plan->tiers) usual = with_more_slots(usual);
    if (is_settled && (options.low_vram == LowVramUse::kOff || !is_cramped(usual))) return usual;

    EngineRequirements low = find_low_vram(drafter);
    if (may_drop(drafter) && !do_drafts_pay(low)) low = dropping(drafter, find_low_vram(nullptr));
    if (options.low_vram == LowVramUse::kOn || !plan) return low;
    const std::optional<memory::MemoryPlan> low_plan = try_plan(low);
    return low_plan && (!is_useful || low_plan->window > memory::plan_memory(usual.memory).window) ? low : usual;
  }

  ops::Backend& backend;
  const Machine& machine;
  const checkpoint::Checkpoint& own;
  const EngineOptions& options;
  const RankSeat& seat;
  std::shared_ptr<const model::AdapterLayout> adapters;

 private:
  EngineRequirements find(const Drafter& drafter, const std::optional<LowVramSizes>& low_vram = std::nullopt) const {
    EngineRequirements required =
        requirements_with({.drafter = drafter, .shard = seat.shard, .low_vram = low_vram, .adapters = adapters},
                          backend, machine, own, options, seat);
    if (!low_vram) return required;
    move_to_host(required, own, options);
    if (!backend.device().is_gpu()) required.memory.tiered_scratch_bytes += kScratchBeyondCpusBytes;
    return required;
  }

  // An offloaded plan misses a tenth less with the room of the weights that are seldom read.
  EngineRequirements with_more_slots(const EngineRequirements& offloaded) const {
    EngineRequirements moved = offloaded;
    move_weights_to_host(moved, own, /*with_head=*/false);
    return try_plan(moved) ? moved : offloaded;
  }

  // The first that fits, or else the smallest. No expert goes to the disk for the sake of a long default window.
  EngineRequirements find_low_vram(const Drafter& drafter) const {
    EngineRequirements required;
    for (const LowVramSizes& sizes : kLowVramSizes) {
      required = find(drafter, sizes);
      const std::optional<memory::MemoryPlan> plan = try_plan(required);
      if (!plan) continue;
      if (options.max_model_len || plan->window <= memory::kUsefulWindow || !uses_disk(required.memory, *plan)) break;
    }
    return required;
  }

  const char* objection_to_low_vram(const memory::MemoryRequirements& memory) const {
    if (memory.gpu.empty() || memory.unified) return "needs a GPU with memory of its own";
    if (seat.shard.layout.ranks() > 1) return "needs a lone rank";
    if (memory.experts == 0) return "needs a model with routed experts";
    return memory.gpu_experts ? "cannot go with --gpu-experts" : nullptr;
  }

  // Whether it is the GPU that keeps an offloaded plan's default window under a low-VRAM plan's. Pages get at most half
  // of the experts' memory.
  bool is_cramped(const EngineRequirements& usual) const {
    const memory::MemoryRequirements& memory = usual.memory;
    const memory::MemoryPlan plan = memory::plan_memory(memory);
    const uint64_t pages = std::min(kLowVramSizes.front().window, memory.longest_window) / kBlockTokens;
    return !options.max_model_len && plan.tiers &&
           memory.device_slot_bytes(*plan.tiers, plan.tiers->device_slots) <
               2 * pages * memory.page_bytes + memory.lent_scratch_bytes;
  }

  bool may_drop(const Drafter& drafter) const { return drafter && options.drafter == "auto"; }

  static bool do_drafts_pay(const EngineRequirements& required) {
    const std::optional<memory::MemoryPlan> plan = try_plan(required);
    return plan && plan->tiers && plan->tiers->device_slots * kMostExpertsPerSlotForDrafts >= required.memory.experts;
  }

  static EngineRequirements dropping(const Drafter& drafter, EngineRequirements plain) {
    if (try_plan(plain)) plain.dropped_drafter = name_of(drafter->config().kind);
    return plain;
  }
};

}  // namespace

void check_capabilities(const ops::Backend& backend, const checkpoint::StoredModel& model,
                        const EngineOptions& options) {
  const ops::Capabilities has = backend.capabilities();
  const auto require = [&](bool present, const std::string& what) {
    if (!present) fail("{} does not have {}", backend.description(), what);
  };
  const auto check = [&](std::initializer_list<const checkpoint::StoredLinear*> modules) {
    for (const checkpoint::StoredLinear* module : modules) {
      require(has.weight_formats[static_cast<int>(module->format)], fmt::format("{} weights", name_of(module->format)));
    }
  };
  check({&model.head});
  for (const checkpoint::StoredLayer& layer : model.layers) {
    check({&layer.query, &layer.key, &layer.value, &layer.output, &layer.index_query, &layer.index_key, &layer.mlp.gate,
           &layer.mlp.down});
    if (!layer.experts.empty()) check({&layer.experts.front().gate, &layer.experts.front().down});
  }
  require(has.cache_formats[static_cast<int>(options.cache_format)],
          fmt::format("--kv-cache-dtype {}", name_of(options.cache_format)));
  require(has.drafts || options.drafter == "auto" || options.drafter == "none", "drafts, which --drafter asks for");
}

int prefill_batch_rows(const EngineOptions& options, const EngineRequirements& required, bool tiered) {
  if (options.max_num_batched_tokens) return *options.max_num_batched_tokens;
  if (required.low_vram) return required.low_vram->chunk_rows * required.low_vram->chunks;
  const int chunks = tiered || options.ranks.pipeline > 1 ? kChunksInTieredBatch : 1;
  return (required.memory.gpu.empty() ? kCpuChunkRows : kGpuChunkRows) * chunks;
}

Machine machine_with(const device::Device& device) {
  const uint64_t host = platform::available_host_memory();
  if (!device.is_gpu()) return {.host_free_bytes = host};
  const GpuMemory memory{device.info().total_bytes, device.info().unified_memory};
  // Of unified memory, the driver does not count the file cache as free, though the system gives it up on demand.
  // A Mac, or an AMD APU, lets its GPU have only a part.
  return {device.name(), memory, memory.unified ? std::min(host, memory.total_bytes) : device.free_bytes(), host};
}

EngineRequirements find_engine_requirements(ops::Backend& backend, const Machine& machine,
                                            const checkpoint::Checkpoint& whole, const EngineOptions& options,
                                            const RankSeat& seat) {
  const std::unique_ptr<checkpoint::Checkpoint> view =
      seat.shard.layout.ranks() > 1 ? checkpoint::view_shard(whole, seat.shard) : nullptr;
  const checkpoint::Checkpoint& own = view ? *view : whole;
  check_capabilities(backend, own.weights(), options);
  Chooser::Drafter drafter;
  if (seat.shard.rank == 0 && backend.capabilities().drafts) {
    const bool assumed = options.assumes_dspark && options.drafter == "auto";
    drafter = checkpoint::open_drafter(assumed ? "synthetic:dspark" : options.drafter, whole);
  }
  std::shared_ptr<const model::AdapterLayout> adapters;
  if (options.adapters.slots > 0) {
    adapters =
        std::make_shared<model::AdapterLayout>(whole, seat.shard, options.adapters, loads_tower(backend, own, options));
  }
  return Chooser{backend, machine, own, options, seat, adapters}.choose(drafter);
}

std::vector<EngineRequirements> find_job_requirements(ops::Backend& backend, const Machine& machine,
                                                      const checkpoint::Checkpoint& whole, const EngineOptions& options,
                                                      int ranks_on_host) {
  std::vector<EngineRequirements> all;
  for (int rank = 0; rank < options.ranks.ranks(); ++rank) {
    RankSeat seat{.shard = checkpoint::shard_of(whole, options.ranks, rank), .on_host = ranks_on_host};
    if (rank > 0) seat.shard.taps = all.front().shard.taps;
    all.push_back(find_engine_requirements(backend, machine, whole, options, seat));
  }
  return all;
}

model::ModelLimits planned_limits(const checkpoint::Checkpoint& own, const EngineOptions& options,
                                  const EngineRequirements& required, const memory::MemoryPlan& plan) {
  model::ModelLimits limits = first_limits(own, options, required, plan.tiers.has_value());
  limits.window = plan.window;
  limits.pages = plan.pages;
  limits.host_pages = plan.host_pages;
  limits.idle_pages = plan.idle_pages;
  limits.tiers = plan.tiers;
  limits.cached_expert_adapters = plan.cached_expert_adapters;
  // A prefill that waits for the disk, or a small GPU's for the link, would only lose by displacing more experts.
  const bool waits_for_experts = required.low_vram || uses_disk(required.memory, plan);
  if (limits.borrows_scratch && !waits_for_experts && options.ranks.ranks() == 1 && !limits.adapters) {
    limits.long_chunk_rows = kLongChunkRows;
    limits.longest_chunk_rows = 2 * kLongChunkRows;
  }
  return limits;
}

}  // namespace sluice::engine
