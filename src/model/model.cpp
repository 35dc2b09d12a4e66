#include "model/model.h"

#include <algorithm>

#include "base/fail.h"
#include "base/trace.h"
#include "model/routing_recorder.h"

namespace sluice::model {
namespace {

// Later stages and a drafter may read every row of this rank's last layer, and a routing trace has every layer.
bool may_skip_unread_rows(const checkpoint::ModelConfig& config, const ModelLimits& limits) {
  const checkpoint::RankShard& shard = limits.shard;
  const std::vector<int>& taps = limits.drafter != nullptr ? limits.drafter->config().taps : shard.taps;
  const int last = shard.first_layer() + static_cast<int>(config.layers.size()) - 1;
  return shard.stage() + 1 == shard.layout.pipeline && std::ranges::count(taps, last) == 0 && !limits.routing_trace;
}

// Where memory is short, a file cache full of weights takes what the model needs. It can stall a machine whose GPU
// shares that memory.
LoadOptions load_options(const device::Device& device, const checkpoint::Checkpoint& checkpoint,
                         const ModelLimits& limits, int threads) {
  const experts::ExpertLayout layout = expert_layout(checkpoint);
  const bool uses_disk = limits.tiers && memory::host_slots_lacking(layout.count(), layout.experts, *limits.tiers) > 0;
  return {.threads = threads,
          .on_host = {limits.seldom_read_on_host, limits.low_vram && limits.low_vram->head_on_host},
          .direct_reads = uses_disk || device.info().unified_memory};
}

// With other ranks, each would have other slots to spare. Where pages are in host memory already, or that is the
// device's, moving them frees little.
std::optional<memory::BorrowedPages> borrow_pages(const device::Device& device, const ModelLimits& limits,
                                                  const memory::ArenaLayout& arena, experts::ExpertStore& experts) {
  const device::Arena* slots = experts.lendable_host_slots();
  if (slots == nullptr || arena.spare_slots(0) == 0 || limits.shard.layout.ranks() > 1 || limits.low_vram ||
      device.info().unified_memory) {
    return std::nullopt;
  }
  return memory::BorrowedPages(arena, *slots);
}

}  // namespace

Model::Model(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const ModelLimits& limits, int threads,
             const Progress& progress, const Peers& peers)
    : backend_(backend),
      config_(checkpoint.config()),
      limits_(limits),
      peers_(peers),
      skips_unread_rows_(may_skip_unread_rows(config_, limits)),
      arena_layout_(arena_layout(backend, checkpoint, limits)),
      arena_(backend.device(), arena_layout_.bytes(), largest_item(arena_layout_)),
      experts_(with_recorder(checkpoint, make_store(checkpoint, threads))),
      borrowed_pages_(borrow_pages(backend.device(), limits, arena_layout_, *experts_)),
      weights_(backend.device(), checkpoint, experts_->first_reads(),
               load_options(backend.device(), checkpoint, limits, threads), progress),
      adapters_(limits.adapters ? std::make_unique<AdapterStore>(
                                      backend.device(), limits.adapters,
                                      HostAdapters{limits.low_vram.has_value(), limits.cached_expert_adapters},
                                      limits.earlier_adapters)
                                : nullptr),
      cache_(backend.device(), page_layout(config_, limits.cache_format, limits.drafter), arena_, limits.pages,
             limits.sequences, max_blocks(limits), host_kv_sizes(config_, limits)),
      prefill_scratch_(backend, config_, limits_.shard, largest_prefill(checkpoint, limits)),
      prefill_decoder_(backend, config_, limits_.shard, peers.collectives, weights_.dense(), *experts_, cache_,
                       limits.adapters.get(), chunk_rows(limits)),
      head_(backend, config_, limits_.shard, peers, weights_.dense().head, limits.candidates, limits.decode_rows),
      schedule_(backend.device(), config_, limits_.shard, peers.collectives, most_chunk_rows(limits),
                limits.overlap_stages),
      prefill_(make_batch(prefill_limits(limits))),
      decode_(make_batch(decode_limits(limits))),
      decode_hidden_(backend.device(), ForwardBatch::hidden_bytes(config_, limits.decode_rows)),
      graphs_(backend.device(), limits.low_vram.has_value()) {
  lanes_.push_back(make_lane(limits.decode_rows));
  while (lane_rows(limits) > 0 && lanes_.size() < device::kMostLanes) lanes_.push_back(make_lane(lane_rows(limits)));
  if (is_offloaded(limits))
    ranker_.emplace(backend.device(), config_, limits_.shard, weights_.dense(), limits.decode_rows);
  if (limits.media_rows > 0) {
    media_ = std::make_unique<MediaFeed>(backend, checkpoint, tower_limits(limits), limits.media_rows, threads,
                                         adapters_.get());
  }
  if (adapters_) sampled_adapters_.emplace(backend.device(), *adapters_, limits.decode_rows);
  if (limits.drafter != nullptr) {
    const DraftTarget target{weights_.dense(), cache_, head_, static_cast<int>(config_.layers.size()),
                             limits.candidates};
    drafter_ = std::make_unique<Drafter>(backend, *limits.drafter, target, draft_limits(limits), threads);
  }
  backend.reserve(reserved_op_limits(checkpoint, limits));
  experts_->start();
}

Model::Lane Model::make_lane(int rows) {
  Lane lane{{backend_.device(), Decoder::bytes_needed(config_, limits_.shard, rows)},
            std::make_unique<Decoder>(backend_, config_, limits_.shard, peers_.collectives, weights_.dense(), *experts_,
                                      cache_, limits_.adapters.get(), rows),
            backend_.device().create_event()};
  lane.decoder->use_scratch({lane.scratch.data(), lane.scratch.size()}, rows);
  return lane;
}

ForwardBatch Model::make_batch(const BatchLimits& limits) {
  device::Device& device = backend_.device();
  if (limits_.routing == nullptr) return {device, config_, limits, nullptr, adapters_.get()};
  return {device, config_, limits,
          limits_.routing->open(device, limits_.shard, peers_.collectives, limits.kind, limits.rows), adapters_.get()};
}

std::unique_ptr<experts::ExpertStore> Model::make_store(const checkpoint::Checkpoint& checkpoint, int threads) {
  experts::ExpertLayout layout = expert_layout(checkpoint);
  if (!limits_.tiers) return experts::make_resident_store(backend_, std::move(layout));
  const memory::ExpertTiers& tiers = *limits_.tiers;
  experts::ExpertReader reader = make_expert_reader(checkpoint, threads, [this](uint64_t, uint64_t) { ++pulse_; });
  if (tiers.device_slots == 0)
    return experts::make_paged_store(backend_, std::move(layout), tiers.host_slots, std::move(reader));
  limits_.offload.adapted = limits_.adapters && limits_.adapters->room().expert_rank > 0;
  return experts::make_offload_store(backend_, std::move(layout), tiers, arena_,
                                     {limits_.prefill_rows, chunk_rows(limits_), limits_.decode_rows},
                                     std::move(reader), limits_.offload);
}

std::unique_ptr<experts::ExpertStore> Model::with_recorder(const checkpoint::Checkpoint& checkpoint,
                                                           std::unique_ptr<experts::ExpertStore> store) {
  if (!limits_.routing_trace) return store;
  const auto router = [this](ops::RowKind kind, int layer) {
    return RouterOutputs{(kind == ops::RowKind::kDecode ? step_decoder() : prefill_decoder_).router_terms(),
                         weights_.dense().layers[layer].router_bias};
  };
  return record_routing(std::move(store), expert_layout(checkpoint), backend_.device(), router, *limits_.routing_trace);
}

ExpertCounters Model::expert_counters() const {
  return peers_.listener != nullptr ? peers_.listener->total(experts_->counters()) : experts_->counters();
}

std::vector<int32_t> Model::picks(ops::RowKind kind, int first_row, int rows) const {
  std::vector<int32_t> own = (kind == ops::RowKind::kDecode ? decode_ : prefill_).picks(first_row, rows);
  if (peers_.listener == nullptr || limits_.shard.layout.pipeline == 1) return own;
  return peers_.listener->with_later_picks(std::move(own), kind, first_row, rows);
}

void Model::claim_pages(int pages) {
  if (pages != loans_.pages && peers_.listener != nullptr) peers_.listener->claim_pages(pages);
  uint64_t scratch_bytes = loans_.scratch_bytes;
  if (!has_room_for(scratch_bytes, pages)) {
    scratch_bytes = place_scratch(chunk_rows(limits_));
    prefill_.cut_chunks(chunk_rows(limits_));
  }
  borrow({pages, scratch_bytes, borrowed_pages_ ? borrowed_pages_->changes() : 0});
}

bool Model::has_room_for(uint64_t scratch_bytes, int pages) const {
  return arena_layout_.has_room_for(scratch_bytes, pages, borrowed_pages_ ? borrowed_pages_->lent_count() : 0);
}

uint64_t Model::place_scratch(int chunk_rows) {
  const uint64_t bytes = prefill_scratch_.loan_bytes(chunk_rows);
  prefill_scratch_.place(chunk_rows, arena_, arena_layout_.scratch_offset(bytes));
  prefill_decoder_.use_scratch(prefill_scratch_.layer(), prefill_scratch_.chunk_rows());
  return bytes;
}

void Model::try_long_chunks() {
  if (prefill_.rows() <= limits_.long_chunk_rows) return;
  claim_pages();
  for (const int most : {limits_.longest_chunk_rows, limits_.long_chunk_rows}) {
    const int rows = std::min(most, prefill_.rows());
    if (rows <= prefill_scratch_.chunk_rows() || !has_room_for(prefill_scratch_.loan_bytes(rows), loans_.pages))
      continue;
    borrow({loans_.pages, place_scratch(rows), loans_.host_changes});
    prefill_.cut_chunks(rows);
  }
}

void Model::borrow(const Loans& loans) {
  if (loans == loans_) return;
  // Queued work may still use what is given back: a freed page, for one, may be on its way to the host.
  if (loans.pages < loans_.pages || loans.scratch_bytes < loans_.scratch_bytes ||
      loans.host_changes != loans_.host_changes) {
    wait();
  }
  memory::LentSlots slots{arena_layout_.lent_slots(loans.pages, loans.scratch_bytes),
                          borrowed_pages_ ? borrowed_pages_->lent_slots() : std::vector<bool>()};
  if (slots != lent_slots_) experts_->lend(slots);  // which would wait for a promotion to end
  lent_slots_ = std::move(slots);
  loans_ = loans;
}

void Model::begin_step(std::span<const TokenRun> runs) {
  if (!next_prefill_tick_) borrow({loans_.pages, 0, loans_.host_changes});
  decode_.assign(runs, decode_hidden_.data(), ranker_ ? ranker_->router_terms(count_rows(runs)) : ops::View<float>{});
}

void Model::submit_step(std::span<const TokenRun> runs, std::span<const ops::SampleRequest> requests) {
  claim_pages();
  begin_step(runs);
  const int rows = decode_.rows();
  if (static_cast<int>(requests.size()) != rows) fail("{} sampling requests for {} rows", requests.size(), rows);
  head_.assign(requests);
  if (peers_.listener != nullptr) peers_.listener->step(runs);
  memory::HostKv* host = cache_.host();
  if (host != nullptr) host->begin_step(decode_.runs());
  queue_step();
  if (host != nullptr) host->download_selections();
}

std::span<const ops::SampleResult> Model::finish_step(std::span<const ops::LogitAdjustment> adjustments) {
  const TraceRange range("finish step");
  experts_->help_step();
  const std::span<const ops::SampleResult> results = head_.sample(adjustments);
  experts_->end_step();
  if (memory::HostKv* host = cache_.host()) host->end_step();
  if (peers_.listener != nullptr) peers_.listener->await_others();
  ++pulse_;
  return results;
}

void Model::follow_step(std::span<const TokenRun> runs) {
  begin_step(runs);
  queue_step();
  experts_->help_step();
  wait();
  experts_->end_step();
}

void Model::queue_step() {
  const TraceRange range("submit step");
  const int rows = decode_.rows();
  if (drafter_) drafter_->context().begin_step(rows);
  const TokenChunk& chunk = decode_.chunks().front();
  if (const AdaptedRows& adapted = chunk.adapted; adapted.offloaded != nullptr) {
    adapted.offloaded->follow(std::span(adapted.slots, rows), experts_->heat());
  }
  const bool ranked = chunk.kept_router_terms.data != nullptr;
  const int lanes = experts_->begin_step({rows, decode_.sequences(), static_cast<int>(lanes_.size()), ranked});
  lanes > 1 ? queue_lanes(lanes) : queue_one_lane();
  if (ranker_) ranker_->follow_step(decode_, *experts_);
}

void Model::queue_one_lane() {
  const auto work = [this] {
    queue_inputs();
    for (int tick = 0; tick < schedule_.ticks(decode_); ++tick) queue_tick(decode_, step_decoder(), tick);
    if (limits_.shard.stage() == 0) project_step();
  };
  experts_->can_be_captured() ? graphs_.run(decode_.rows(), work, graph_variant()) : work();
}

// A step with no adapter has the base's graph, whatever is loaded.
int64_t Model::graph_variant(int of_lanes) const {
  const AdapterMix* mix = decode_.chunks().front().adapted.mix;
  return of_lanes + (mix == nullptr ? 0 : int64_t{mix->id} << 32);
}

void Model::project_step() {
  head_.project(decode_.normed(), decode_.rows());
  adapt_logits(decode_.chunks().front().adapted, decode_.normed(), decode_.rows());
}

void Model::adapt_logits(const AdaptedRows& adapted, const Bf16* normed, int rows) {
  step_decoder().updater().add(adapted, {SiteKind::kHead}, ops::RowKind::kDecode, {normed, rows, config_.hidden_width},
                               {head_.logit_memory(), rows, head_.logit_stride()}, ops::UpdateOutput::kAddToFloat);
}

void Model::queue_inputs() {
  decode_.upload();
  if (limits_.shard.rank > 0) return;
  head_.upload();
  if (drafter_) drafter_->context().upload();
  step_decoder().embed(decode_.chunks().front());
}

// The lanes part at the first MoE layer and meet again at the head, so the weights outside those are read only once.
void Model::queue_lanes(int lanes) {
  device::Device& device = backend_.device();
  const std::vector<TokenChunk> parts = decode_.split(lanes);
  const auto run_layers = [this](Decoder& decoder, const TokenChunk& chunk, int first, int end) {
    for (int layer = first; layer < end; ++layer) {
      decoder.run_layer(chunk, layer);
      tap(chunk, layer);
    }
  };
  const auto parting =
      static_cast<int>(std::ranges::find(config_.layers, true, &checkpoint::LayerKind::moe) - config_.layers.begin());
  const auto queue_layers = [&](int lane, Decoder& decoder) {
    const auto work = [this, run_layers, parting, &decoder, chunk = parts[lane]] {
      run_layers(decoder, chunk, parting, static_cast<int>(config_.layers.size()));
    };
    const int place = decode_.rows() * experts::kMostLaneRows + parts[lane].first_row;
    graphs_.run(parts[lane].rows.count, work,
                graph_variant((place * device::kMostLanes + lanes - 1) * device::kMostLanes + lane));
  };
  const std::span others = std::span(lanes_).subspan(1, lanes - 1);
  queue_inputs();
  run_layers(step_decoder(), decode_.chunks().front(), 0, parting);
  for (const Lane& other : others) device.signal(*other.event);
  queue_layers(0, step_decoder());
  for (int lane = 1; const Lane& other : others) {
    use_lane(lane);
    device.await(*other.event);
    queue_layers(lane++, *other.decoder);
    device.signal(*other.event);
  }
  use_lane(0);
  for (const Lane& other : others) device.await(*other.event);
  project_step();
}

void Model::use_lane(int lane) {
  backend_.use_lane(lane);
  experts_->use_lane(lane);
}

void Model::queue_tick(const ForwardBatch& batch, Decoder& decoder, int tick) {
  const checkpoint::RankShard& shard = limits_.shard;
  if (tick == 0) schedule_.broadcast_embeddings(batch);
  const auto [chunks, layer] = schedule_.work(batch, tick);
  for (const TokenChunk& chunk : chunks) {
    if (layer == 0 && shard.rank > 0) decoder.norm_input(chunk);
    if (skips_unread_rows_ && layer + 1 == std::ssize(config_.layers)) {
      decoder.run_last_layer(chunk, layer);
    } else {
      decoder.run_layer(chunk, layer);
    }
    tap(chunk, layer);
    ++pulse_;
  }
  schedule_.end_tick(batch, tick, [&](const TokenChunk& chunk, int tapped) { tap(chunk, tapped); });
  if (shard.layout.pipeline == 1 || shard.stage() > 0 || tick + 1 < schedule_.ticks(batch)) return;
  for (const TokenChunk& chunk : batch.chunks()) decoder.norm_output(chunk);
}

void Model::follow_projection(int rows, bool captured) {
  head_.follow(rows, captured);
  wait();
}

void Model::tap(const TokenChunk& chunk, int layer) {
  if (drafter_) drafter_->context().tap(chunk, layer);
}

void Model::follow_prefill(std::span<const TokenRun> runs) {
  prefill_scratch_.begin(count_rows(runs), media_ && media_->is_in(runs));
  const uint64_t scratch_bytes = place_scratch(chunk_rows(limits_));
  prefill_.assign(runs, prefill_scratch_.hidden());
  borrow({loans_.pages, scratch_bytes, loans_.host_changes});
  if (drafter_) drafter_->context().begin_prefill(prefill_scratch_.draft_sums());
  experts_->begin_prefill(prefill_.rows(), skips_unread_rows_ ? prefill_.unread_rows() : 0);
  prefill_.upload();
  next_prefill_tick_ = 0;
}

void Model::begin_prefill(std::span<const TokenRun> runs) {
  claim_pages();
  if (peers_.listener != nullptr) peers_.listener->begin_prefill(runs);
  follow_prefill(runs);
  if (memory::HostKv* host = cache_.host()) host->begin_prefill(prefill_.runs());
  prefill_scratch_.run([&] {
    for (const TokenChunk& chunk : prefill_.chunks()) prefill_decoder_.embed(chunk);
    if (!media_ || !media_->is_in(runs)) return;
    media_->begin(runs, prefill_.chunks().front().residual.data, prefill_scratch_.layer());
    if (!media_->busy()) norm_embeddings();
  });
}

void Model::advance_media() {
  const TraceRange range("vision tower");
  prefill_scratch_.run([this] {
    media_->advance();
    if (!media_->busy()) norm_embeddings();
  });
  wait();
  ++pulse_;
}

void Model::norm_embeddings() {
  for (const TokenChunk& chunk : prefill_.chunks()) prefill_decoder_.norm_input(chunk);
}

void Model::abandon_prefill() {
  if (peers_.listener != nullptr) peers_.listener->abandon_prefill();
  if (media_) media_->abandon();
  next_prefill_tick_.reset();
  experts_->end_prefill();
}

bool Model::advance_prefill() {
  if (peers_.listener != nullptr) peers_.listener->advance_prefill();
  const int tick = next_prefill_tick_.value();
  try_long_chunks();
  prefill_scratch_.run([&] { queue_tick(prefill_, prefill_decoder_, tick); });
  wait();
  experts_->end_prefill_layer();
  if (peers_.listener != nullptr) peers_.listener->await_others();
  next_prefill_tick_ = tick + 1;
  if (tick + 1 < prefill_ticks()) return false;
  next_prefill_tick_.reset();
  experts_->end_prefill();
  return true;
}

void Model::submit_prefill_logits(std::span<const int32_t> rows, std::span<const ops::SampleRequest> requests) {
  if (requests.size() != rows.size()) fail("{} sampling requests for {} rows", requests.size(), rows.size());
  head_.assign(requests);
  head_.upload();
  head_.project_rows(prefill_.normed(), rows);
  if (!prefill_.chunks().front().adapted.has({SiteKind::kHead})) return;
  std::vector<int> slots(rows.size());
  std::ranges::transform(rows, slots.begin(), [this](int row) { return prefill_.adapter_of(row); });
  sampled_adapters_->assign(std::move(slots));
  sampled_adapters_->upload();
  adapt_logits(sampled_adapters_->rows(), head_.chosen_rows(), static_cast<int>(rows.size()));
}

}  // namespace sluice::model
