#pragma once

#include "base/bump_allocator.h"
#include "checkpoint/sharding/shard.h"
#include "device/collectives.h"
#include "experts/expert_store.h"
#include "memory/kv_cache.h"
#include "model/forward_batch.h"
#include "model/load/weights.h"
#include "model/lora/updater.h"

namespace sluice::model {

// The text model's layers, written once against the operations. Calls queue work, and wait only for experts that
// prefill needs. Under tensor parallelism each rank runs its shard of every layer, and all end with the same residual.
class Decoder {
 public:
  static uint64_t bytes_needed(const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard, int max_rows);
  Decoder(ops::Backend& backend, const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
          device::Collectives* collectives, const DenseWeights& weights, experts::ExpertStore& experts,
          const memory::KvCache& cache, const AdapterLayout* adapters, int max_rows);

  // Gives it bytes_needed() for chunks of up to `rows`. Others may use that memory between layers.
  void use_scratch(std::span<std::byte> memory, int rows);
  // Of the chunk and layer that were routed last.
  ops::View<const float> router_terms() const { return last_router_terms_; }

  Updater& updater() { return updater_; }

  void embed(const TokenChunk& chunk);
  // Norm a residual that was written from outside (by media or another rank), for the first layer and for the head.
  void norm_input(const TokenChunk& chunk);
  void norm_output(const TokenChunk& chunk);
  void run_layer(const TokenChunk& chunk, int layer);
  // The same for the model's last layer, where the chunk's unread rows stop once their keys and values are cached.
  void run_last_layer(const TokenChunk& chunk, int layer);

 private:
  // What lives only within a layer.
  struct Activations {
    Bf16* projections = nullptr;
    int32_t* selection = nullptr;
    Bf16* attended = nullptr;
    Bf16* inner = nullptr;
    float* router_terms = nullptr;
    int32_t* picks = nullptr;
    float* pick_weights = nullptr;
    Bf16* pick_outputs = nullptr;
    Bf16* delta = nullptr;
    Bf16* ranks_deltas = nullptr;
  };
  static Activations lay_out(const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard, int max_rows,
                             BumpAllocator& allocator);

  ops::View<Bf16> delta(const TokenChunk& chunk) const { return chunk.view(activations_.delta, config_.hidden_width); }
  ops::View<Bf16> pick_outputs(const TokenChunk& chunk) const {
    return {activations_.pick_outputs, chunk.rows.count * config_.experts_per_token, config_.hidden_width};
  }
  Routes routes(const TokenChunk& chunk, int layer) const;
  ops::HeadLayout head_layout(int layer) const { return {config_.kv_heads, config_.layers[layer].sparse_attention}; }
  // The kernels take all of a KV head's queries as one tile. Where ranks divide those, this one's go last, after zeros.
  int absent_query_width(int layer) const {
    return config_.query_heads() * kHeadWidth - weights_.layers[layer].output.shape.columns;
  }
  void project(const TokenChunk& chunk, int layer);
  void cache_heads(const TokenChunk& chunk, int layer);
  void attend(const TokenChunk& chunk, int layer);
  void attend_on_host(const TokenChunk& chunk, int layer, ops::SelectBlocksArgs select, ops::AttentionArgs attention);
  void feed_forward(const TokenChunk& chunk, int layer);
  void route(const TokenChunk& chunk, int layer);
  void fold_picks(const TokenChunk& chunk, int layer);
  void all_reduce_delta(const TokenChunk& chunk);
  void linear(const TokenChunk& chunk, SiteId site, ops::View<Bf16> input, const ops::Matrix& weights,
              ops::View<void> out, ops::LinearOutput output = ops::LinearOutput::kBf16);
  void add_norm(const TokenChunk& chunk, ops::View<Bf16> update, const float* pick_weights, const float* weight);

  ops::Backend& backend_;
  const checkpoint::ModelConfig& config_;
  const checkpoint::RankShard& shard_;
  device::Collectives* collectives_;
  const DenseWeights& weights_;
  experts::ExpertStore& experts_;
  const memory::KvCache& cache_;
  Activations activations_;
  ops::View<const float> last_router_terms_;
  Updater updater_;
};

}  // namespace sluice::model
