// Adapters in prefill, on the tensor cores, which leaves the kernels bound by the activations that they read and write.
//
// A block takes a tile of 32 rows, which for routed experts are sorted to share one expert. It makes a pass for each
// adapter that its rows have, and keeps that adapter's rows. Each row has its own row of the MMA, so its neighbours
// change none of its bits. Operands go straight from memory to registers, in whatever order makes the loads wide.

#include <algorithm>
#include <climits>

#include "ops/cuda/lora/low_rank.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kTileRows = kWarpSize;
constexpr int kTileWarps = 4;
constexpr int kTileThreads = kTileWarps * kWarpSize;
constexpr int kWarpColumns = 32;  // four MMA results of 8 columns, for each of two sets of 16 rows
constexpr int kTilesOfColumns = 4;
constexpr int kSortThreads = 1024;
static_assert(kTileWarps * kWarpColumns == kUpdateTile, "the warps lie side by side");
static_assert(kMaxExperts <= kSortThreads, "one thread lays out each expert's tiles");

struct ExpertTile {
  int expert;
  int first;  // in the order
  int count;  // 0 for a tile that is not used
};

// Both are null where rows have no experts, and tiles then follow each other.
struct SortedPicks {
  ExpertTile* tiles = nullptr;
  int32_t* order = nullptr;
};

__global__ void __launch_bounds__(kSortThreads)
    sort_into_tiles_kernel(LowRankArgs args, SortedPicks sorted, int tiles) {
  __shared__ int places[kSortThreads];
  const auto for_each_own_pick = [&](auto use) {
    for (int pick = threadIdx.x; pick < args.out.rows; pick += kSortThreads) {
      if (const int expert = __ldcg(args.picks + pick); expert < args.experts) use(pick, atomicAdd(places + expert, 1));
    }
  };
  places[threadIdx.x] = 0;
  pdl_wait();
  for (int tile = threadIdx.x; tile < tiles; tile += kSortThreads) sorted.tiles[tile] = {0, 0, 0};
  __syncthreads();
  for_each_own_pick([](int /*pick*/, int /*place*/) {});
  __syncthreads();

  const int picks = places[threadIdx.x];
  const int start = block_exclusive_sum(picks);
  int tile = block_exclusive_sum(ceil_div(picks, +kTileRows));
  for (int first = start; first < start + picks; first += kTileRows) {
    sorted.tiles[tile++] = {static_cast<int>(threadIdx.x), first, min(kTileRows, start + picks - first)};
  }
  places[threadIdx.x] = start;
  __syncthreads();
  for_each_own_pick([&](int pick, int place) { sorted.order[place] = pick; });
}

// The block's tile, of which lane i of each warp looks up row i. Lanes past its end repeat the last row.
class RowTile {
 public:
  SLUICE_DEVICE RowTile(const LowRankArgs& args, const SortedPicks& sorted) {
    int first = blockIdx.y * kTileRows;
    int count = min(kTileRows, args.out.rows - first);
    if (sorted.tiles != nullptr) {
      const ExpertTile* tile = sorted.tiles + blockIdx.y;
      expert = __ldcg(&tile->expert);
      first = __ldcg(&tile->first);
      count = __ldcg(&tile->count);
    }
    if (count == 0) return;
    row_ = first + min(lane_index(), count - 1);
    if (sorted.order != nullptr) row_ = __ldcg(sorted.order + row_);
    if (lane_index() < count) place_ = adapter_place(args, row_);
  }

  // Both are for a whole warp to call. `index` counts the tile's rows.
  SLUICE_DEVICE int row(int index) const { return __shfl_sync(kWholeWarp, row_, index); }
  SLUICE_DEVICE int place(int index) const { return __shfl_sync(kWholeWarp, place_, index); }

  // Calls `pass` with the place of each adapter that the rows have, which is -1 for those with none.
  template <typename Pass>
  SLUICE_DEVICE void for_each_adapter(Pass pass) const {
    for (int next = __reduce_min_sync(kWholeWarp, place_); next != INT_MAX;
         next = __reduce_min_sync(kWholeWarp, place_ > next ? place_ : INT_MAX)) {
      pass(next);
    }
  }

