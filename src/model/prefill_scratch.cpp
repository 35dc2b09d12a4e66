#include "model/prefill_scratch.h"

#include <numeric>

#include "model/decoder/decoder.h"

namespace sluice::model {

PrefillScratch::Sizes PrefillScratch::sizes_of(const ops::Backend& backend, const checkpoint::ModelConfig& config,
                                               const checkpoint::RankShard& shard, const Largest& batch) {
  Sizes sizes{batch.borrowed ? backend.scratch_bytes(batch.operations) : 0,
              std::max(Decoder::bytes_needed(config, shard, batch.operations.prefill_rows), batch.tower_bytes),
              sizeof(Bf16) * batch.rows * batch.draft_width, ForwardBatch::hidden_bytes(config, batch.rows)};
  for (uint64_t& bytes : sizes) bytes = round_up<uint64_t>(bytes, BumpAllocator::kAlignment);
  return sizes;
}

uint64_t PrefillScratch::most_bytes(const ops::Backend& backend, const checkpoint::ModelConfig& config,
                                    const checkpoint::RankShard& shard, const Largest& largest) {
  const Sizes sizes = sizes_of(backend, config, shard, largest);
  return std::reduce(sizes.begin(), sizes.end());
}

PrefillScratch::PrefillScratch(ops::Backend& backend, const checkpoint::ModelConfig& config,
                               const checkpoint::RankShard& shard, const Largest& largest)
    : backend_(backend),
      config_(config),
      shard_(shard),
      largest_(largest),
      operations_(largest.operations),
      sizes_(sizes_of(backend, config, shard, largest)) {
  if (!largest.borrowed) own_ = {backend.device(), sizes_};
}

void PrefillScratch::begin(int rows, bool has_media) {
  rows_ = rows;
  has_media_ = has_media;
}

// The tower's chunks do not depend on the batch's rows, so a batch with media has the scratch of a whole chunk.
PrefillScratch::Largest PrefillScratch::in_chunks(int chunk_rows) const {
  Largest batch = largest_;
  batch.rows = rows_;
  batch.operations.prefill_rows = has_media_ ? chunk_rows : std::min(rows_, chunk_rows);
  if (has_media_) return batch;
  batch.operations.prefill_inputs = 0;
  batch.tower_bytes = 0;
  return batch;
}

uint64_t PrefillScratch::loan_bytes(int chunk_rows) const {
  return largest_.borrowed ? most_bytes(backend_, config_, shard_, in_chunks(chunk_rows)) : 0;
}

void PrefillScratch::place(int chunk_rows, const device::Arena& arena, uint64_t offset) {
  if (!largest_.borrowed) return;
  const Largest batch = in_chunks(chunk_rows);
  operations_ = batch.operations;
  sizes_ = sizes_of(backend_, config_, shard_, batch);
  arena_ = &arena;
  offset_ = offset;
}

std::byte* PrefillScratch::at(Part part) const {
  return arena_->at(std::reduce(sizes_.begin(), sizes_.begin() + part, offset_));
}

}  // namespace sluice::model
