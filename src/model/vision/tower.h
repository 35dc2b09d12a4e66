#pragma once

#include <deque>
#include <functional>
#include <span>

#include "base/bump_allocator.h"
#include "model/lora/store.h"
#include "model/vision/tower_weights.h"
#include "ops/backend.h"

namespace sluice::model {

struct TowerLimits {
  int segment_rows = 0;   // of the prompt, for the largest segment
  int chunk_patches = 0;  // the most that a matmul takes at once; a multiple of kBlockPatches
  bool on_host = false;   // the matrices are in pinned host memory
  int adapter_rank = 0;   // the greatest
};

// The vision tower, the projector and the patch merger, written once against the operations.
//
// It has no scratch of its own, and is lent some for the length of a segment. Four arrays span the segment: the
// residual, the keys, the values, and one that holds normed input, then queries, then attention's output. All else goes
// in chunks, as large as the rest of the scratch allows. No bit depends on their size.
class Tower {
 public:
  // Takes some finished rows, which are on the device and last until the next operation.
  using Sink = std::function<void(int first_row, int rows, const Bf16* values)>;

  static uint64_t least_scratch_bytes(const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits);
  static uint64_t adapter_bytes(const TowerLimits& limits);  // which are its own
  // For OpLimits.
  static int64_t prefill_inputs(const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits);

  Tower(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits, int threads);

  const VisionInput& input() const { return settings_.input; }
  // Throws InvalidInput for a segment that it cannot take. Any thread may call this.
  void check(const MediaSegment& segment) const;

  // Drops any unfinished segment. Nothing else may use `scratch` until this one is done or dropped.
  void begin(const MediaSegment& segment, std::span<std::byte> scratch, Sink sink, const AdaptedRows& adapted = {});
  // Runs a layer on a GPU, or a chunk of one on the CPU, and waits. Returns true after the last.
  bool advance();

 private:
  struct Arrays {
    Bf16* residual = nullptr;
    Bf16* normed = nullptr;
    Bf16* planes = nullptr;
    uint8_t* pixels = nullptr;  // in the planes' place, before there are any
    Bf16* wide = nullptr;       // a chunk between two matmuls
    Bf16* narrow = nullptr;     // a chunk after them
  };
  static Arrays lay_out(const TowerWeights& weights, const checkpoint::TowerSettings& settings, int patches, int chunk,
                        BumpAllocator& allocator);

  struct PatchRange {
    int first = 0;
    int rows = 0;
  };
  void add_stage(const std::function<void(PatchRange)>& stage, int chunk);

  void embed(PatchRange chunk, ops::CutPatchesArgs patches);
  void project_heads(PatchRange chunk, const TowerLayerWeights& layer);
  void feed_forward(PatchRange chunk, const TowerLayerWeights& layer, const NormWeights& next_norm);
  void merge(PatchRange chunk);

  Bf16* rows_of(Bf16* array, PatchRange chunk) const {
    return array + static_cast<ptrdiff_t>(chunk.first) * heads_.stride;
  }
  SiteId site_of(SiteKind kind, const TowerLayerWeights& layer) const {
    return {kind, static_cast<int>(&layer - weights_.layers.data())};
  }
  void linear(int rows, const Bf16* input, const ops::Matrix& weights, Bf16* out);
  void adapted_linear(SiteId site, int rows, const Bf16* input, const ops::Matrix& weights, Bf16* out);
  void biased_linear(SiteId site, int rows, const Bf16* input, const BiasedMatrix& weights, bool gelu, Bf16* out);
  // Adds the narrow chunk to the residual, if there is a `delta_bias`.
  void add_norm(PatchRange chunk, const float* delta_bias, const NormWeights& norm);

  ops::Backend& backend_;
  ops::VisionOps& ops_;
  checkpoint::TowerSettings settings_;
  TowerLimits limits_;
  int width_;
  device::Arena memory_;
  device::Arena host_memory_;
  TowerWeights weights_;
  device::DeviceArray<std::byte> fetched_;  // a copy of the matrix in use, if they are on the host
  device::DeviceArray<Bf16> adapter_hidden_;

  // Of the segment under way.
  AdaptedRows adapted_;
  Arrays arrays_;
  ops::PatchHeads heads_;
  Sink sink_;
  std::deque<std::function<void()>> work_;  // an empty entry is a place to stop
};

}  // namespace sluice::model
