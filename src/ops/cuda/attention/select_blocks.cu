// The indexer, which selects the KV blocks that a row attends to. One kernel scores the blocks into scratch, and
// another takes the top k. Prefill goes in slabs of as many rows as have room for their scores.

#include <algorithm>

#include "ops/cuda/attention/score_slab.cuh"
#include "ops/cuda/reduce.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSlabRows = 1024;  // at the longest context
constexpr int kHeadsPerMma = 8;
constexpr int kVectorsPerWarp = kVectorsPerSweep / kWarps;
constexpr int kBlocksPerSweep = 8;
constexpr int kUnrolledEights = kWideOperands ? 1 : 4;
constexpr int kRankingWarps = 4;
constexpr int kPrefetchBytes = 64;  // two for each thread cover a block's codes
constexpr int kShortlist = 2 * kWarpSize;
static_assert(kVectorsPerWarp == 32 && kMaxKeptBlocks <= kWarpSize, "a warp scores two MMA tiles, and ranks in lanes");

// A warp takes as many tiles of 16 keys as give it about 4 KB of loads in flight, so smaller formats need fewer warps.
constexpr int decode_tiles(CacheFormat format) { return kHeadBytes / head_code_bytes(format); }
constexpr int gemv_warps(CacheFormat format) { return kBlockTokens / 16 / decode_tiles(format); }
// Thread blocks for each SM. All must be resident at once, which holds dequantization to 80 registers.
constexpr int gemv_blocks_launched(CacheFormat format) { return ceil_div(5 * decode_tiles(format), 2); }
constexpr int gemv_blocks_fitting(CacheFormat format) {
  return format == CacheFormat::kBf16 ? 0 : 3 * decode_tiles(format);
}

// Decode is bound by reading the keys, so they go straight from memory to registers, and are the left operand.
template <CacheFormat kFormat>
__global__ void __launch_bounds__(gemv_warps(kFormat) * kWarpSize, gemv_blocks_fitting(kFormat))
    score_decode_kernel(SelectBlocksArgs args, Slab slab) {
  using Quarter = HeadQuarter<kFormat, Ptx>;
  constexpr int kTiles = decode_tiles(kFormat);
  constexpr int kGemvWarps = gemv_warps(kFormat);
  __shared__ float warp_scores[2][kGemvWarps][kHeadsPerMma];
  args.cache.format = kFormat;  // as a constant, which saves registers
  const int row = blockIdx.y;
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int blocks = scored_blocks(args.rule, args.rows.positions[row]);
  const int sequence = args.rows.sequences[row];
  const int first_head = blockIdx.z * kHeadsPerMma;
  int block = blockIdx.x;
  if (block >= blocks) return pdl_wait_in_first_block();
  // An earlier row of this step may still be completing the block, so its keys go no nearer than L2 before the wait.
  const std::byte* plane = args.cache.index_keys(sequence, block);
#pragma unroll
  for (int half = 0; half < 2; ++half) prefetch_to_l2(plane + (2 * threadIdx.x + half) * kPrefetchBytes);
  pdl_wait();

  const Bf16* query = args.index_queries.row(row) + min(first_head + g, args.cache.kv_heads - 1) * kHeadWidth;
  uint4 queries[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) queries[i] = reinterpret_cast<const uint4*>(query)[Quarter::place(t, i)];

  for (int buffer = 0; block < blocks; block += gridDim.x, buffer ^= 1) {
    Quarter keys[kTiles][2];
#pragma unroll
    for (int eight = 0; eight < 2 * kTiles; ++eight) {
      keys[eight / 2][eight % 2].load(plane, (warp_index() * 2 * kTiles + eight) * 8 + g, t);
    }
    if (block + gridDim.x < blocks) plane = args.cache.index_keys(sequence, block + gridDim.x);
    float lane_best[2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float scores[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const FourWords low = keys[tile][0].chunk(i);
        const FourWords high = keys[tile][1].chunk(i);
        mma(scores, {low.at[0], high.at[0], low.at[1], high.at[1]}, queries[i].x, queries[i].y);
        mma(scores, {low.at[2], high.at[2], low.at[3], high.at[3]}, queries[i].z, queries[i].w);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float best = fmaxf(scores[i], scores[i + 2]);
        lane_best[i] = tile == 0 ? best : fmaxf(lane_best[i], best);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float best = lane_best[i];
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        best = fmaxf(best, __shfl_xor_sync(kWholeWarp, best, distance));
      }
      if (g == 0) warp_scores[buffer][warp_index()][t * 2 + i] = best;
    }
    __syncthreads();
    const int head = first_head + threadIdx.x;
    if (threadIdx.x < kHeadsPerMma && head < args.cache.kv_heads) {
      float best = warp_scores[buffer][0][threadIdx.x];
#pragma unroll
      for (int warp = 1; warp < kGemvWarps; ++warp) best = fmaxf(best, warp_scores[buffer][warp][threadIdx.x]);
      slab.scores[static_cast<size_t>(row * args.cache.kv_heads + head) * slab.stride + block] = best;
    }
  }
}

