#pragma once

// What a model is loaded with room for, and the sizes that follow from that. The memory plan and the model both take
// them from here, so they agree.

#include <limits>

#include "experts/expert_store.h"
#include "memory/arena_layout.h"
#include "model/draft/drafter.h"
#include "model/prefill_scratch.h"
#include "model/vision/tower.h"

namespace sluice::model {

// For a GPU that is short of memory: the sparse layers' keys and values are in pinned host
// memory. Only for a lone rank.
struct LowVram {
  int cached_blocks = 0;      // as in memory::HostKvSizes
  bool head_on_host = false;  // too, so that every step reads it over the link
};

struct ModelLimits {
  int prefill_rows = 0;  // in one prefill batch
  int decode_rows = 0;   // in one step; also the most rows sampled at once
  int sequences = 0;
  int window = 0;
  int pages = 0;
  int candidates = 0;  // only ids below this are sampled
  ops::CacheFormat cache_format = ops::CacheFormat::kBf16;
  int host_pages = 0;                                // for prefix-cache pages that have left the device
  int idle_pages = std::numeric_limits<int>::max();  // the most unused prefix-cache pages on the device
  // An idle page gives way to experts once this many tokens have been decoded without it. By then its room has cost,
  // by calculation, about twice as much time in misses as moving it out and back does.
  int stale_rows = 2048;
  int chunk_rows = std::numeric_limits<int>::max();  // how many of a batch's rows the operations take at once
  // A batch of more rows than this takes so many at once, while unused pages have room for that scratch. It needs
  // borrows_scratch, a lone rank and no adapters.
  int long_chunk_rows = std::numeric_limits<int>::max();
  int longest_chunk_rows = 0;                // which such a batch takes instead, where there is room for that too
  std::optional<memory::ExpertTiers> tiers;  // unless every expert stays on the device
  experts::OffloadOptions offload;
  const checkpoint::DrafterCheckpoint* drafter = nullptr;  // read only while the model loads
  std::optional<int> draft_depth;                          // for requests that give none
  RoutingOverride* routing = nullptr;
  int media_rows = 0;            // of the media cache, and so the most in a segment; with none, the tower is not loaded
  checkpoint::RankShard shard;   // with other ranks, the checkpoint holds only this shard
  bool overlap_stages = true;    // as in model/parallel/pipeline_schedule.h; only if no rank has tiers
  bool borrows_scratch = false;  // for each prefill batch, from the offloaded experts' slots
  bool seldom_read_on_host = false;  // the embedding and the tower's matrices, which leaves their room to experts
  std::optional<LowVram> low_vram;
  std::optional<std::string> routing_trace;        // a file to record; only for a lone rank
  std::shared_ptr<const AdapterLayout> adapters;   // or null. With low_vram, their slots are in host memory
  std::optional<int> cached_expert_adapters;       // as in HostAdapters; only with offloaded experts
  const AdapterStore* earlier_adapters = nullptr;  // to start with; read only while the model loads
  bool keeps_picks = false;                        // for picks()
};

inline int chunk_rows(const ModelLimits& limits) { return std::min(limits.prefill_rows, limits.chunk_rows); }
inline int most_chunk_rows(const ModelLimits& limits) { return std::max(chunk_rows(limits), limits.decode_rows); }
inline int max_blocks(const ModelLimits& limits) { return ceil_div(limits.window, kBlockTokens); }
inline bool is_offloaded(const ModelLimits& limits) { return limits.tiers && limits.tiers->device_slots > 0; }
int lane_rows(const ModelLimits& limits);

// The limits of the model's parts.
TowerLimits tower_limits(const ModelLimits& limits);
DraftLimits draft_limits(const ModelLimits& limits);
BatchLimits prefill_limits(const ModelLimits& limits);
BatchLimits decode_limits(const ModelLimits& limits);
std::optional<memory::HostKvSizes> host_kv_sizes(const checkpoint::ModelConfig& config, const ModelLimits& limits);
// Of the scratch that the back end keeps.
ops::OpLimits reserved_op_limits(const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits);

memory::PageLayout page_layout(const checkpoint::ModelConfig& config, ops::CacheFormat format,
                               const checkpoint::DrafterCheckpoint* drafter = nullptr);
PrefillScratch::Largest largest_prefill(const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits);
memory::ArenaLayout arena_layout(const ops::Backend& backend, const checkpoint::Checkpoint& checkpoint,
                                 const ModelLimits& limits);
inline uint64_t largest_item(const memory::ArenaLayout& arena) { return std::max(arena.page_bytes, arena.slot_bytes); }

// All device memory but the weights and the KV cache's pages, and the part of that which is in the arena.
uint64_t scratch_bytes(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits);
uint64_t borrowed_scratch_bytes(const ops::Backend& backend, const checkpoint::Checkpoint& checkpoint,
                                const ModelLimits& limits);

}  // namespace sluice::model
