#pragma once

// What the experts' integer GEMVs share.

#include "ops/cuda/matmul/weight_tile.cuh"

namespace sluice::ops::cuda {

inline constexpr int kQuantizeThreads = 256;

// The body of a kernel that calls store(value, index, the 16 lanes of its block) for `count` inputs, with a thread for
// each. `settled` is OverlapTracker::begin_experts()'s.
template <typename Store>
SLUICE_DEVICE void quantize_inputs(const ExpertMlpArgs& args, int count, bool settled, Store store) {
  const int index = blockIdx.x * kQuantizeThreads + threadIdx.x;
  const bool beside = settled && args.part == ExpertPart::kWhole;
  bool wanted = index < count;
  if (!settled) {
    pdl_wait();
  } else if (!beside) {
    // In most layers no miss is shared with the CPU, and there is nothing to quantize.
    pdl_release();
    wanted = wanted && read_slot(args.slots, __ldcg(args.picks + index / args.shape.inner_width())) != nullptr;
    pdl_wait_only();
  }
  if (wanted) store(Bf16{__ldcg(&args.input[index].bits)}, index, lane_index() < 16 ? 0x0000FFFFU : 0xFFFF0000U);
  if (beside) pdl_publish();
}

inline LaunchShape quantize_shape(int count) { return {dim3(ceil_div(count, kQuantizeThreads)), kQuantizeThreads}; }

// What a block computes: some strips of one expert, for up to kPicks of its picks.
template <int kPicks>
struct PickGroup {
  const std::byte* slot;
  bool divided;  // it is a DividedExpert's first strips
  int picks[kPicks];
  int count;  // 0 if there is nothing to do, or an earlier pick's block does it

  // Without indexing, which would move the array out of the registers.
  SLUICE_DEVICE int pick(int member) const {
    int found = picks[0];
#pragma unroll
    for (int i = 1; i < kPicks; ++i) found = i == member ? picks[i] : found;
    return found;
  }
};

// The picks and slots are at least two kernels old, so this may come before the PDL wait. Weights cannot load until it
// returns, so its own loads go out together.
template <int kPicks>
SLUICE_DEVICE PickGroup<kPicks> find_picks(const ExpertMlpArgs& args) {
  constexpr int kAtOnce = 4;
  const int own = blockIdx.y;
  const int total = kPicks > 1 ? args.rows * args.picks_per_row : 0;
  int experts[kAtOnce];
  const auto load_picks = [&](int first) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pick = first + i * kWarpSize + lane_index();
      experts[i] = pick < total ? __ldcg(args.picks + pick) : -1;
    }
  };
  load_picks(0);
  const int expert = __ldcg(args.picks + own);
  PickGroup<kPicks> group{read_slot(args.slots, expert), false, {own}, 1};
  int earlier = 0;
  for (int first = 0; first < total; load_picks(first += kAtOnce * kWarpSize)) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int pick = first + i * kWarpSize + lane_index();
      earlier += experts[i] == expert && pick < own;
      unsigned later = __ballot_sync(kWholeWarp, experts[i] == expert && pick > own);
#pragma unroll
      for (int member = 1; member < kPicks; ++member) {
        if (member != group.count || later == 0) continue;
        group.picks[member] = pick - lane_index() + __ffs(later) - 1;
        later &= later - 1;
        ++group.count;
      }
    }
  }
  if (kPicks > 1 && __reduce_add_sync(kWholeWarp, earlier) % kPicks != 0) group.count = 0;
  return group;
}

// For a grid with the picks along y, which may also compute a part of a miss.
template <int kPicks>
SLUICE_DEVICE PickGroup<kPicks> find_group(const ExpertMlpArgs& args, bool gated) {
  const int expert = __ldcg(args.picks + blockIdx.y);
  PickGroup<kPicks> group = find_picks<kPicks>(args);
  if (group.slot == nullptr && gated && args.divided != nullptr) {
    const std::byte* weights = read_slot(&args.divided->weights, 0);
    const DividedExpert divided{weights, __ldcg(&args.divided->expert), __ldcg(&args.divided->columns)};
    group.divided = static_cast<int>(blockIdx.x) * kDividedColumns < divided.columns_of(expert);
    if (group.divided) group.slot = weights;
  }
  if (group.slot != nullptr && args.part == ExpertPart::kDown && args.divided != nullptr) {
    const DividedExpert divided{nullptr, __ldcg(&args.divided->expert), 0, __ldcg(&args.divided->first_skipped),
                                __ldcg(&args.divided->end_skipped)};
    if (divided.skips(expert, static_cast<int>(blockIdx.x) * kDividedRows)) group.slot = nullptr;
  }
  if (group.slot == nullptr) group.count = 0;
  return group;
}

template <int kPicks>
using Accumulators = float[kPicks][kWarpSize][kExpertAccumulators + 1];  // in shared memory

// Step 4 of ops/expert_mlp.h, by a block of four warps. Lane 4g + t of warp w gives accumulator 4w + t of weight rows
// g, g + 8, g + 16 and g + 24, for each pick. Lane r of warp p then finds those of row r and pick p in the result.
template <int kPicks>
SLUICE_DEVICE const float* exchange_accumulators(const float (&sums)[kPicks][4], Accumulators<kPicks>& accumulators) {
  const int lane = lane_index();
#pragma unroll
  for (int member = 0; member < kPicks; ++member) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      accumulators[member][row * kHalfStripRows + lane / 4][warp_index() * 4 + lane % 4] = sums[member][row];
    }
  }
  __syncthreads();
  return accumulators[warp_index() % kPicks][lane];
}

SLUICE_DEVICE float fold_accumulators(const float* accumulators) {
  float folded[kExpertAccumulators];
#pragma unroll
  for (int i = 0; i < kExpertAccumulators; ++i) folded[i] = accumulators[i];
#pragma unroll
  for (int half = kExpertAccumulators / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < kExpertAccumulators / 2; ++i) {
      if (i < half) folded[i] += folded[i + half];
    }
  }
  return folded[0];
}

}  // namespace sluice::ops::cuda
