// Hopper's sparse attention for prompt rows, block by block.
//
// Rows choose different blocks, so going row by row fetches 64 KB for every choice and can fill only a quarter of a
// warpgroup's product. Here the choices are sorted by block, and one fetch serves up to 32 of them, four to a product.
// Each choice gets a softmax of its own, and a second kernel merges a row's in ascending order. What a choice gives
// depends on its row and block alone, so the order within a block can be left to atomics.

#include <cuda_fp16.h>

#include <algorithm>

#include "ops/cuda/hopper/head_products.cuh"
#include "ops/cuda/reduce.cuh"
#include "ops/cuda/softmax_tile.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpgroupWarps = 4;
constexpr int kChoicesPerItem = kWarpSize;
constexpr int kQueryBytes = kQueriesPerKvHead * kHeadBytes;
constexpr int kSharedBytes = 2 * kStagedPlaneBytes + kWarps * kQueryBytes + kStagedAlignment;
constexpr int kSortThreads = 256;
constexpr int kPlanThreads = 1024;
constexpr int kMergeWarps = 4;
constexpr int kMostChoices = 1 << 16;  // at once, which takes 272 MiB
constexpr int kUsualKeptBlocks = 16;

// One choice's softmax, in the order in which a warp holds it. These make up most of the operation's traffic, so the
// sums are fp16, scaled by a power of two: eight times finer than the bf16 that they end as.
struct Partial {
  struct alignas(16) Head {
    float largest;
    float total;
    float unit;  // of its sums
    float padding;
  };
  uint4 sums[8][kWarpSize];
  Head heads[kQueriesPerKvHead];
};

// Some of the choices of one block.
struct alignas(16) Item {
  int kv_head;
  int block;
  int first;  // in `order`
  int count;
};

// The work of one launch. A unit is kv_head * run.rows + row, a choice is (unit - first_unit) * kept + its place in the
// row's list, and a bucket is kv_head * blocks + block.
struct Slice {
  Slice(Cutter& cutter, int buckets, int choices)
      : bucket_count(buckets),
        most_items(choices / kChoicesPerItem + std::min(buckets, choices)),
        buckets(cutter.take<int>(buckets)),
        item_count(cutter.take<int>(1)),
        items(cutter.take<Item>(most_items)),
        ranks(cutter.take<int>(choices)),
        order(cutter.take<int>(choices)),
        partials(cutter.take<Partial>(choices)) {}

  int bucket_count;
  int most_items;
  int* buckets;  // how many choices each has, and then where they start
  int* item_count;
  Item* items;
  int* ranks;  // of each choice within its bucket
  int* order;
  Partial* partials;

  RowRun run;
  int blocks = 0;
  int first_unit = 0;
  int units = 0;
};

__device__ __forceinline__ BlockList list_of(const AttentionArgs& args, const Slice& slice, int unit) {
  const int row = unit % slice.run.rows;
  return {args, slice.run.first_row + row, unit / slice.run.rows, slice.run.first_position + row};
}

__global__ void __launch_bounds__(kSortThreads) clear_kernel(Slice slice) {
  await_inputs();
  const int bucket = blockIdx.x * kSortThreads + threadIdx.x;
  if (bucket < slice.bucket_count) slice.buckets[bucket] = 0;
}

template <bool kPlaces>
__global__ void __launch_bounds__(kSortThreads) sort_kernel(AttentionArgs args, Slice slice) {
  await_inputs();
  const int choice = blockIdx.x * kSortThreads + threadIdx.x;
  if (choice >= slice.units * args.kept_blocks) return;
  const int unit = slice.first_unit + choice / args.kept_blocks;
  const BlockList list = list_of(args, slice, unit);
  if (choice % args.kept_blocks >= list.size()) return;
  int& bucket = slice.buckets[unit / slice.run.rows * slice.blocks + list[choice % args.kept_blocks]];
  if constexpr (kPlaces) {
    slice.order[bucket + slice.ranks[choice]] = choice;
  } else {
    slice.ranks[choice] = atomicAdd(&bucket, 1);
  }
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(Slice slice) {
  await_inputs();
  int choices = 0;
  int items = 0;
  for (int bucket = threadIdx.x; bucket < slice.bucket_count; bucket += kPlanThreads) {
    choices += slice.buckets[bucket];
    items += ceil_div(slice.buckets[bucket], +kChoicesPerItem);
  }
  int next_choice = block_exclusive_sum(choices);
  int next_item = block_exclusive_sum(items);
  for (int bucket = threadIdx.x; bucket < slice.bucket_count; bucket += kPlanThreads) {
    const int count = slice.buckets[bucket];
    slice.buckets[bucket] = next_choice;
    for (int done = 0; done < count; done += kChoicesPerItem) {
      slice.items[next_item++] = {bucket / slice.blocks, bucket % slice.blocks, next_choice + done,
                                  min(kChoicesPerItem, count - done)};
    }
    next_choice += count;
  }
  if (threadIdx.x == kPlanThreads - 1) *slice.item_count = next_item;
}

// Turns scores into bf16 weights, relative to each head's largest.
__device__ __forceinline__ void weigh(BlockSums& scores, int visible, MmaLeft (&weights)[kHeadSteps],
                                      Partial::Head (&heads)[2]) {
  if (visible < kBlockTokens) hide_from<kBlockTokens>(visible, scores);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float largest = largest_in_row(scores, half) * kScoreScale;
    float total = 0;
#pragma unroll
    for (int eight = 0; eight < kBlockTokens / 8; ++eight) {
      const float low = fast_exp2(fmaf(scores[eight][half * 2], kScoreScale, -largest));
      const float high = fast_exp2(fmaf(scores[eight][half * 2 + 1], kScoreScale, -largest));
      total += low + high;
      weights[eight / 2].pairs[eight % 2 * 2 + half] = pack_bf16(low, high);
    }
    heads[half].largest = largest;
    heads[half].total = row_sum(total);
  }
}

