#pragma once

// How the GEMVs of ggml's types read their operands: each warp copies a superblock at a time to shared memory of its
// own. Many fields are a byte or two, so plain loads of the weights would take many registers for few bytes in flight.
// Plain loads of the inputs would wait behind those copies.

#include "ops/cuda/ggml/tile.cuh"

namespace sluice::ops::cuda {

// A warp starts to copy kBytes. Both addresses are those of this lane's first 16.
template <uint32_t kBytes, bool kCached>
SLUICE_DEVICE void start_warp_copy(uint32_t to, const std::byte* from) {
#pragma unroll
  for (uint32_t offset = 0; offset < kBytes; offset += kWarpLoadBytes) {
    if (offset + kWarpLoadBytes > kBytes && lane_index() >= (kBytes - offset) / sizeof(uint4)) break;
    kCached ? start_cached_copy(to + offset, from + offset) : start_streaming_copy(to + offset, from + offset);
  }
}

// Warp w of kWarps takes superblocks w, w + kWarps, ... of some neighbouring strips. The weights of one move to
// registers before the next is copied. Its inputs, kInputBytes for all rows, stay in one of kInputStages.
template <int kType, int kStrips, int kWarps, int kInputBytes, int kInputStages>
class SuperblockStream {
  static constexpr uint32_t kWeightBytes = kStrips * kSuperblockBytes<kType>;
  static constexpr uint32_t kWarpBytes = kWeightBytes + kInputStages * kInputBytes;

 public:
  static constexpr uint32_t kSharedBytes = kWarps * kWarpBytes;

  // Starts to copy the first weights.
  SLUICE_DEVICE SuperblockStream(const Matrix& matrix, int first_strip, std::byte* shared)
      : own_(shared + warp_index() * kWarpBytes),
        strip_bytes_(ggml_strip_bytes<kType>(matrix.shape)),
        next_(matrix.data + first_strip * ggml_strip_bytes<kType>(matrix.shape) +
              (warp_index() * kSuperblockBytes<kType> + lane_index() * sizeof(uint4))),
        count_(matrix.shape.columns / kSuperblockColumns) {
    if (warp_index() < count_) copy_weights();
  }

  // copy_inputs(to, superblock) calls start_warp_copy(). use(the strips' tiles, the superblock's inputs, the tile's
  // place in it, real) is called in ascending order. Each kTogether warps make as many calls, and those past the end,
  // which are not `real`, get rubbish.
  template <int kTogether, typename CopyInputs, typename Use>
  SLUICE_DEVICE void for_each(CopyInputs copy_inputs, Use use) {
    const int end = round_up(count_, kTogether) + kWarps;
    uint32_t stage = kWeightBytes;
    const auto next_stage = [&] { return kInputStages == 1 ? stage : 2 * kWeightBytes + kInputBytes - stage; };
    if (warp_index() < count_) copy_inputs(lane_address() + stage, warp_index());
#pragma unroll 1
    for (int next = warp_index() + kWarps; next < end; next += kWarps, stage = next_stage()) {
      commit_copies();
      await_copies<0>();
      __syncwarp();
      GgmlTile<kType> tiles[ggml::kSuperblockTiles][kStrips];
#pragma unroll
      for (int i = 0; i < ggml::kSuperblockTiles * kStrips; ++i) {
        tiles[i / kStrips][i % kStrips].template load<Memory::kShared>(own_ + i % kStrips * kSuperblockBytes<kType>,
                                                                       i / kStrips, lane_index());
      }
      __syncwarp();
      if (next < count_) {
        if (kInputStages > 1) copy_inputs(lane_address() + next_stage(), next);
        copy_weights();
      }
#pragma unroll
      for (int tile = 0; tile < ggml::kSuperblockTiles; ++tile)
        use(tiles[tile], own_ + stage, tile, next - kWarps < count_);
      if (kInputStages == 1 && next < count_) {
        __syncwarp();
        copy_inputs(lane_address() + stage, next);
      }
    }
  }

 private:
  SLUICE_DEVICE uint32_t lane_address() const { return shared_address(own_) + lane_index() * sizeof(uint4); }

  SLUICE_DEVICE void copy_weights() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      start_warp_copy<kSuperblockBytes<kType>, false>(lane_address() + strip * kSuperblockBytes<kType>,
                                                      next_ + strip * strip_bytes_);
    }
    next_ += kWarps * kSuperblockBytes<kType>;
  }

  std::byte* own_;
  uint32_t strip_bytes_;
  const std::byte* next_;  // this lane's first 16 bytes of the next copy
  int count_;
};

}  // namespace sluice::ops::cuda