// Prefill is bound by the tensor cores: 256 vectors stay in registers while a few blocks pass through.
template <CacheFormat kFormat>
__global__ void __launch_bounds__(kThreads, 2) score_prefill_kernel(SelectBlocksArgs args, Slab slab, int sequence) {
  extern __shared__ __align__(16) std::byte stages[];
  args.cache.format = kFormat;  // as a constant, which saves registers
  pdl_wait();
  const Sweep sweep(args, slab, kBlocksPerSweep);
  const int first_block = sweep.first_block;
  const int end_block = sweep.end_block;
  if (first_block >= end_block) return;

  const auto stage_of = [&](int block) { return shared_address(stages) + block % 2 * kStagedPlaneBytes; };
  Staging<kFormat, kBlockTokens, kThreads> staging;
  const auto start_keys = [&](int block) {
    staging.start(stage_of(block), args.cache.index_keys(sequence, block), 0, kBlockTokens, threadIdx.x);
    commit_copies();
  };
  start_keys(first_block);
  staging.finish(stage_of(first_block), threadIdx.x);

  const int own_vector = (blockIdx.x * kWarps + warp_index()) * kVectorsPerWarp + lane_index() / 4;
  const auto query_of = [&](int eight) { return sweep.query(args, slab, own_vector + eight * 8); };
  QueryTile queries[2];
  queries[0].load(query_of(0), query_of(1));
  queries[1].load(query_of(2), query_of(3));

  for (int block = first_block; block < end_block; ++block) {
    await_copies<0>();
    __syncthreads();
    if (block + 1 < end_block) start_keys(block + 1);
    float best[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll kUnrolledEights
    for (int eight = 0; eight < kBlockTokens / 8; ++eight) {
      float scores[2][4] = {};
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint4 keys = QueryTile::load_keys(stage_of(block), eight, quarter);
        queries[0].multiply(scores[0], quarter, keys);
        queries[1].multiply(scores[1], quarter, keys);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        best[i] = fmaxf(best[i], fmaxf(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sweep.store(slab, own_vector + i * 8, block, row_max(best[i]));
    if (block + 1 < end_block) staging.finish(stage_of(block + 1), threadIdx.x);
  }
}

// A warp's list of up to kShortlist ranking keys, in shared memory and in the order of their blocks.
class Shortlist {
 public:
  SLUICE_DEVICE explicit Shortlist(uint64_t* keys) : keys_(keys) {}

  // Appends the key of each lane that `offers` one. Those that do not fit are only counted.
  SLUICE_DEVICE void append(bool offers, uint64_t key) {
    const int place = take_places(offers, count_);
    if (offers && place < kShortlist) keys_[place] = key;
  }
  SLUICE_DEVICE bool is_whole() const { return count_ <= kShortlist; }

  // The key that has `rank` greater ones. Counting them is quicker than taking out the best in turn.
  SLUICE_DEVICE uint64_t at_rank(int rank) const {
    __syncwarp();
    const uint64_t low = own(0);
    const uint64_t high = own(1);
    int above_low = 0;
    int above_high = 0;
#pragma unroll 8
    for (int index = 0; index < min(count_, kShortlist); ++index) {
      above_low += keys_[index] > low;
      above_high += keys_[index] > high;
    }
    __syncwarp();
    return warp_best_key(above_low == rank ? low : above_high == rank ? high : 0);
  }

  SLUICE_DEVICE void write_blocks_from(uint64_t least, int32_t* blocks) const {
    int written = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int place = take_places(own(half) >= least, written);
      if (own(half) >= least) blocks[place] = ranked_index(own(half));
    }
  }

 private:
  SLUICE_DEVICE uint64_t own(int half) const {
    const int index = half * kWarpSize + lane_index();
    return index < count_ ? keys_[index] : 0;
  }

  static SLUICE_DEVICE int take_places(bool takes, int& taken) {
    const unsigned takers = __ballot_sync(kWholeWarp, takes);
    const int place = taken + __popc(takers & ((1U << lane_index()) - 1));
    taken += __popc(takers);
    return place;
  }

  uint64_t* keys_;
  int count_ = 0;
};

// A warp takes a vector. The last kept key of any list of blocks is a bound that all the kept keys reach. So the blocks
// that reach one bound are listed to find the next, until the list is whole.
__global__ void __launch_bounds__(kRankingWarps* kWarpSize) rank_blocks_kernel(SelectBlocksArgs args, Slab slab) {
  __shared__ uint64_t lists[kRankingWarps][kShortlist];
  const int vector = blockIdx.x * kRankingWarps + warp_index();
  if (vector >= slab.vectors) return;
  const SelectionRule rule = args.rule;
  const int lane = lane_index();
  const int own_block = args.rows.positions[slab.first_row + vector / args.cache.kv_heads] / kBlockTokens;
  int32_t* selection =
      args.selection + (static_cast<size_t>(slab.first_row) * args.cache.kv_heads + vector) * rule.kept;
  pdl_wait();
  if (own_block < rule.kept) {
    if (lane < rule.kept) selection[lane] = lane <= own_block ? lane : -1;
    return;
  }
  const float* scores = slab.scores + static_cast<size_t>(vector) * slab.stride;
  const auto key_of = [&](int block) -> uint64_t {
    return block > own_block ? 0 : ranking_key(rule.forces(block, own_block) ? INFINITY : scores[block], block);
  };
  uint64_t least = 1;
  if (own_block >= kShortlist) {
    uint64_t best = 0;
#pragma unroll 8
    for (int block = lane; block <= own_block; block += kWarpSize) best = Larger{}(best, key_of(block));
    Shortlist lanes_bests(lists[warp_index()]);
    lanes_bests.append(true, best);
    least = lanes_bests.at_rank(rule.kept - 1);
  }
  while (true) {
    Shortlist list(lists[warp_index()]);
    for (int first = lane; first - lane <= own_block; first += kShortlist) {
      const uint64_t keys[] = {key_of(first), key_of(first + kWarpSize)};
      for (const uint64_t key : keys) list.append(key >= least, key);
    }
    least = list.at_rank(rule.kept - 1);
    if (list.is_whole()) return list.write_blocks_from(least, selection);
  }
}

void rank_blocks(const Context& context, const SelectBlocksArgs& args, const Slab& slab) {
  launch(context, rank_blocks_kernel, {dim3(ceil_div(slab.vectors, kRankingWarps)), kRankingWarps * kWarpSize}, args,
         slab);
}

template <CacheFormat kFormat>
void select_for_decode(const Context& context, const SelectBlocksArgs& args) {
  const KvLayer& cache = args.cache;
  const Slab slab{0, args.rows.count * cache.kv_heads, reinterpret_cast<float*>(context.scratch), cache.max_blocks};
  const int resident = gemv_blocks_launched(kFormat) * context.multiprocessors;
  const int blocks_at_once = std::min(cache.max_blocks, ceil_div(resident, args.rows.count));
  const dim3 blocks(blocks_at_once, args.rows.count, ceil_div(cache.kv_heads, kHeadsPerMma));
  launch(context, score_decode_kernel<kFormat>, {blocks, gemv_warps(kFormat) * kWarpSize}, args, slab);
  rank_blocks(context, args, slab);
}

void select_for_run(const Context& context, const SelectBlocksArgs& args, const RowRun& run) {
  const int heads = args.cache.kv_heads;
  const int stride = ceil_div(run.first_position + run.rows, kBlockTokens);
  const int slab_rows = std::min<size_t>(run.rows, context.scratch_bytes / (sizeof(float) * heads * stride));
  for (int done = 0; done < run.rows; done += slab_rows) {
    const int rows = std::min(slab_rows, run.rows - done);
    const Slab slab{run.first_row + done, rows * heads, reinterpret_cast<float*>(context.scratch), stride};
    const int scored = scored_blocks(args.rule, run.first_position + done + rows - 1);
    if (scored > 0) context.score_prefill(context, args, slab, run.sequence, scored);
    rank_blocks(context, args, slab);
  }
}

}  // namespace

size_t select_blocks_scratch(const OpLimits& limits) {
  const size_t rows = std::max(limits.decode_rows, std::min(limits.prefill_rows, kSlabRows));
  return rows * limits.kv_heads * limits.max_blocks * sizeof(float);
}

void portable_score_prefill(const Context& context, const SelectBlocksArgs& args, const Slab& slab, int sequence,
                            int blocks) {
  const dim3 sweeps(ceil_div(slab.vectors, kVectorsPerSweep), ceil_div(blocks, kBlocksPerSweep));
  with_cache_format(args.cache.format, [&](auto format) {
    launch(context, score_prefill_kernel<decltype(format)::value>, {sweeps, kThreads, 2 * kStagedPlaneBytes}, args,
           slab, sequence);
  });
}

void select_blocks(const Context& context, const SelectBlocksArgs& args) {
  if (args.rows.kind == RowKind::kDecode) {
    with_cache_format(args.cache.format,
                      [&](auto format) { select_for_decode<decltype(format)::value>(context, args); });
  } else {
    for (const RowRun& run : args.rows.runs) select_for_run(context, args, run);
  }
}

}  // namespace sluice::ops::cuda
