#pragma once

// The device memory that a prefill batch works in, which for the release is gigabytes. Beside offloaded experts each
// batch borrows it from their slots, and takes only what its rows need, so an agent's short turn displaces a few
// experts and decode none. Otherwise it is allocated once, for the largest batch.

#include <array>

#include "checkpoint/sharding/shard.h"
#include "device/arena.h"
#include "ops/backend.h"

namespace sluice::model {

class PrefillScratch {
 public:
  struct Largest {
    int rows = 0;
    ops::OpLimits operations;  // of a chunk
    uint64_t tower_bytes = 0;  // the least that the vision tower needs
    int draft_width = 0;
    bool borrowed = false;
  };
  static uint64_t most_bytes(const ops::Backend& backend, const checkpoint::ModelConfig& config,
                             const checkpoint::RankShard& shard, const Largest& largest);
  PrefillScratch(ops::Backend& backend, const checkpoint::ModelConfig& config, const checkpoint::RankShard& shard,
                 const Largest& largest);

  void begin(int rows, bool has_media);
  // How much that batch must borrow, if it is cut into chunks of so many rows.
  uint64_t loan_bytes(int chunk_rows) const;
  // Puts the loan at `offset`. As long as it ends at the same place, what one layer hands to the next stays put.
  void place(int chunk_rows, const device::Arena& arena, uint64_t offset);

  int chunk_rows() const { return operations_.prefill_rows; }
  std::byte* hidden() const { return at(kHidden); }  // for the ForwardBatch
  Bf16* draft_sums() const { return reinterpret_cast<Bf16*>(at(kDraftSums)); }
  // For the Decoder, and before its first layer for the tower.
  std::span<std::byte> layer() const { return {at(kLayer), sizes_[kLayer]}; }

  // Has the back end work in this scratch, while `work` queues the batch's operations.
  template <typename Work>
  void run(const Work& work) {
    if (!largest_.borrowed) return work();
    const ops::BorrowedScratch scratch{operations_, at(kOperations)};
    backend_.borrow_scratch(&scratch);
    work();
    backend_.borrow_scratch(nullptr);
  }

 private:
  enum Part { kOperations, kLayer, kDraftSums, kHidden, kParts };
  using Sizes = std::array<uint64_t, kParts>;
  static Sizes sizes_of(const ops::Backend& backend, const checkpoint::ModelConfig& config,
                        const checkpoint::RankShard& shard, const Largest& batch);
  Largest in_chunks(int chunk_rows) const;
  std::byte* at(Part part) const;

  ops::Backend& backend_;
  const checkpoint::ModelConfig& config_;
  const checkpoint::RankShard& shard_;
  Largest largest_;
  int rows_ = 0;  // of the batch, as are the next three
  bool has_media_ = false;
  ops::OpLimits operations_;
  Sizes sizes_;
  device::Arena own_;
  const device::Arena* arena_ = &own_;
  uint64_t offset_ = 0;
};

}  // namespace sluice::model
