// The routed experts as two matmuls of the linear operation. In prefill the picks are first sorted by expert, and each
// group of them is one block row of a GEMM.

#include <algorithm>

#include "ops/cuda/lora/low_rank.h"
#include "ops/cuda/matmul/input_grid.cuh"

namespace sluice::ops::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kPicksAtOnce = 8;  // that a thread loads together
static_assert(kMaxExperts <= kThreads, "one thread lays out each expert's groups");

struct Scratch {
  Scratch(BumpAllocator& allocator, int picks, int experts, int inner_width, size_t grid_values)
      : group_count(picks / kGemmRows + std::min(picks, experts)),
        groups(allocator.take<RowGroup>(group_count)),
        order(allocator.take<int32_t>(picks)),
        places(allocator.take<int32_t>(picks)),
        inner(allocator.take<Bf16>(static_cast<size_t>(picks) * inner_width)),
        on_grid(allocator.take<Bf16>(grid_values)) {}

  int group_count;  // the most that any routing can need
  RowGroup* groups;
  int32_t* order;
  int32_t* places;
  Bf16* inner;
  Bf16* on_grid;  // the input
};

// The order within an expert is left to the atomics: no row's result depends on its neighbours.
__global__ void __launch_bounds__(kThreads) group_picks_kernel(ExpertMlpArgs args, Scratch scratch) {
  __shared__ int cursors[kThreads];
  __shared__ int2 firsts[kThreads];  // of each expert, in `order` and in `places`; the second is -1 if it is not here
  const int picks = args.rows * args.picks_per_row;
  const int expert = threadIdx.x;
  cursors[expert] = 0;
  pdl_wait();
  for (int group = threadIdx.x; group < scratch.group_count; group += kThreads) scratch.groups[group] = {};
  __syncthreads();
#pragma unroll 8
  for (int pick = threadIdx.x; pick < picks; pick += kThreads) atomicAdd(&cursors[args.picks[pick]], 1);
  __syncthreads();

  const int count = cursors[expert];
  const int served = count > 0 && args.slots[expert] != nullptr ? count : 0;
  const int first = block_exclusive_sum(count);
  const int first_group = block_exclusive_sum(ceil_div(served, +kGemmRows));
  for (int done = 0; done < served; done += kGemmRows) {
    scratch.groups[first_group + done / kGemmRows] = {args.slots[expert], first + done, min(kGemmRows, count - done)};
  }
  firsts[expert] = {first, served > 0 ? first_group * kGemmRows : -1};
  cursors[expert] = 0;
  __syncthreads();
  for (int start = threadIdx.x; start < picks; start += kPicksAtOnce * kThreads) {
    int picked[kPicksAtOnce];
#pragma unroll
    for (int i = 0; i < kPicksAtOnce; ++i) picked[i] = args.picks[min(start + i * kThreads, picks - 1)];
#pragma unroll
    for (int i = 0; i < kPicksAtOnce; ++i) {
      const int pick = start + i * kThreads;
      if (pick >= picks) break;
      const int2 own = firsts[picked[i]];
      const int rank = atomicAdd(&cursors[picked[i]], 1);
      scratch.order[own.x + rank] = pick;
      scratch.places[pick] = own.y < 0 ? -1 : own.y + rank;
    }
  }
}

// A block rounds one row. `to` may be `from`.
__global__ void __launch_bounds__(kGridThreads)
    round_to_grid_kernel(View<const Bf16> from, Bf16* to, GroupedRows grouped) {
  pdl_wait();
  if (grouped.outputs_per_input == 1 && grouped.places[blockIdx.x] < 0) return;
  const InputGrid grid = fit_grid(from.row(blockIdx.x), from.width);
  for (int index = threadIdx.x; index < from.width / GridChunk::kValues; index += kGridThreads) {
    GridChunk chunk = reinterpret_cast<const GridChunk*>(from.row(blockIdx.x))[index];
    for (Bf16& value : chunk.values) value = grid.rounded(value);
    reinterpret_cast<GridChunk*>(to + static_cast<size_t>(blockIdx.x) * from.width)[index] = chunk;
  }
}

}  // namespace

void portable_gemm_on_grid(const Context& context, const LinearArgs& args, const GroupedRows& grouped, Bf16* spare) {
  launch(context, round_to_grid_kernel, {dim3(args.input.rows), kGridThreads}, args.input, spare, grouped);
  LinearArgs rounded = args;
  rounded.input.data = spare;
  context.gemm(context, rounded, grouped);
}

size_t grouped_experts_scratch(const OpLimits& limits) {
  return bytes_taken_by<Scratch>(std::max(limits.prefill_rows, limits.decode_rows) * limits.picks_per_row,
                                 limits.experts, limits.expert_width,
                                 static_cast<size_t>(limits.prefill_rows) * limits.hidden_width);
}

void grouped_experts(const Context& context, const ExpertMlpArgs& args, bool settled) {
  const ExpertShape& shape = args.shape;
  BumpAllocator allocator(context.scratch);
  const Scratch scratch(allocator, args.rows * args.picks_per_row, args.experts, shape.inner_width(),
                        shape.is_nvfp4() ? static_cast<size_t>(args.rows) * shape.hidden_width() : 0);
  GroupedRows grouped{.outputs_per_input = args.picks_per_row, .picks = args.picks, .slots = args.slots};
  if (args.kind == RowKind::kPrefill) {
    launch(context, group_picks_kernel, {1, kThreads}, args, scratch);
    grouped.groups = scratch.groups;
    grouped.group_count = scratch.group_count;
    grouped.order = scratch.order;
    grouped.places = scratch.places;
  } else {
    grouped.picks_settled = grouped.inputs_settled = settled;
  }
  GroupedRows down = grouped;
  down.matrix_offset = shape.down_offset();
  down.outputs_per_input = 1;
  down.picks_settled = true;
  down.inputs_settled = false;
  if (args.is_adapted()) {
    const auto multiply_stage = [&](const LinearArgs& stage, size_t offset) {
      const GroupedRows& rows = offset == 0 ? grouped : down;
      if (!shape.is_nvfp4()) return multiply(context, stage, rows);
      context.gemm_on_grid(context, stage, rows, offset == 0 ? scratch.on_grid : scratch.inner);
    };
    return run_adapted_experts(args, multiply_stage, [&](const ActivateArgs& sums) { activate(context, sums); });
  }
  if (!shape.is_nvfp4()) {
    return multiply_expert(context, gated_matmul(args, scratch.inner), grouped, down_matmul(args, scratch.inner), down);
  }
  context.gemm_on_grid(context, gated_matmul(args, scratch.inner), grouped, scratch.on_grid);
  context.gemm_on_grid(context, down_matmul(args, scratch.inner), down, scratch.inner);
}

}  // namespace sluice::ops::cuda
