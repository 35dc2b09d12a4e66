#include "model/forward_batch.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/fail.h"

namespace sluice::model {
namespace {

constexpr size_t kRowInputs = 3;

int kept_picks_per_row(const checkpoint::ModelConfig& config, const BatchLimits& limits) {
  return limits.keeps_picks ? static_cast<int>(config.layers.size()) * config.experts_per_token : 0;
}

}  // namespace

TokenChunk TokenChunk::slice(int first, int count, std::span<const ops::RowRun> runs) const {
  return {.rows = {rows.kind, count, rows.positions + first, rows.sequences + first, runs},
          .tokens = tokens + first,
          .residual = residual.slice(first, count),
          .normed = normed.slice(first, count),
          .first_row = first_row + first,
          .routes = routes,
          .adapted = adapted.from(first),
          .kept_picks = kept_picks.slice(first, count),
          .kept_router_terms = kept_router_terms.slice(first, count)};
}

uint64_t ForwardBatch::bytes_needed(const checkpoint::ModelConfig& config, const BatchLimits& limits) {
  return sizeof(int32_t) * limits.rows * (kRowInputs + kept_picks_per_row(config, limits));
}

uint64_t ForwardBatch::hidden_bytes(const checkpoint::ModelConfig& config, int rows) {
  return 2 * sizeof(Bf16) * rows * config.hidden_width;
}

ForwardBatch::ForwardBatch(device::Device& device, const checkpoint::ModelConfig& config, const BatchLimits& limits,
                           std::unique_ptr<RouteTable> routes, AdapterStore* adapters)
    : device_(device),
      config_(config),
      limits_(limits),
      routes_(std::move(routes)),
      inputs_(device, limits.rows * kRowInputs) {
  if (adapters != nullptr) adapters_.emplace(device, *adapters, limits.rows);
  if (!limits.keeps_picks) return;
  const std::vector<int32_t> zeros(static_cast<size_t>(limits.rows) * kept_picks_per_row(config, limits));
  kept_picks_ = {device, zeros};
}

void ForwardBatch::assign(std::span<const TokenRun> runs, std::byte* hidden, ops::View<float> kept_router_terms) {
  residual_ = reinterpret_cast<Bf16*>(hidden);
  kept_router_terms_ = kept_router_terms;
  count_ = count_rows(runs);
  if (count_ < 1 || count_ > limits_.rows) fail("a batch of {} rows, where 1 to {} fit", count_, limits_.rows);

  std::set<int> sequences;
  for (const TokenRun& run : runs) sequences.insert(run.sequence);
  sequences_ = static_cast<int>(sequences.size());

  runs_.clear();
  unread_rows_.clear();
  for (int row = 0; const TokenRun& run : runs) {
    const int rows = static_cast<int>(run.tokens.size());
    runs_.push_back({row, rows, run.first_position, run.sequence});
    unread_rows_.push_back(run.unread_rows);
    int32_t* tokens = inputs_.host() + row;
    int32_t* positions = tokens + count_;
    std::copy(run.tokens.begin(), run.tokens.end(), tokens);
    std::iota(positions, positions + rows, run.first_position);
    std::fill_n(positions + count_, rows, run.sequence);
    row += rows;
  }
  if (routes_) routes_->assign(runs);
  if (adapters_) {
    std::vector<int> slots;
    for (const TokenRun& run : runs) slots.insert(slots.end(), run.tokens.size(), run.adapter);
    adapters_->assign(std::move(slots));
  }
  cut_chunks(limits_.chunk_rows);
}

TokenChunk ForwardBatch::whole() const {
  const int32_t* tokens = inputs_.data();
  return {.rows = {limits_.kind, count_, tokens + count_, tokens + ptrdiff_t{2} * count_},
          .tokens = tokens,
          .residual = {residual_, count_, config_.hidden_width},
          .normed = {normed(), count_, config_.hidden_width},
          .routes = routes_.get(),
          .adapted = adapters_ ? adapters_->rows() : AdaptedRows{},
          .kept_picks = {kept_picks_.data(), count_, kept_picks_per_row(config_, limits_)},
          .kept_router_terms = kept_router_terms_};
}

void ForwardBatch::cut_chunks(int chunk_rows) {
  chunks_.clear();
  for (int64_t first = 0; first < count_; first += chunk_rows) {
    chunks_.push_back(whole().slice(static_cast<int>(first), std::min<int>(chunk_rows, count_ - first)));
  }
  if (limits_.kind != ops::RowKind::kPrefill) return;
  chunk_runs_.assign(chunks_.size(), {});
  for (size_t number = 0; const ops::RowRun& run : runs_) {
    const int unread_rows = unread_rows_[number++];
    for (int done = 0; done < run.rows;) {
      const int index = (run.first_row + done) / chunk_rows;
      const int first = (run.first_row + done) % chunk_rows;
      const int taken = std::min(run.rows - done, chunk_rows - first);
      TokenChunk& chunk = chunks_[index];
      chunk_runs_[index].push_back({first, taken, run.first_position + done, run.sequence});
      chunk.rows.runs = chunk_runs_[index];
      if (chunk.unread_rows == first) chunk.unread_rows += std::clamp(unread_rows - done, 0, taken);
      done += taken;
    }
  }
}

int ForwardBatch::unread_rows() const {
  int rows = 0;
  for (const TokenChunk& chunk : chunks_) rows += chunk.unread_rows;
  return rows;
}

std::vector<ops::RowRun> ForwardBatch::sequence_runs() const {
  std::vector<ops::RowRun> joined;
  for (const ops::RowRun& run : runs_) {
    if (joined.empty() || joined.back().sequence != run.sequence) {
      joined.push_back(run);
    } else {
      joined.back().rows += run.rows;
    }
  }
  return joined;
}

std::vector<TokenChunk> ForwardBatch::split(int parts) const {
  const std::vector<ops::RowRun> runs = sequence_runs();
  std::vector<TokenChunk> chunks;
  for (int part = 0; part < parts; ++part) {
    const int first = runs[part * runs.size() / parts].first_row;
    const int end = part + 1 < parts ? runs[(part + 1) * runs.size() / parts].first_row : count_;
    chunks.push_back(whole().slice(first, end - first));
  }
  return chunks;
}

void ForwardBatch::upload() {
  inputs_.upload(0, count_ * kRowInputs);
  if (routes_) routes_->upload();
  if (adapters_) adapters_->upload();
}

std::vector<int32_t> ForwardBatch::picks(int first_row, int rows) const {
  const size_t width = kept_picks_per_row(config_, limits_);
  std::vector<int32_t> picks(rows * width);
  device_.copy_now(picks.data(), kept_picks_.data() + first_row * width, picks.size() * sizeof(int32_t));
  return picks;
}

}  // namespace sluice::model
