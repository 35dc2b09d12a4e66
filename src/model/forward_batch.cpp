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

uint64_t ForwardBatch::bytes_needed(const checkpoint::ModelConfig& config, const BatchLimits& limits) {
  return limits.rows *
         (2 * sizeof(Bf16) * config.hidden_width + sizeof(int32_t) * (kRowInputs + kept_picks_per_row(config, limits)));
}

ForwardBatch::ForwardBatch(device::Device& device, const checkpoint::ModelConfig& config, const BatchLimits& limits,
                           std::unique_ptr<RouteTable> routes, AdapterStore* adapters)
    : device_(device),
      config_(config),
      limits_(limits),
      routes_(std::move(routes)),
      inputs_(device, limits.rows * kRowInputs),
      residual_(device, static_cast<size_t>(limits.rows) * config.hidden_width),
      normed_(device, residual_.size()) {
  if (adapters != nullptr) adapters_.emplace(device, *adapters, limits.rows);
  if (!limits.keeps_picks) return;
  const std::vector<int32_t> zeros(static_cast<size_t>(limits.rows) * kept_picks_per_row(config, limits));
  kept_picks_ = {device, zeros};
}

void ForwardBatch::assign(std::span<const TokenRun> runs) {
  count_ = 0;
  for (const TokenRun& run : runs) count_ += static_cast<int>(run.tokens.size());
  if (count_ < 1 || count_ > limits_.rows) fail("a batch of {} rows, where 1 to {} fit", count_, limits_.rows);

  std::set<int> sequences;
  for (const TokenRun& run : runs) sequences.insert(run.sequence);
  sequences_ = static_cast<int>(sequences.size());

  chunk_runs_.assign(ceil_div(count_, limits_.chunk_rows), {});
  int row = 0;
  for (const TokenRun& run : runs) {
    const int rows = static_cast<int>(run.tokens.size());
    int32_t* tokens = inputs_.host() + row;
    int32_t* positions = tokens + count_;
    std::copy(run.tokens.begin(), run.tokens.end(), tokens);
    std::iota(positions, positions + rows, run.first_position);
    std::fill_n(positions + count_, rows, run.sequence);
    for (int done = 0; limits_.kind == ops::RowKind::kPrefill && done < rows;) {
      const int in_chunk = (row + done) % limits_.chunk_rows;
      const int taken = std::min(rows - done, limits_.chunk_rows - in_chunk);
      chunk_runs_[(row + done) / limits_.chunk_rows].push_back(
          {in_chunk, taken, run.first_position + done, run.sequence});
      done += taken;
    }
    row += rows;
  }
  if (routes_) routes_->assign(runs);
  if (adapters_) {
    std::vector<int> slots;
    for (const TokenRun& run : runs) slots.insert(slots.end(), run.tokens.size(), run.adapter);
    adapters_->assign(std::move(slots));
  }
  cut_chunks();
}

TokenChunk ForwardBatch::chunk_of(int first, int rows, std::span<const ops::RowRun> runs) const {
  const int32_t* tokens = inputs_.data() + first;
  const auto rows_of = [&](Bf16* all) { return ops::View<Bf16>{all, count_, config_.hidden_width}.slice(first, rows); };
  return {.rows = {limits_.kind, rows, tokens + count_, tokens + ptrdiff_t{2} * count_, runs},
          .tokens = tokens,
          .residual = rows_of(residual_.data()),
          .normed = rows_of(normed_.data()),
          .first_row = first,
          .routes = routes_.get(),
          .adapted = adapters_ ? adapters_->rows().from(first) : AdaptedRows{},
          .kept_picks =
              ops::View<int32_t>{kept_picks_.data(), count_, kept_picks_per_row(config_, limits_)}.slice(first, rows)};
}

void ForwardBatch::cut_chunks() {
  chunks_.clear();
  for (int64_t first = 0; first < count_; first += limits_.chunk_rows) {
    chunks_.push_back(chunk_of(static_cast<int>(first), std::min<int>(limits_.chunk_rows, count_ - first),
                               chunk_runs_[chunks_.size()]));
  }
}

std::vector<TokenChunk> ForwardBatch::split(int parts) const {
  const int32_t* sequences = inputs_.host() + ptrdiff_t{2} * count_;
  std::vector<int> starts{0};
  for (int row = 1; row < count_; ++row) {
    if (sequences[row] != sequences[row - 1]) starts.push_back(row);
  }
  const size_t runs = starts.size();
  starts.push_back(count_);
  std::vector<TokenChunk> chunks;
  for (int part = 0; part < parts; ++part) {
    const int first = starts[part * runs / parts];
    chunks.push_back(chunk_of(first, starts[(part + 1) * runs / parts] - first));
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
