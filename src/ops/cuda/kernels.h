#pragma once

// The CUDA back end. Prefill runs GEMMs on the tensor cores. Decode runs GEMVs, bound by memory, as one graph whose
// launches overlap (launch.cuh). Weights are dequantized in registers, from the one layout of ops/matrix.h.
//
// Portable kernels serve sm_80 and later, and the Context swaps in those of hopper/ on sm_90. All are compiled ahead of
// time, so a server needs no toolkit. Operations run one at a time, so those that need scratch share one buffer.

#include "base/bump_allocator.h"
#include "ops/arguments.h"
#include "ops/cuda/status.h"

namespace sluice::ops::cuda {

inline constexpr int kGemmRows = 128;

// Up to kGemmRows rows that meet the same matrix.
struct RowGroup {
  const std::byte* expert;
  int first;  // in GroupedRows::order
  int count;  // 0 for a group that is not used
};

// For a matmul in which each group of rows has its own matrix.
struct GroupedRows {
  const RowGroup* groups = nullptr;
  int group_count = 0;
  size_t matrix_offset = 0;         // within an expert
  const int32_t* order = nullptr;   // the output rows, group by group
  const int32_t* places = nullptr;  // of each output row: its group * kGemmRows + its place there, or -1 in no group
  int outputs_per_input = 1;        // output row r reads input row r / outputs_per_input
  // Output row r meets the expert in slots[picks[r]]. Decode has these in place of groups.
  const int32_t* picks = nullptr;
  const std::byte* const* slots = nullptr;
  bool picks_settled = false;   // they and the slots are two or more kernels old
  bool inputs_settled = false;  // and so are the inputs
  bool beside = false;          // it need not wait for the previous matmul. overlap.h derives all three flags
};

struct Context;

// The linear operation for prefill. With groups, args.out.rows and args.weights.data are not used.
using Gemm = void(const Context& context, const LinearArgs& args, const GroupedRows& grouped);
Gemm portable_gemm;
Gemm hopper_gemm;
size_t hopper_gemm_scratch(const OpLimits& limits);

// The same for NVFP4 experts, whose inputs are first rounded to their InputGrid. `spare` has room for the inputs, and
// may be where they are.
using GemmOnGrid = void(const Context& context, const LinearArgs& args, const GroupedRows& grouped, Bf16* spare);
GemmOnGrid portable_gemm_on_grid;
GemmOnGrid hopper_gemm_on_grid;

// Some neighbouring rows. A vector is one head's index query in one of them.
struct Slab {
  int first_row;
  int vectors;
  float* scores;  // [vectors][stride]
  int stride;
};

// Scores a prefill slab against the first `blocks` blocks of its sequence.
using ScorePrefill = void(const Context& context, const SelectBlocksArgs& args, const Slab& slab, int sequence,
                          int blocks);
ScorePrefill portable_score_prefill;
ScorePrefill hopper_score_prefill;

using AttendPrefill = void(const Context& context, const AttentionArgs& args);
AttendPrefill portable_attention;
AttendPrefill hopper_attention;
size_t attention_prefill_scratch(const OpLimits& limits);

struct Context {
  CudaStream* stream = nullptr;
  int multiprocessors = 0;
  bool overlap_launches = false;  // PDL, from sm_90 on
  Gemm* gemm = portable_gemm;
  GemmOnGrid* gemm_on_grid = portable_gemm_on_grid;
  ScorePrefill* score_prefill = portable_score_prefill;
  AttendPrefill* attend_prefill = portable_attention;
  OpLimits limits;
  std::byte* scratch = nullptr;
  size_t scratch_bytes = 0;
  std::byte* gemm_scratch = nullptr;  // apart, because other operations call the GEMM
  std::byte* rotation_scratch = nullptr;
};

// The virtual architecture, such as 90, of the code that this GPU will run, or 0 if the build has none for it.
int compiled_architecture();

void gather(const Context& context, const GatherArgs& args);
void add_norm(const Context& context, const AddNormArgs& args);
void prepare_heads(const Context& context, const PrepareHeadsArgs& args);
void route(const Context& context, const RouteArgs& args);
void add_parts(const Context& context, const AddPartsArgs& args);
void copy_rows(const Context& context, const CopyRowsArgs& args);
// It is ordered as a copy is, and overlaps neither the kernel before it nor the next. Either side may be the host's.
void copy_words(CudaStream& stream, uint32_t* to, const uint32_t* from, int count);

size_t rotation_scratch(const OpLimits& limits);
// Any matmul with weights. It calls the GEMM, gemv() or picked_gemv().
void multiply(const Context& context, const LinearArgs& args, const GroupedRows& grouped);
// An expert's two matmuls. The first one's output may be fused away, and never stored.
void multiply_expert(const Context& context, const LinearArgs& gated, const GroupedRows& gated_rows,
                     const LinearArgs& down, const GroupedRows& down_rows);
void gemv(const Context& context, const LinearArgs& args, bool beside);
void picked_gemv(const Context& context, const LinearArgs& args, const GroupedRows& grouped);

size_t select_blocks_scratch(const OpLimits& limits);
void select_blocks(const Context& context, const SelectBlocksArgs& args);

size_t attention_decode_scratch(const OpLimits& limits);
void attention_decode(const Context& context, const AttentionArgs& args);

size_t grouped_experts_scratch(const OpLimits& limits);
void grouped_experts(const Context& context, const ExpertMlpArgs& args, bool settled);

size_t expert_gemv_scratch(const OpLimits& limits);
void expert_gemv(const Context& context, const ExpertMlpArgs& args, bool settled);

size_t batched_expert_gemv_scratch(const OpLimits& limits);
bool suits_batched_expert_gemv(const ExpertMlpArgs& args);
void batched_expert_gemv(const Context& context, ExpertMlpArgs args);

void post_picks(const Context& context, const MissReportArgs& args, bool input_settled);
void receive_plan(const Context& context, const MissReportArgs& args);
void collect_picks(const Context& context, const MissReportArgs& args);

void read_memory(const Context& context, std::span<const std::byte> memory);
double portable_multiply_registers(const Context& context);
double hopper_multiply_registers(const Context& context);

size_t sample_scratch(const OpLimits& limits);
void sample(const Context& context, const SampleArgs& args);

}  // namespace sluice::ops::cuda