  int expert = 0;

 private:
  int row_ = 0;
  int place_ = INT_MAX;
};

// Lane 4g + t has rows g + 8i for i from 0 to 3. Result [i / 2][n] holds two columns of row i at 2 * (i % 2).
using TileSums = float[2][4][4];

// A block makes 32 hidden values of each row. Its warps take turns along the input, and their sums then add in order.
__global__ void __launch_bounds__(kTileThreads) shrink_tile_kernel(LowRankArgs args, SortedPicks sorted) {
  __shared__ float warp_sums[kTileWarps][kTileRows][kWarpColumns + 1];
  pdl_wait();
  const RowTile tile(args, sorted);
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int first_rank = blockIdx.x * kWarpColumns;
  const int own_start = warp_index() * kWarpColumns + t * kChunkRanks;
  tile.for_each_adapter([&](int place) {
    const int hidden = place < 0 ? 0 : args.adapters[place].hidden;
    if (first_rank >= hidden) return;
    const Bf16* all_of_a = args.adapters[place].weights_of(tile.expert) + args.adapters[place].first_a;
    const Bf16* inputs[4];
    const Bf16* weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const size_t rank = min(first_rank + 8 * i + g, hidden - 1);
      inputs[i] = args.input_of(tile.row(8 * i + g)) + own_start;
      weights[i] = all_of_a + rank * args.input.width + own_start;
    }
    TileSums sums = {};
#pragma unroll 2
    for (int start = 0; start < args.input.width; start += kUpdateTile) {
      uint4 x[4];
      uint4 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        x[i] = load_fresh(inputs[i] + start);
        a[i] = __ldg(reinterpret_cast<const uint4*>(weights[i] + start));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint4 &top = x[i / 4 * 2], &bottom = x[i / 4 * 2 + 1], &right = a[i % 4];
        mma(sums[i / 4][i % 4], MmaLeft{{top.x, bottom.x, top.y, bottom.y}}, right.x, right.y);
        mma(sums[i / 4][i % 4], MmaLeft{{top.z, bottom.z, top.w, bottom.w}}, right.z, right.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        warp_sums[warp_index()][8 * i + g][j / 2 * 8 + 2 * t + j % 2] = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
    __syncthreads();

    // Each thread now finishes eight values of one row.
    const int index = 8 * warp_index() + g;
    float values[kChunkRanks] = {};
#pragma unroll
    for (int i = 0; i < kTileWarps * kChunkRanks; ++i) {
      values[i % kChunkRanks] += warp_sums[i / kChunkRanks][index][t * kChunkRanks + i % kChunkRanks];
    }
    const int rank = first_rank + t * kChunkRanks;
    const int row = tile.row(index);
    if (tile.place(index) == place && rank < hidden) {
      *reinterpret_cast<uint4*>(args.hidden.row(row) + rank) = rounded_chunk(values);
    }
    __syncthreads();
  });
}

// Column 2t + o of MMA result n stands for the warp's column 8t + 2n + o, so that a lane ends with eight neighbours.
// A row of -1 has another adapter, and so may have no values at these ranks.
SLUICE_DEVICE void multiply_by_b(const LowRankArgs& args, const Bf16* weights, const LowRankPart& part,
                                 const int (&rows)[4], TileSums& sums) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const Bf16* b = weights + part.first_b + (warp_index() * kWarpColumns + g / 2 * 8 + g % 2) * kChunkRanks + 2 * t;
#pragma unroll 2
  for (int rank = 0; rank < part.rank; rank += 2 * kChunkRanks) {
    uint32_t left[2][4] = {};
    uint32_t right[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = rank + half * kChunkRanks;
      if (first >= part.rank) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        right[half][i] = __ldg(reinterpret_cast<const uint32_t*>(b + first * kUpdateTile + 2 * i * kChunkRanks));
        if (rows[i] < 0) continue;
        left[half][i] =
            __ldcg(reinterpret_cast<const uint32_t*>(args.hidden.row(rows[i]) + part.first_hidden + first) + t);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int top = i / 4 * 2;
      mma(sums[i / 4][i % 4], MmaLeft{{left[0][top], left[0][top + 1], left[1][top], left[1][top + 1]}},
          right[0][i % 4], right[1][i % 4]);
    }
  }
}

