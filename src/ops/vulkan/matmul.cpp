// The linear operation and the routed experts, which is the same matmul with a matrix for each pick.

#include <algorithm>

#include "base/fail.h"
#include "ops/split_bf16.h"
#include "ops/vulkan/low_rank.h"
#include "ops/vulkan/operations.h"

namespace sluice::ops::vulkan {
namespace {

static_assert(shader::kBf16Output == static_cast<int>(LinearOutput::kBf16) &&
              shader::kFloatOutput == static_cast<int>(LinearOutput::kFloat) &&
              shader::kSwigluOutput == static_cast<int>(LinearOutput::kSwiglu));
static_assert(shader::kSplitNibblesOffset == split::kNibblesOffset &&
              shader::kSplitBasesOffset == split::kBasesOffset && shader::kSplitTileBytes == split::kTileBytes &&
              shader::kSplitUpperBitsBytes == split::kUpperBitsBytes);

constexpr int kIntegerGemvThreads = 8 * kExpertAccumulators;
constexpr int kSharedBytesForTwoGroups = 48 * 1024;  // of columns, in a step of matrix_gemm

int shader_format(WeightFormat format) {
  switch (format) {
      // clang-format off
    case WeightFormat::kBf16: return shader::kBf16Weights;
    case WeightFormat::kSplitBf16: return shader::kSplitBf16;
    case WeightFormat::kMxfp8: return shader::kMxfp8;
    case WeightFormat::kNvfp4: return shader::kNvfp4;
    case WeightFormat::kMxfp4: return shader::kMxfp4;
    case WeightFormat::kFp8: return shader::kFp8;
    case WeightFormat::kAffine3: return shader::kAffine3;
    case WeightFormat::kAffine4: return shader::kAffine4;
    case WeightFormat::kAffine8: return shader::kAffine8;
    case WeightFormat::kTrellis: return shader::kTrellis;
    default: break;
      // clang-format on
  }
  if (is_ggml(format)) return static_cast<int>(format);
  fail("Vulkan has no kernel for {}", name_of(format));
}

// A thread's sums must fit its registers, and a subgroup's are then as many as can be.
int matrix_gemm_subgroups(const MatrixSizes& sizes) { return std::max(4, 128 / sizes.subgroup_size); }

struct MatmulArrays {
  MatmulArrays(BumpAllocator& allocator, const OpLimits& limits)
      : picks(int64_t{std::max(limits.prefill_rows, limits.decode_rows)} * limits.picks_per_row),
        rotated(allocator, most_rotated_counts(limits)),
        exponents(allocator.take<int32_t>(std::max(picks, limits.prefill_inputs / kWidthMultiple))),
        halves(allocator.take<uint16_t>(std::max(
            {int64_t{limits.prefill_rows} * limits.widest_input, picks * limits.expert_width, limits.prefill_inputs}))),
        batches(allocator.take<int32_t>(2 * picks)),
        sorted_picks(allocator.take<int32_t>(picks)),
        inner(allocator.take<Bf16>(picks * limits.expert_width)) {}

  int64_t picks;
  RotatedArrays rotated;
  int32_t* exponents;  // of an input's rows
  uint16_t* halves;    // those rows, for matrix_gemm
  int32_t* batches;    // the first of each in sorted_picks, and its rows
  int32_t* sorted_picks;
  Bf16* inner;
};

shader::Activation activation_of(const LinearArgs& args) {
  return {static_cast<int>(args.output), args.swiglu.alpha, args.swiglu.limit, args.swiglu.offset};
}

shader::Strided outputs_of(const LinearArgs& args) {
  return {args.out.data, output_as_bytes(args).stride, args.out.width};
}

class Multiplier {
 public:
  // `experts` is null for a linear operation.
  Multiplier(Context& context, const ExpertMlpArgs* experts)
      : context_(context), experts_(experts), arrays_(place_arrays(context)) {}

  Bf16* inner() const { return arrays_.inner; }

  // For experts, `args` has a row for each pick, and its matrix is `offset` bytes into each slot.
  void multiply(const LinearArgs& args, size_t offset = 0) {
    if (!is_rotated(args.weights.shape.format)) return multiply_tiles(args, source_of(args, offset));
    const MatrixShape& shape = args.weights.shape;
    const LinearArgs matmul = trellis_matmul(args, arrays_.rotated.inputs, arrays_.rotated.sums);
    const shader::MatrixSource source = source_of(args, offset);
    context_.launch(
        {"rotate_inputs"}, {int64_t{matmul.input.rows} * (shape.columns / kHadamardWidth)},
        shader::RotateArguments{source, shader::strided(args.input), shader::strided(matmul.input), activation_of(args),
                                args.out.rows, static_cast<int>(shape.input_factors_offset(0))});
    for_each_trellis_part(matmul, false, [&](const LinearArgs& part, size_t tiles_offset) {
      multiply_tiles(part, source_of(part, offset + tiles_offset));
    });
    context_.launch({"rotate_sums"}, {int64_t{args.out.rows} * (args.out.width / kHadamardWidth)},
                    shader::RotateArguments{source, outputs_of(matmul), outputs_of(args), activation_of(args),
                                            args.out.rows, static_cast<int>(shape.output_factors_offset())});
  }

 private:
  static MatmulArrays place_arrays(const Context& context) {
    BumpAllocator allocator(context.scratch);
    return {allocator, context.limits};
  }