__device__ __forceinline__ void store_partial(const BlockSums& sums, Partial::Head (&heads)[2], Partial& partial) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // The largest magnitude goes to [2^14, 2^15).
    const float largest = largest_in_row(sums, half, [](float sum) { return fabsf(sum); });
    const uint32_t exponent = max(__float_as_uint(largest) >> 23 & 0xFF, 16U);
    const float factor = __uint_as_float((268 - exponent) << 23);
    heads[half].unit = __uint_as_float((exponent - 14) << 23);
    if (lane_index() % 4 == 0) partial.heads[half * 8 + lane_index() / 4] = heads[half];
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float (&own)[4] = sums[part * 4 + i];
        const __half2 pair = __floats2half2_rn(own[half * 2] * factor, own[half * 2 + 1] * factor);
        memcpy(&words[i], &pair, sizeof pair);
      }
      partial.sums[half * 4 + part][lane_index()] = {words[0], words[1], words[2], words[3]};
    }
  }
}

// Warp w takes the item's choices w, w + 8, ... One that is past the end repeats the last, and stores nothing.
template <CacheFormat kFormat>
__global__ void __launch_bounds__(kThreads, 2) attend_kernel(AttentionArgs args, Slice slice) {
  extern __shared__ std::byte shared[];
  args.cache.format = kFormat;  // as a constant, which saves registers
  await_inputs();
  if (blockIdx.x >= *slice.item_count) return;
  const Item item = slice.items[blockIdx.x];
  const RowRun& run = slice.run;
  const int first_visible = run.first_position + 1 - item.block * kBlockTokens;  // by the run's first row
  const uint32_t keys = align_staged(shared);
  const uint32_t values = keys + kStagedPlaneBytes;
  const uint32_t queries = values + kStagedPlaneBytes + warp_index() * kQueryBytes;

  const int lane_choice = slice.order[item.first + min(lane_index(), item.count - 1)];
  const int lane_row = slice.first_unit + lane_choice / args.kept_blocks - item.kv_head * run.rows;
  const auto start_queries = [&](int index) {
    const size_t row = run.first_row + __shfl_sync(kWholeWarp, lane_row, index);
    const Bf16* heads = args.queries + row * args.query_stride + item.kv_head * kQueriesPerKvHead * kHeadWidth;
    Staging<CacheFormat::kBf16, kQueriesPerKvHead, kWarpSize>().start(
        queries, reinterpret_cast<const std::byte*>(heads), 0, kQueriesPerKvHead, lane_index());
    commit_copies();
  };
  {
    Staging<kFormat, kBlockTokens, kThreads> staged_keys;
    Staging<kFormat, kBlockTokens, kThreads> staged_values;
    const int written = first_visible + run.rows - 1;
    staged_keys.start(keys, args.cache.keys(run.sequence, item.block, item.kv_head), 0, written, threadIdx.x);
    staged_values.start(values, args.cache.values(run.sequence, item.block, item.kv_head), 0, written, threadIdx.x);
    start_queries(warp_index());
    staged_keys.finish(keys, threadIdx.x);
    staged_values.finish(values, threadIdx.x);
  }
  await_copies<0>();
  publish_staged();
  __syncthreads();

#pragma unroll 1
  for (int index = warp_index(); index / kWarpgroupWarps * kWarpgroupWarps < item.count; index += kWarps) {
    await_copies<0>();
    __syncwarp();
    MmaLeft left[kHeadSteps];
#pragma unroll
    for (int step = 0; step < kHeadSteps; ++step) {
      const uint4 words = load_matrices(staged_chunk(queries, lane_index() % 16, step * 2 + lane_index() / 16));
      left[step] = {words.x, words.y, words.z, words.w};
    }
    __syncwarp();
    if (index + kWarps < item.count) start_queries(index + kWarps);

    BlockSums sums;
    Partial::Head heads[2] = {};
    multiply_staged<false>(left, keys, sums);
    weigh(sums, first_visible + __shfl_sync(kWholeWarp, lane_row, index), left, heads);
    multiply_staged<true>(left, values, sums);
    if (index < item.count) store_partial(sums, heads, slice.partials[__shfl_sync(kWholeWarp, lane_choice, index)]);
  }
}

