// The routed experts as two matmuls of the linear operation. In prefill the picks are first sorted by expert, and each
// group of them is one block row of a GEMM.

#include <algorithm>

#include "ops/cuda/lora/low_rank.h"
#include "ops/cuda/reduce.cuh"
#include "ops/tensor_core.h"

namespace sluice::ops::cuda {
namespace {

constexpr int kThreads = 1024;
static_assert(kMaxExperts <= kThreads, "one thread lays out each expert's groups");

struct Scratch {
  Scratch(BumpAllocator& allocator, int picks, int experts, int inner_width, size_t grid_values)
      : group_count(picks / kGemmRows + std::min(picks, experts)),
        groups(allocator.take<RowGroup>(group_count)),
        order(allocator.take<int32_t>(picks)),
        inner(allocator.take<Bf16>(static_cast<size_t>(picks) * inner_width)),
        on_grid(allocator.take<Bf16>(grid_values)) {}

  int group_count;  // the most that any routing can need
  RowGroup* groups;
  int32_t* order;
  Bf16* inner;
  Bf16* on_grid;  // the input
};

// The order within an expert is left to the atomics: no row's result depends on its neighbours.
__global__ void __launch_bounds__(kThreads) group_picks_kernel(ExpertMlpArgs args, Scratch scratch) {
  __shared__ int cursors[kThreads];
  const int picks = args.rows * args.picks_per_row;
  const int expert = threadIdx.x;
  cursors[expert] = 0;
  pdl_wait();
  for (int group = threadIdx.x; group < scratch.group_count; group += kThreads) scratch.groups[group] = {};
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += kThreads) atomicAdd(&cursors[args.picks[pick]], 1);
  __syncthreads();

  const int count = cursors[expert];
  const int first = block_exclusive_sum(count);
  const int served = count > 0 && args.slots[expert] != nullptr ? count : 0;
  RowGroup* groups = scratch.groups + block_exclusive_sum(ceil_div(served, +kGemmRows));
  for (int done = 0; done < served; done += kGemmRows) {
    *groups++ = {args.slots[expert], first + done, min(kGemmRows, count - done)};
  }
  cursors[expert] = first;
  __syncthreads();
  for (int pick = threadIdx.x; pick < picks; pick += kThreads) {
    scratch.order[atomicAdd(&cursors[args.picks[pick]], 1)] = pick;
  }
}

constexpr int kGridThreads = 128;
constexpr int kGridChunkValues = sizeof(uint4) / sizeof(Bf16);

// A block rounds one row to its InputGrid. `to` may be `from`. The row is read three times, and stays in L1 meanwhile.
__global__ void __launch_bounds__(kGridThreads)
    round_to_grid_kernel(View<const Bf16> from, Bf16* to, GroupedRows grouped) {
  struct alignas(16) Chunk {
    Bf16 values[kGridChunkValues];
  };
  const auto for_each_chunk = [&](auto use) {
    for (int index = threadIdx.x; index < from.width / kGridChunkValues; index += kGridThreads) {
      use(index, reinterpret_cast<const Chunk*>(from.row(blockIdx.x))[index]);
    }
  };
  pdl_wait();
  if (grouped.outputs_per_input == 1 && grouped.slots[grouped.picks[blockIdx.x]] == nullptr) return;
  uint32_t largest = 0;
  for_each_chunk([&](int /*index*/, Chunk chunk) {
    for (const Bf16 value : chunk.values) largest = max(largest, value.bits & 0x7FFFU);
  });
  InputGrid grid(block_reduce(largest, Larger{}));
  uint64_t squares = 0;
  for_each_chunk([&](int /*index*/, Chunk chunk) {
    for (const Bf16 value : chunk.values) squares += static_cast<uint32_t>(grid.integer(value) * grid.integer(value));
  });
  grid.fit(block_reduce(squares, Add{}), from.width);
  for_each_chunk([&](int index, Chunk chunk) {
    for (Bf16& value : chunk.values) value = grid.rounded(value);
    reinterpret_cast<Chunk*>(to + static_cast<size_t>(blockIdx.x) * from.width)[index] = chunk;
  });
}

void multiply_on_grid(const Context& context, LinearArgs args, const GroupedRows& grouped, Bf16* on_grid) {
  launch(context, round_to_grid_kernel, {dim3(args.input.rows), kGridThreads}, args.input, on_grid, grouped);
  args.input.data = on_grid;
  multiply(context, args, grouped);
}

}  // namespace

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
      multiply_on_grid(context, stage, rows, offset == 0 ? scratch.on_grid : scratch.inner);
    };
    return run_adapted_experts(args, multiply_stage, [&](const ActivateArgs& sums) { activate(context, sums); });
  }
  if (!shape.is_nvfp4()) {
    return multiply_expert(context, gated_matmul(args, scratch.inner), grouped, down_matmul(args, scratch.inner), down);
  }
  multiply_on_grid(context, gated_matmul(args, scratch.inner), grouped, scratch.on_grid);
  multiply_on_grid(context, down_matmul(args, scratch.inner), down, scratch.inner);
}

}  // namespace sluice::ops::cuda