  shader::MatrixSource source_of(const LinearArgs& args, size_t offset) const {
    shader::MatrixSource source{.offset = static_cast<int>(offset), .picks_per_input = args.out.rows / args.input.rows};
    if (experts_ == nullptr) {
      source.weights = args.weights.data;
    } else {
      source.picks = experts_->picks;
      source.slots = experts_->slots;
    }
    return source;
  }

  // Returns how many batches there may be.
  int make_batches(shader::MatrixSource& source, int rows, int batch_rows) {
    if (experts_ == nullptr) return ceil_div(rows, batch_rows);
    if (experts_->rows == 1) return rows;
    source.batches = arrays_.batches;
    source.sorted_picks = arrays_.sorted_picks;
    const int batches = std::min(rows, rows / batch_rows + experts_->experts);
    if (std::exchange(sorted_for_, batch_rows) != batch_rows) {
      context_.launch({"sort_picks"}, {1},
                      shader::SortPicksArguments{source, rows, experts_->experts, batch_rows, batches});
    }
    return batches;
  }

  // It lets the shared expert run beside the router, and the routed experts beside the shared one.
  std::optional<Footprint> footprint_of(const LinearArgs& args) const {
    if (experts_ == nullptr) return Footprint({args.input.bytes()}, {output_as_bytes(args)});
    const View<const int32_t> picks{experts_->picks, experts_->rows, experts_->picks_per_row};
    return Footprint({args.input.bytes(), picks.bytes()}, {output_as_bytes(args)});
  }

  void multiply_tiles(const LinearArgs& args, shader::MatrixSource source) {
    const MatrixShape& shape = args.weights.shape;
    const int format = shader_format(shape.format);
    Kernel kernel{is_ggml(shape.format) ? "ggml_gemm" : "gemm", {format}};
    int batch_rows = shader::kGemmRows;
    int strips = shader::kGemmStrips;
    shader::Strided inputs = shader::strided(args.input);
    std::optional<Footprint> footprint;
    if (args.kind == RowKind::kDecode) {
      const bool integers = experts_ != nullptr && experts_->shape.decodes_in_integers();
      batch_rows = (experts_ == nullptr ? args.out.rows : experts_->rows) == 1 ? 1 : shader::kGemvRows;
      // The integers' inputs cost as much to round as a strip does to multiply.
      strips = integers && !is_ggml(shape.format) ? shader::kMostGemvStrips : 1;
      kernel = {"gemv",
                {format, batch_rows, integers, integers ? kIntegerGemvThreads : shader::kWorkgroupSize, strips}};
      if (is_ggml(shape.format)) kernel = {"ggml_gemv", {format, batch_rows, integers}};
      footprint = footprint_of(args);
    } else if (const auto& sizes = context_.matrices;
               sizes && shape.format != WeightFormat::kBf16 && !is_ggml(shape.format)) {
      batch_rows = shader::kMatrixGemmRows;
      kernel = matrix_kernel("matrix_gemm", format, *sizes, matrix_gemm_subgroups(*sizes));
      kernel.constants[6] = sizes->shared_bytes >= kSharedBytesForTwoGroups ? 2 : 1;
      if (!is_rotated(shape.format)) {
        inputs = shader::strided(arrays_.halves, shape.columns, shape.columns);
        context_.launch({"rows_to_fp16"}, {args.input.rows},
                        shader::RowsToFp16Arguments{shader::strided(args.input), inputs, arrays_.exponents});
      }
    }
    const void* table = arrays_.exponents;
    if (is_ggml(shape.format)) table = context_.ggml_codebooks.data();
    const int batches = make_batches(source, args.out.rows, batch_rows);
    const double weights = static_cast<double>(strips) * kStripRows * shape.columns;
    context_.launch(kernel, {int64_t{batches} * (shape.strips() / strips), weights * (batch_rows + kCostOfByte)},
                    shader::MatmulArguments{source, inputs, outputs_of(args), activation_of(args), table, args.out.rows,
                                            batches, shape.strips(), shape.trellis_bits()},
                    footprint);
  }

  Context& context_;
  const ExpertMlpArgs* experts_;
  MatmulArrays arrays_;
  int sorted_for_ = 0;  // batches of so many rows
};

}  // namespace

uint64_t matmul_scratch_bytes(const OpLimits& limits) { return bytes_taken_by<MatmulArrays>(limits); }

void linear(Context& context, const LinearArgs& args) { Multiplier(context, nullptr).multiply(args); }

void expert_mlp(Context& context, const ExpertMlpArgs& args) {
  Multiplier multiplier(context, &args);
  if (args.is_adapted()) {
    return run_adapted_experts(
        args, [&](const LinearArgs& stage, size_t offset) { multiplier.multiply(stage, offset); },
        [&](const ActivateArgs& activation) { activate(context, activation); });
  }
  if (args.part == ExpertPart::kGated) return multiplier.multiply(gated_matmul(args, args.out));
  if (args.part == ExpertPart::kDown) return multiplier.multiply(down_matmul(args, args.input));
  multiplier.multiply(gated_matmul(args, multiplier.inner()));
  multiplier.multiply(down_matmul(args, multiplier.inner()), args.shape.down_offset());
}

}  // namespace sluice::ops::vulkan
