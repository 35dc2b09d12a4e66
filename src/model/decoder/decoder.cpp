#include "model/decoder/decoder.h"

#include <algorithm>
#include <ranges>

#include "model/parallel/all_reduce.h"

namespace sluice::model {

Decoder::Activations Decoder::lay_out(const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
                                      int max_rows, BumpAllocator& allocator) {
  const size_t rows = max_rows;
  const size_t picks = rows * config.experts_per_token;
  return {.projections = allocator.take<Bf16>(rows * ops::HeadLayout{config.kv_heads, true}.width()),
          .selection = allocator.take<int32_t>(rows * config.kv_heads * config.kept_blocks),
          .attended = allocator.take<Bf16>(rows * config.query_heads() * kHeadWidth),
          .inner = allocator.take<Bf16>(rows * std::max(config.dense_width, config.shared_width)),
          .router_terms = allocator.take<float>(rows * ops::router_rows(config.experts)),
          .picks = allocator.take<int32_t>(picks),
          .pick_weights = allocator.take<float>(picks),
          .pick_outputs = allocator.take<Bf16>(picks * config.hidden_width),
          .delta = allocator.take<Bf16>(rows * config.hidden_width),
          .ranks_deltas = allocator.take<Bf16>(all_reduce_scratch_values(shard.layout, rows * config.hidden_width))};
}

uint64_t Decoder::bytes_needed(const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
                               int max_rows) {
  BumpAllocator counter;
  lay_out(config, shard, max_rows, counter);
  return counter.used();
}

Decoder::Decoder(ops::Backend& backend, const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
                 device::Collectives* collectives, const DenseWeights& weights, experts::ExpertStore& experts,
                 const memory::KvCache& cache, const AdapterLayout* adapters, int max_rows)
    : backend_(backend),
      config_(config),
      shard_(shard),
      collectives_(collectives),
      weights_(weights),
      experts_(experts),
      cache_(cache),
      updater_(backend, adapters, max_rows) {}

void Decoder::use_scratch(std::span<std::byte> memory, int rows) {
  BumpAllocator allocator(memory);
  activations_ = lay_out(config_, shard_, rows, allocator);
}

void Decoder::embed(const TokenChunk& chunk) {
  backend_.gather(
      {weights_.embedding, chunk.tokens, chunk.residual, weights_.affine_embedding, weights_.ggml_embedding});
  updater_.add_to_embeddings(chunk.adapted, chunk.rows.kind, chunk.tokens, chunk.residual);
  norm_input(chunk);
}

void Decoder::norm_input(const TokenChunk& chunk) { add_norm(chunk, {}, nullptr, weights_.layers.front().input_norm); }
void Decoder::norm_output(const TokenChunk& chunk) { add_norm(chunk, {}, nullptr, weights_.final_norm); }

void Decoder::run_layer(const TokenChunk& chunk, int layer) {
  const bool tensor_parallel = shard_.layout.tensor > 1;
  project(chunk, layer);
  cache_heads(chunk, layer);
  attend(chunk, layer);
  if (tensor_parallel) all_reduce_delta(chunk);
  add_norm(chunk, delta(chunk), nullptr, weights_.layers[layer].post_attention_norm);
  feed_forward(chunk, layer);
  if (tensor_parallel) {
    fold_picks(chunk, layer);
    all_reduce_delta(chunk);
  }
  const bool last = layer + 1 == static_cast<int>(weights_.layers.size());
  add_norm(chunk, delta(chunk), config_.layers[layer].moe && !tensor_parallel ? routes(chunk, layer).weights : nullptr,
           last ? weights_.final_norm : weights_.layers[layer + 1].input_norm);
}

void Decoder::run_last_layer(const TokenChunk& chunk, int layer) {
  const int unread = chunk.unread_rows;
  if (unread == 0) return run_layer(chunk, layer);
  std::vector<ops::RowRun> before;
  std::vector<ops::RowRun> after;
  for (const auto& [first_row, rows, first_position, sequence] : chunk.rows.runs) {
    const int cut = std::clamp(unread - first_row, 0, rows);
    if (cut > 0) before.push_back({first_row, cut, first_position, sequence});
    if (cut < rows) after.push_back({first_row + cut - unread, rows - cut, first_position + cut, sequence});
  }
  const TokenChunk leading = chunk.slice(0, unread, before);
  project(leading, layer);
  cache_heads(leading, layer);
  if (unread < chunk.rows.count) run_layer(chunk.slice(unread, chunk.rows.count - unread, after), layer);
}

Routes Decoder::routes(const TokenChunk& chunk, int layer) const {
  return chunk.routes != nullptr ? chunk.routes->at(layer, chunk.first_row)
                                 : Routes{activations_.picks, activations_.pick_weights};
}

// Adds this rank's routed experts into the delta, which is then its whole term of the all-reduce.
void Decoder::fold_picks(const TokenChunk& chunk, int layer) {
  const bool moe = config_.layers[layer].moe;
  if (!moe && shard_.adds_dense_mlp) return;
  backend_.add_parts({.count = moe ? config_.experts_per_token : 0,
                      .parts = pick_outputs(chunk),
                      .weights = routes(chunk, layer).weights,
                      .last = moe && shard_.adds_shared_expert ? delta(chunk) : ops::View<Bf16>{},
                      .out = delta(chunk)});
}

void Decoder::all_reduce_delta(const TokenChunk& chunk) {
  all_reduce(backend_, *collectives_, shard_, activations_.delta, chunk.rows.count * config_.hidden_width,
             activations_.ranks_deltas);
}

void Decoder::project(const TokenChunk& chunk, int layer) {
  const LayerWeights& weights = weights_.layers[layer];
  const ops::View<Bf16> projections = chunk.view(activations_.projections, head_layout(layer).width());
  if (const int absent = absent_query_width(layer); absent > 0) {
    backend_.copy_rows({.to = projections.columns(0, absent).bytes()});
  }
  // Where the indexer's small projections have a format of their own they go first, so that a back end can run
  // the large ones beside them.
  int column = projections.width;
  for (const ops::Matrix& matrix : std::views::reverse(weights.projections)) {
    column -= matrix.shape.rows;
    backend_.linear({.kind = chunk.rows.kind,
                     .input = chunk.normed,
                     .weights = matrix,
                     .out = projections.columns(column, matrix.shape.rows)});
  }
  updater_.add(chunk.adapted, {SiteKind::kProjections, layer}, chunk.rows.kind, chunk.normed,
               projections.columns(column, projections.width - column));
}

void Decoder::cache_heads(const TokenChunk& chunk, int layer) {
  const LayerWeights& weights = weights_.layers[layer];
  const ops::HeadLayout layout = head_layout(layer);
  ops::PrepareHeadsArgs heads{.rows = chunk.rows,
                              .layout = layout,
                              .projections = chunk.view(activations_.projections, layout.width()),
                              .query_norm = weights.query_norm,
                              .key_norm = weights.key_norm,
                              .index_query_norm = weights.index_query_norm,
                              .index_key_norm = weights.index_key_norm,
                              .epsilon = config_.norm_epsilon,
                              .frequencies = config_.rope.frequencies,
                              .amplitude = config_.rope.amplitude,
                              .cache = cache_.layer(layer)};
  if (!layout.indexed || cache_.host() == nullptr) return backend_.prepare_heads(heads);

  // The device's pages have only the layer's index keys. A layout with no KV heads has the index key alone.
  ops::PrepareHeadsArgs index_key = heads;
  index_key.layout.kv_heads = index_key.cache.kv_heads = 0;
  index_key.projections = heads.projections.columns(layout.index_key() * kHeadWidth, kHeadWidth);
  index_key.cache.first_page += cache_.layout().layer(layer).sparse_bytes();
  heads.cache = cache_.host()->on_host(layer);
  backend_.prepare_heads(heads);
  backend_.prepare_heads(index_key);
}

void Decoder::attend(const TokenChunk& chunk, int layer) {
  const ops::Matrix& output = weights_.layers[layer].output;
  const ops::HeadLayout layout = head_layout(layer);
  const ops::KvLayer cache = cache_.layer(layer);
  const ops::View<Bf16> projections = chunk.view(activations_.projections, layout.width());
  const ops::View<Bf16> attended = chunk.view(activations_.attended, config_.query_heads() * kHeadWidth);
  const ops::SelectBlocksArgs select{.rows = chunk.rows,
                                     .index_queries = layout.index_queries(projections),
                                     .cache = cache,
                                     .rule = {config_.kept_blocks, config_.initial_blocks, config_.local_blocks},
                                     .selection = activations_.selection};
  const ops::AttentionArgs attention{.rows = chunk.rows,
                                     .queries = layout.queries(projections),
                                     .cache = cache,
                                     .selection = layout.indexed ? activations_.selection : nullptr,
                                     .kept_blocks = config_.kept_blocks,
                                     .out = attended.data};
  if (layout.indexed && cache_.host() != nullptr) {
    attend_on_host(chunk, layer, select, attention);
  } else {
    if (layout.indexed) backend_.select_blocks(select);
    backend_.attention(attention);
  }
  linear(chunk, {SiteKind::kOutput, layer}, attended.columns(absent_query_width(layer), output.shape.columns), output,
         delta(chunk));
}

// The same operations, where the keys and values are in host memory.
void Decoder::attend_on_host(const TokenChunk& chunk, int layer, ops::SelectBlocksArgs select,
                             ops::AttentionArgs attention) {
  memory::HostKv& host = *cache_.host();
  const ops::Rows& all = chunk.rows;
  if (all.kind == ops::RowKind::kDecode) {
    attention.selection = select.selection = host.selection(layer, chunk.first_row);
    attention.cache = host.for_decode(layer);
    backend_.select_blocks(select);
    return backend_.attention(attention);
  }
  backend_.select_blocks(select);
  for (const ops::RowRun& run : all.runs) {
    const ptrdiff_t first = run.first_row;
    const ops::RowRun alone{0, run.rows, run.first_position, run.sequence};
    backend_.attention({.rows = chunk.slice(run.first_row, run.rows, {&alone, 1}).rows,
                        .queries = attention.queries.slice(run.first_row, run.rows),
                        .cache = host.for_prefill(layer, run),
                        .selection = attention.selection + first * config_.kv_heads * config_.kept_blocks,
                        .kept_blocks = config_.kept_blocks,
                        .out = attention.out + first * attention.queries.width});
  }
}

// The picks are made first, so that the expert store can handle misses while the shared expert runs. Starting the
// shared expert ahead of the router makes even a resident step 1 to 3% longer.
void Decoder::feed_forward(const TokenChunk& chunk, int layer) {
  const LayerWeights& weights = weights_.layers[layer];
  const bool moe = config_.layers[layer].moe;
  ops::ExpertMlpArgs routed{.kind = chunk.rows.kind,
                            .rows = chunk.rows.count,
                            .input = chunk.normed.data,
                            .picks = routes(chunk, layer).picks,
                            .picks_per_row = config_.experts_per_token,
                            .swiglu = {config_.swiglu_alpha, config_.swiglu_limit},
                            .out = activations_.pick_outputs};
  // Otherwise the experts' update comes last, since anything after the router keeps the shared expert from running
  // beside it.
  const bool announces_update = experts_.computes_elsewhere();
  if (moe) {
    route(chunk, layer);
    if (announces_update) updater_.prepare_experts(chunk.adapted, layer, routed);
    experts_.announce(layer, routed, chunk.rows.runs);
  }
  const ops::View<Bf16> inner = chunk.view(activations_.inner, weights.down.shape.columns);
  linear(chunk, {SiteKind::kGateUp, layer}, chunk.normed, weights.gate_up, inner, ops::LinearOutput::kSwiglu);
  linear(chunk, {SiteKind::kDown, layer}, inner, weights.down, delta(chunk));
  if (!moe) return;
  if (!announces_update) updater_.prepare_experts(chunk.adapted, layer, routed);
  experts_.run(layer, routed);
  updater_.finish_experts(chunk.adapted, layer, routed);
}

void Decoder::route(const TokenChunk& chunk, int layer) {
  const LayerWeights& weights = weights_.layers[layer];
  const int picks = config_.experts_per_token;
  const int width = weights.router.shape.rows;
  const ops::View<float> terms = chunk.kept_router_terms.data != nullptr
                                     ? chunk.kept_router_terms.columns(layer * width, width)
                                     : chunk.view(activations_.router_terms, width);
  last_router_terms_ = terms;
  linear(chunk, {SiteKind::kRouter, layer}, chunk.normed, weights.router, terms, ops::LinearOutput::kFloat);
  ops::RouteArgs args{.logit_terms = terms,
                      .bias = weights.router_bias,
                      .experts = config_.experts,
                      .scale = config_.routed_scale,
                      .pick_weights = chunk.view(activations_.pick_weights, picks)};
  // The kept picks count all the experts, and not just this rank's.
  if (chunk.kept_picks.data != nullptr) {
    args.picks = chunk.kept_picks.columns(layer * picks, picks);
    backend_.route(args);
  }
  args.picks = chunk.view(activations_.picks, picks);
  args.first_own = shard_.experts.first;
  args.own_experts = shard_.experts.count;
  backend_.route(args);
}

void Decoder::linear(const TokenChunk& chunk, SiteId site, ops::View<Bf16> input, const ops::Matrix& weights,
                     ops::View<void> out, ops::LinearOutput output) {
  updater_.linear(chunk.adapted, site,
                  {chunk.rows.kind, input, weights, output, {config_.swiglu_alpha, config_.swiglu_limit}, out});
}

void Decoder::add_norm(const TokenChunk& chunk, ops::View<Bf16> update, const float* pick_weights,
                       const float* weight) {
  backend_.add_norm({.residual = chunk.residual,
                     .delta = update,
                     .pick_outputs = pick_outputs(chunk),
                     .pick_weights = chunk.view(pick_weights, pick_weights != nullptr ? config_.experts_per_token : 0),
                     .weight = weight,
                     .epsilon = config_.norm_epsilon,
                     .normed = chunk.normed});
}

}  // namespace sluice::model
