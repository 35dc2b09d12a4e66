#include "model/limits.h"

#include <algorithm>

#include "model/decoder/decoder.h"
#include "model/decoder/head.h"
#include "model/expert_ranker.h"
#include "model/parallel/pipeline_schedule.h"

namespace sluice::model {
namespace {

int widest_draft_input(const ModelLimits& limits) {
  if (limits.drafter == nullptr) return 0;
  return std::max(limits.drafter->config().query_heads * kHeadWidth, limits.drafter->config().mlp_width);
}

ops::OpLimits op_limits(const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits) {
  const checkpoint::ModelConfig& config = checkpoint.config();
  return {.prefill_rows = chunk_rows(limits),
          .decode_rows = limits.decode_rows,
          .hidden_width = config.hidden_width,
          .widest_input = std::max({config.hidden_width, config.query_heads() * kHeadWidth, config.dense_width,
                                    config.shared_width, config.expert_width, widest_draft_input(limits)}),
          .expert_width = config.expert_width,
          .experts = config.experts,
          .picks_per_row = config.experts_per_token,
          .kv_heads = config.kv_heads,
          .max_blocks = max_blocks(limits),
          .vocabulary = config.vocabulary,
          .trellis = config.trellis,
          .prefill_inputs = limits.media_rows > 0 ? Tower::prefill_inputs(checkpoint, tower_limits(limits)) : 0,
          .lane_rows = lane_rows(limits)};
}

uint64_t host_kv_scratch_bytes(const checkpoint::ModelConfig& config, const ModelLimits& limits) {
  const std::optional<memory::HostKvSizes> sizes = host_kv_sizes(config, limits);
  if (!sizes) return 0;
  return memory::HostKv::device_bytes(page_layout(config, limits.cache_format, limits.drafter), limits.sequences,
                                      max_blocks(limits), *sizes);
}

}  // namespace

// Ranks exchange their sums in one order, which several lanes would not keep.
int lane_rows(const ModelLimits& limits) {
  return is_offloaded(limits) && limits.shard.layout.ranks() == 1 ? std::min(experts::kMostLaneRows, limits.decode_rows)
                                                                  : 0;
}

// A patch's rows are half as wide as a token's, so twice as many fit the operations' scratch.
TowerLimits tower_limits(const ModelLimits& limits) {
  return {.segment_rows = std::min(limits.media_rows, limits.window),
          .chunk_patches = round_up(2 * chunk_rows(limits), ops::kBlockPatches),
          .on_host = limits.seldom_read_on_host,
          .adapter_rank = limits.adapters ? limits.adapters->room().rank : 0};
}

DraftLimits draft_limits(const ModelLimits& limits) { return {chunk_rows(limits), limits.decode_rows}; }

BatchLimits prefill_limits(const ModelLimits& limits) {
  return {ops::RowKind::kPrefill, limits.prefill_rows, chunk_rows(limits), limits.keeps_picks};
}

BatchLimits decode_limits(const ModelLimits& limits) {
  return {ops::RowKind::kDecode, limits.decode_rows, limits.decode_rows, limits.keeps_picks};
}

std::optional<memory::HostKvSizes> host_kv_sizes(const checkpoint::ModelConfig& config, const ModelLimits& limits) {
  if (!limits.low_vram) return std::nullopt;
  return memory::HostKvSizes{limits.decode_rows, config.kept_blocks, limits.low_vram->cached_blocks};
}

ops::OpLimits reserved_op_limits(const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits) {
  ops::OpLimits reserved = op_limits(checkpoint, limits);
  if (!limits.borrows_scratch) return reserved;
  reserved.prefill_rows = std::min(reserved.prefill_rows, experts::kTrialRows);
  reserved.prefill_inputs = 0;
  return reserved;
}

memory::PageLayout page_layout(const checkpoint::ModelConfig& config, ops::CacheFormat format,
                               const checkpoint::DrafterCheckpoint* drafter) {
  memory::PageLayout layout(format, config.kv_heads);
  for (const checkpoint::LayerKind& kind : config.layers) layout.add_layer(kind.sparse_attention);
  if (drafter != nullptr) Drafter::add_layers(drafter->config(), layout);
  return layout;
}

PrefillScratch::Largest largest_prefill(const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits) {
  ops::OpLimits operations = op_limits(checkpoint, limits);
  operations.lane_rows = 0;
  return {.rows = limits.prefill_rows,
          .operations = operations,
          .tower_bytes = limits.media_rows > 0 ? Tower::least_scratch_bytes(checkpoint, tower_limits(limits)) : 0,
          .draft_width = limits.drafter != nullptr ? limits.drafter->config().hidden_width : 0,
          .borrowed = limits.borrows_scratch};
}

memory::ArenaLayout arena_layout(const ops::Backend& backend, const checkpoint::Checkpoint& checkpoint,
                                 const ModelLimits& limits) {
  const memory::PageLayout page = page_layout(checkpoint.config(), limits.cache_format, limits.drafter);
  const experts::ExpertLayout experts = expert_layout(checkpoint);
  return {.pages = limits.pages,
          .page_bytes = limits.low_vram ? page.resident_bytes() : page.bytes(),
          .scratch_bytes = borrowed_scratch_bytes(backend, checkpoint, limits),
          .tiers = limits.tiers.value_or(memory::ExpertTiers{}),
          .layer_experts = experts.experts,
          .slot_bytes = limits.tiers ? experts.slot_bytes() : 0};
}

uint64_t borrowed_scratch_bytes(const ops::Backend& backend, const checkpoint::Checkpoint& checkpoint,
                                const ModelLimits& limits) {
  if (!limits.borrows_scratch) return 0;
  return PrefillScratch::most_bytes(backend, checkpoint.config(), limits.shard, largest_prefill(checkpoint, limits));
}

uint64_t scratch_bytes(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits) {
  const checkpoint::ModelConfig& config = checkpoint.config();
  return backend.scratch_bytes(reserved_op_limits(checkpoint, limits)) +
         PrefillScratch::most_bytes(backend, config, limits.shard, largest_prefill(checkpoint, limits)) +
         Decoder::bytes_needed(config, limits.shard, limits.decode_rows) +
         (device::kMostLanes - 1) * Decoder::bytes_needed(config, limits.shard, lane_rows(limits)) +
         Updater::bytes_needed(limits.adapters.get(), limits.decode_rows) +
         (device::kMostLanes - 1) * Updater::bytes_needed(limits.adapters.get(), lane_rows(limits)) +
         Updater::bytes_needed(limits.adapters.get(), chunk_rows(limits)) +
         (limits.media_rows > 0 ? Tower::adapter_bytes(tower_limits(limits)) : 0) +
         Head::bytes_needed(config, limits.shard, limits.decode_rows) +
         PipelineSchedule::bytes_needed(config, limits.shard, most_chunk_rows(limits)) +
         ForwardBatch::bytes_needed(config, prefill_limits(limits)) +
         ForwardBatch::bytes_needed(config, decode_limits(limits)) +
         ForwardBatch::hidden_bytes(config, limits.decode_rows) +
         sizeof(int64_t) * limits.sequences * max_blocks(limits) + host_kv_scratch_bytes(config, limits) +
         device::Arena::most_overhang_bytes(backend.device().info(),
                                            largest_item(arena_layout(backend, checkpoint, limits))) +
         (limits.drafter != nullptr ? Drafter::scratch_bytes(backend, limits.drafter->config(), draft_limits(limits))
                                    : 0) +
         (is_offloaded(limits) ? experts::offload_scratch_bytes(expert_layout(checkpoint), limits.decode_rows) : 0) +
         (is_offloaded(limits) ? ExpertRanker::bytes_needed(config, limits.decode_rows) : 0);
}

}  // namespace sluice::model