template <UpdateOutput kOutput>
__global__ void __launch_bounds__(kTileThreads) expand_tile_kernel(LowRankArgs args, SortedPicks sorted) {
  pdl_wait();
  const RowTile tile(args, sorted);
  int rows[4];
  int places[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    rows[i] = tile.row(8 * i + lane_index() / 4);
    places[i] = tile.place(8 * i + lane_index() / 4);
  }
  const int start = blockIdx.x * kTilesOfColumns * kUpdateTile;
  const int end = min(start + kTilesOfColumns * kUpdateTile, args.out.width);
  tile.for_each_adapter([&](int place) {
    const Bf16* weights = place < 0 ? nullptr : args.adapters[place].weights_of(tile.expert);
    int own_rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own_rows[i] = places[i] == place ? rows[i] : -1;
    for (int first = start; first < end; first += kUpdateTile) {
      LowRankPart part;
      if (place >= 0) part = args.adapters[place].tile(first);
      if (part.rank == 0 && kOutput != UpdateOutput::kSetBf16) continue;
      const int column = first + warp_index() * kWarpColumns + lane_index() % 4 * 8;
      uint4 before[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (kOutput == UpdateOutput::kAddToBf16) before[i] = load_fresh(args.out.as<Bf16>().row(rows[i]) + column);
      }
      TileSums sums = {};
      if (part.rank > 0) multiply_by_b(args, weights, part, own_rows, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (places[i] != place) continue;
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const float update = part.scale * sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          values[j] = part.rank == 0 ? -0.0F : bf16_of(before[i], j) + update;
        }
        if constexpr (kOutput == UpdateOutput::kAddToFloat) {
          float* out = args.out.as<float>().row(rows[i]) + column;
#pragma unroll
          for (int j = 0; j < 8; ++j) out[j] = __ldcg(out + j) + values[j];
        } else {
          *reinterpret_cast<uint4*>(args.out.as<Bf16>().row(rows[i]) + column) = rounded_chunk(values);
        }
      }
    }
  });
}

}  // namespace

void update_tiles(const Context& context, const LowRankArgs& args) {
  int tiles = ceil_div(args.out.rows, kTileRows);
  SortedPicks sorted;
  if (args.picks != nullptr) {
    // The experts' own scratch is far larger, and is free between operations.
    BumpAllocator allocator(std::span(context.scratch, context.scratch_bytes));
    tiles += std::min(args.out.rows, args.experts);
    sorted = {allocator.take<ExpertTile>(tiles), allocator.take<int32_t>(args.out.rows)};
    launch(context, sort_into_tiles_kernel, {1, kSortThreads}, args, sorted, tiles);
  }
  if (args.tokens == nullptr && args.hidden.width > 0) {
    launch(context, shrink_tile_kernel, {dim3(ceil_div(args.hidden.width, kWarpColumns), tiles), kTileThreads}, args,
           sorted);
  }
  auto* expand = expand_tile_kernel<UpdateOutput::kAddToBf16>;
  if (args.output == UpdateOutput::kAddToFloat) expand = expand_tile_kernel<UpdateOutput::kAddToFloat>;
  if (args.output == UpdateOutput::kSetBf16) expand = expand_tile_kernel<UpdateOutput::kSetBf16>;
  launch(context, expand, {dim3(ceil_div(args.out.width, kTilesOfColumns * kUpdateTile), tiles), kTileThreads}, args,
         sorted);
}

}  // namespace sluice::ops::cuda
