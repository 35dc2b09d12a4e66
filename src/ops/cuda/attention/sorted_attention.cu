// The counting sort of choices by KV block that comes before sorted_attention.cuh, and the merge that comes after it.

#include "ops/cuda/attention/sorted_attention.cuh"
#include "ops/cuda/reduce.cuh"

namespace sluice::ops::cuda {
namespace sorted {
namespace {

constexpr int kSortThreads = 256;
constexpr int kPlanThreads = 1024;
constexpr int kMergeWarps = 4;
// A slice's partials take 272 MiB. Each slice has the cost of starting and draining its kernels, so a long chunk, which
// has that much more scratch for its experts, gets longer ones.
constexpr int kSliceChoices = 1 << 16;
constexpr int kSliceChoicesPerRow = 8;
constexpr int kUsualKeptBlocks = 16;

SLUICE_DEVICE BlockList list_of(const AttentionArgs& args, const Slice& slice, int unit) {
  const int row = unit % slice.run.rows;
  return {args, slice.run.first_row + row, unit / slice.run.rows, slice.run.first_position + row};
}

__global__ void __launch_bounds__(kSortThreads) clear_kernel(Slice slice) {
  pdl_wait();
  const int bucket = blockIdx.x * kSortThreads + threadIdx.x;
  if (bucket < slice.bucket_count) slice.buckets[bucket] = 0;
}

// The first pass counts the choices of each bucket, and the second places them.
template <bool kPlaces>
__global__ void __launch_bounds__(kSortThreads) sort_kernel(AttentionArgs args, Slice slice) {
  pdl_wait();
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
  pdl_wait();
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

// A warp takes eight of a unit's heads.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize) merge_kernel(AttentionArgs args, Slice slice) {
  pdl_wait();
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

void attend_slice(const Context& context, const AttentionArgs& args, const Slice& slice, AttendItems* attend) {
  const LaunchShape each_choice{dim3(ceil_div(slice.units * args.kept_blocks, kSortThreads)), kSortThreads};
  launch(context, clear_kernel, {dim3(ceil_div(slice.bucket_count, kSortThreads)), kSortThreads}, slice);
  launch(context, sort_kernel<false>, each_choice, args, slice);
  launch(context, plan_kernel, {1, kPlanThreads}, slice);
  launch(context, sort_kernel<true>, each_choice, args, slice);
  attend(context, args, slice);
  launch(context, merge_kernel, {dim3(ceil_div(2 * slice.units, kMergeWarps)), kMergeWarps * kWarpSize}, args, slice);
}

int most_choices(const OpLimits& limits) {
  return std::clamp(limits.prefill_rows * limits.kv_heads * kUsualKeptBlocks, kMaxKeptBlocks,
                    std::max(kSliceChoices, limits.prefill_rows * kSliceChoicesPerRow));
}

}  // namespace

void attend_run(const Context& context, const AttentionArgs& args, const RowRun& run, AttendItems* attend) {
  const int most_units = most_choices(context.limits) / args.kept_blocks;
  const int blocks = ceil_div(run.first_position + run.rows, kBlockTokens);
  for (int first = 0; first < run.rows * args.cache.kv_heads; first += most_units) {
    const int units = std::min(most_units, run.rows * args.cache.kv_heads - first);
    BumpAllocator allocator(context.scratch);
    Slice slice(allocator, args.cache.kv_heads * blocks, units * args.kept_blocks);
    slice.run = run;
    slice.blocks = blocks;
    slice.first_unit = first;
    slice.units = units;
    attend_slice(context, args, slice, attend);
  }
}

}  // namespace sorted

size_t attention_prefill_scratch(const OpLimits& limits) {
  return bytes_taken_by<sorted::Slice>(limits.kv_heads * limits.max_blocks, sorted::most_choices(limits));
}

}  // namespace sluice::ops::cuda
