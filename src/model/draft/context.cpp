#include "model/draft/context.h"

#include <algorithm>

namespace sluice::model {
namespace {

// Enough prefill rows to fill a GPU, with little scratch.
int rows_at_once(const DraftLimits& limits) { return std::min(limits.chunk_rows, 2048); }

}  // namespace

DraftContext::Arrays DraftContext::lay_out(const checkpoint::DrafterConfig& config, const DraftLimits& limits,
                                           BumpAllocator& allocator) {
  const size_t width = config.hidden_width;
  const size_t rows = std::max(rows_at_once(limits), limits.decode_rows);
  return {.decode_sums = allocator.take<Bf16>(limits.decode_rows * width),
          .kept = allocator.take<Bf16>(config.taps.size() * limits.decode_rows * width),
          .term = allocator.take<Bf16>(rows * width),
          .normed = allocator.take<Bf16>(rows * width),
          .projections = allocator.take<Bf16>(rows * 2 * config.kv_heads * kHeadWidth)};
}

uint64_t DraftContext::bytes_needed(const checkpoint::DrafterConfig& config, const DraftLimits& limits) {
  BumpAllocator counter;
  lay_out(config, limits, counter);
  return counter.used() + sizeof(int32_t) * (1 + 2 * limits.decode_rows);
}

DraftContext::DraftContext(ops::Backend& backend, const checkpoint::DrafterConfig& config,
                           const DrafterWeights& weights, const memory::KvCache& cache, int first_layer,
                           const DraftLimits& limits)
    : backend_(backend),
      config_(config),
      weights_(weights),
      cache_(cache),
      first_layer_(first_layer),
      limits_(limits),
      memory_(backend.device().allocate(bytes_needed(config, limits))),
      step_start_(backend.device(), 1),
      places_(backend.device(), size_t{2} * limits.decode_rows) {
  BumpAllocator allocator(memory_.get());
  arrays_ = lay_out(config, limits, allocator);
  std::fill_n(places_.host(), 2 * limits.decode_rows, -1);
}

Bf16* DraftContext::kept(int tap) const {
  return arrays_.kept + ptrdiff_t{tap} * limits_.decode_rows * config_.hidden_width;
}

void DraftContext::tap(const TokenChunk& chunk, int layer) {
  const auto index = static_cast<int>(std::ranges::find(config_.taps, layer) - config_.taps.begin());
  if (index == std::ssize(config_.taps)) return;
  const ops::Rows& all = chunk.rows;
  if (all.kind == ops::RowKind::kDecode) {
    return backend_.draft_ops().keep_rows({all.count, config_.hidden_width, chunk.residual.data, step_start_.data(),
                                           kept(index) + ptrdiff_t{chunk.first_row} * config_.hidden_width});
  }
  const ptrdiff_t width = config_.hidden_width;
  const int most = rows_at_once(limits_);
  for (int done = 0; done < all.count; done += most) {
    fuse({all.kind, std::min(all.count - done, most), all.positions + done, all.sequences + done}, index,
         chunk.residual.row(done), prefill_sums_ + (chunk.first_row + done) * width);
  }
}

void DraftContext::fuse(const ops::Rows& rows, int tap, const Bf16* values, Bf16* sums) {
  const auto multiply = [&](const Bf16* input, const ops::Matrix& weights, Bf16* out) {
    backend_.linear(ops::dense_linear(rows.kind, rows.count, input, weights, out));
  };
  const auto hidden = [&](Bf16* data) { return ops::View<Bf16>{data, rows.count, config_.hidden_width}; };
  const bool last = tap + 1 == std::ssize(config_.taps);
  multiply(values, weights_.fusion[tap], tap == 0 ? sums : arrays_.term);
  if (tap == 0 && !last) return;
  backend_.add_norm({.residual = hidden(sums),
                     .delta = hidden(tap == 0 ? nullptr : arrays_.term),
                     .weight = weights_.context_norm,
                     .epsilon = config_.norm_epsilon,
                     .normed = hidden(arrays_.normed)});
  for (int layer = 0; last && layer < config_.layers; ++layer) {
    multiply(arrays_.normed, weights_.layers[layer].keys_and_values, arrays_.projections);
    backend_.draft_ops().prepare_heads(heads(layer, rows, 0, arrays_.projections));
  }
}

ops::DraftHeadsArgs DraftContext::heads(int layer, const ops::Rows& rows, int query_heads, Bf16* projections) const {
  return {.rows = rows.count,
          .positions = rows.positions,
          .sequences = rows.sequences,
          .query_heads = query_heads,
          .projections = projections,
          .query_norm = weights_.layers[layer].query_norm,
          .key_norm = weights_.layers[layer].key_norm,
          .epsilon = config_.norm_epsilon,
          .rotary_width = config_.rotary_width,
          .frequencies = config_.frequencies,
          .cache = cache_.layer(first_layer_ + layer)};
}

void DraftContext::begin_step(int rows) {
  if (kept_rows_ + rows > limits_.decode_rows) absorb();
  *step_start_.host() = kept_rows_;
}

// The step has been waited for, so nothing is still reading the host's side.
void DraftContext::keep(int row, int sequence, int position) {
  const int index = *step_start_.host() + row;
  int32_t* sequences = places_.host() + limits_.decode_rows;
  std::fill(sequences + kept_rows_, sequences + index, -1);
  places_.host()[index] = position;
  sequences[index] = sequence;
  kept_rows_ = index + 1;
}

void DraftContext::absorb() {
  if (kept_rows_ == 0) return;
  graphs_.run(kept_rows_, [this, count = kept_rows_] {
    places_.upload(0, size_t{2} * limits_.decode_rows);
    const ops::Rows rows{ops::RowKind::kDecode, count, places_.data(), places_.data() + limits_.decode_rows};
    for (int tap = 0; tap < std::ssize(config_.taps); ++tap) fuse(rows, tap, kept(tap), arrays_.decode_sums);
  });
  kept_rows_ = 0;
}

void DraftContext::forget(int sequence) {
  int32_t* sequences = places_.host() + limits_.decode_rows;
  std::replace(sequences, sequences + kept_rows_, sequence, -1);
  while (kept_rows_ > 0 && sequences[kept_rows_ - 1] < 0) --kept_rows_;
}

}  // namespace sluice::model