// A warp takes eight of a unit's heads.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize) merge_kernel(AttentionArgs args, Slice slice) {
  await_inputs();
  const int own_unit = (blockIdx.x * kMergeWarps + warp_index()) / 2;
  if (own_unit >= slice.units) return;
  const int half = warp_index() % 2;
  const int head = half * 8 + lane_index() / 4;
  const int unit = slice.first_unit + own_unit;
  const int count = list_of(args, slice, unit).size();
  const Partial* partials = slice.partials + own_unit * args.kept_blocks;

  float largest = -INFINITY;
  for (int i = lane_index() % 4; i < count; i += 4) largest = fmaxf(largest, partials[i].heads[head].largest);
  largest = row_max(largest);

  float total = 0;
  float2 sums[16] = {};
#pragma unroll 2
  for (int i = 0; i < count; ++i) {
    const Partial::Head own = partials[i].heads[head];
    const float weight = fast_exp2(own.largest - largest);
    total = fmaf(weight, own.total, total);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 words = __ldcs(&partials[i].sums[half * 4 + part][lane_index()]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t word = word_of(words, j);
        __half2 pair;
        memcpy(&pair, &word, sizeof pair);
        float2& sum = sums[part * 4 + j];
        sum = {fmaf(weight * own.unit, __low2float(pair), sum.x), fmaf(weight * own.unit, __high2float(pair), sum.y)};
      }
    }
  }
  const size_t row = slice.run.first_row + unit % slice.run.rows;
  const size_t out_head = (row * args.cache.kv_heads + unit / slice.run.rows) * kQueriesPerKvHead + head;
  auto* out = reinterpret_cast<uint32_t*>(args.out + out_head * kHeadWidth) + lane_index() % 4;
  const float factor = 1.0F / total;
#pragma unroll
  for (int eight = 0; eight < 16; ++eight) out[eight * 4] = pack_bf16(sums[eight].x * factor, sums[eight].y * factor);
}

void attend_slice(const Context& context, const AttentionArgs& args, const Slice& slice) {
  const LaunchShape each_choice{dim3(ceil_div(slice.units * args.kept_blocks, kSortThreads)), kSortThreads};
  launch(context, clear_kernel, {dim3(ceil_div(slice.bucket_count, kSortThreads)), kSortThreads}, slice);
  launch(context, sort_kernel<false>, each_choice, args, slice);
  launch(context, plan_kernel, {1, kPlanThreads}, slice);
  launch(context, sort_kernel<true>, each_choice, args, slice);
  with_cache_format(args.cache.format, [&](auto format) {
    launch(context, attend_kernel<decltype(format)::value>, {dim3(slice.most_items), kThreads, kSharedBytes}, args,
           slice);
  });
  launch(context, merge_kernel, {dim3(ceil_div(2 * slice.units, kMergeWarps)), kMergeWarps * kWarpSize}, args, slice);
}

int most_choices(const OpLimits& limits) {
  return std::clamp(limits.prompt_rows * limits.kv_heads * kUsualKeptBlocks, kMaxKeptBlocks, kMostChoices);
}

}  // namespace

size_t hopper_attention_scratch(const OpLimits& limits) {
  Cutter cutter;
  Slice(cutter, limits.kv_heads * limits.max_blocks, most_choices(limits));
  return cutter.used();
}

void hopper_attention(const Context& context, const AttentionArgs& args) {
  // Where every row takes every block, neighbours already share all that they fetch.
  if (args.selection == nullptr) return portable_attention(context, args);
  const int most_units = most_choices(context.limits) / args.kept_blocks;
  for (const RowRun& run : args.rows.runs) {
    const int blocks = ceil_div(run.first_position + run.rows, kBlockTokens);
    for (int first = 0; first < run.rows * args.cache.kv_heads; first += most_units) {
      const int units = std::min(most_units, run.rows * args.cache.kv_heads - first);
      Cutter cutter(context.scratch);
      Slice slice(cutter, args.cache.kv_heads * blocks, units * args.kept_blocks);
      slice.run = run;
      slice.blocks = blocks;
      slice.first_unit = first;
      slice.units = units;
      attend_slice(context, args, slice);
    }
  }
}

}  // namespace sluice::cuda
