#pragma once

// The routed experts: out[r][i] = bf16(down * bf16(swiglu(gate * input[r], up * input[r]))) for the expert picks[r][i].
//
// Prefill, and experts with an EXL3 matrix, are computed as the linear operation does. But in the prefill of an NVFP4
// expert CUDA first rounds the rows of both inputs to their InputGrid (ops/tensor_core.h).
//
// Decode of all other experts gives the same bits on every back end, so an expert may run wherever it sits. A matmul in
// NVFP4 is, for one output:
//
//   1. Each block of 16 inputs becomes integers and a step, by BlockQuantizer.
//   2. The block's dot product with twice the E2M1 values is an exact integer, below 2^22.
//   3. Block b adds float(dot) * (weight scale * step) to accumulator b mod 16: a multiply, then an add, from 0, in
//      ascending order of b.
//   4. The accumulators fold by halves: a[i] += a[i + 8], then a[i] += a[i + 4], and so on.
//   5. a[0] is multiplied by the output scale.
//
// In ggml's types step 1 is by ggml_quantizer(), and step 2 takes the codes as they are, so float(dot) may round and
// the step is doubled. In a type with minimums, step 3 then subtracts float(the sum of the integers) * (minimum *
// step). Block b has accumulator 4 * (b / 16 mod 4) + b mod 4, so that a warp can take whole superblocks.
//
// In the other formats step 2 adds each code's product with its integer, which is exact, to an fp32 sum, from 0, in the
// order of the columns. With codes of up to four bits that never rounds, so integer instructions give it too. The
// block's value is that sum, times its scale if it has one. An affine block adds (the sum of the integers) * bias to
// that. Step 3 adds block_term(value, 2 * step).

#include <cmath>
#include <cstdint>

#include "ops/linear.h"

namespace sluice::ops {

inline constexpr int kExpertAccumulators = 16;
// The decode rows that a GPU serves with one reading of an expert.
inline constexpr int kRowsPerExpertRead = 4;

// Scales a block by the power of two that puts its largest magnitude in [2^13, 2^14). Inputs within 2^6 of that one
// are kept exactly, and the integers split into two signed bytes. A block that is not finite gets a NaN step.
class BlockQuantizer {
 public:
  // `largest` is the greatest of the inputs' bits & 0x7FFF.
  SLUICE_HOST_DEVICE explicit BlockQuantizer(uint32_t largest)
      : exponent_(largest >> 7 < kLowestExponent ? kLowestExponent : largest >> 7) {}

  SLUICE_HOST_DEVICE int32_t integer(Bf16 input) const {
    if (exponent_ == 255) return 0;
    const float shifted = to_float(input) * float_from_bits((267 - exponent_) << 23) + kRoundingShift;
    return static_cast<int32_t>(float_bits(shifted) - float_bits(kRoundingShift));
  }

  // Half of what one integer stands for, since the weights are doubled.
  SLUICE_HOST_DEVICE float step() const {
    return float_from_bits(exponent_ == 255 ? 0x7FC00000 : (exponent_ - 14) << 23);
  }

 private:
  static constexpr uint32_t kLowestExponent = 32;  // keeps scale * step a normal number
  uint32_t exponent_;
};

// ggml's scales reach down to 2^-27, so the least step is greater.
SLUICE_HOST_DEVICE BlockQuantizer ggml_quantizer(uint32_t largest) {
  constexpr uint32_t kLeast = 64 << 7;
  return BlockQuantizer(largest < kLeast ? kLeast : largest);
}

// Whether a format's blocks have such a value.
constexpr bool has_block_values(WeightFormat format) {
  return format != WeightFormat::kNvfp4 && !is_ggml(format) && !is_rotated(format);
}

// Lesser terms count as 0. No sum is then subnormal, which a Vulkan GPU may flush.
inline constexpr float kLeastBlockTerm = 0x1p-103F;

SLUICE_HOST_DEVICE float block_term(float value, float step) {
  const float term = value * step;
  return std::abs(term) < kLeastBlockTerm ? 0 : term;
}

// An expert is one piece of memory: its gated matrix, then its down matrix.
struct ExpertShape {
  MatrixShape gate_up;
  MatrixShape down;

  constexpr int hidden_width() const { return down.rows; }
  constexpr int inner_width() const { return down.columns; }
  constexpr size_t down_offset() const { return gate_up.bytes(); }
  constexpr size_t bytes() const { return gate_up.bytes() + down.bytes(); }
  constexpr bool is_nvfp4() const {
    return gate_up.format == WeightFormat::kNvfp4 && down.format == WeightFormat::kNvfp4;
  }
  // Its decode rows then have the same bits on the CPU and the GPU.
  constexpr bool decodes_in_integers() const { return !is_rotated(gate_up.format) && !is_rotated(down.format); }
  // Whether it may be a DividedExpert.
  constexpr bool divides() const { return decodes_in_integers() && is_ggml(gate_up.format) == is_ggml(down.format); }
};

// The two matmuls of an expert that decodes in integers may run apart, even on two devices, and give the same bits.
enum class ExpertPart {
  kWhole,
  kGated,  // `out` is [rows][picks_per_row][inner width]
  kDown,   // `input` is that, and a slot is the address of the down matrix
};

// An expert of which one matmul is divided between two calls.
//
// For the gated matmul a kWhole call, in which the expert has no slot, writes its picks' first `columns` to `inner`.
// The CPU's kGated call leaves those out. For the down matmul, each of two kDown calls skips the other's rows of the
// matrix.
struct DividedExpert {
  const std::byte* weights = nullptr;  // for the kWhole call
  int32_t expert = 0;
  int32_t columns = 0;        // a multiple of kDividedColumns
  int32_t first_skipped = 0;  // these two are multiples of kDividedRows
  int32_t end_skipped = 0;

  constexpr int columns_of(int any_expert) const { return any_expert == expert ? columns : 0; }
  constexpr bool skips(int any_expert, int row) const {
    return any_expert == expert && row >= first_skipped && row < end_skipped;
  }
};
inline constexpr int kDividedColumns = 2 * kHalfStripRows;
inline constexpr int kDividedRows = 2 * kStripRows;

struct ExpertMlpArgs {
  RowKind kind = RowKind::kDecode;
  ExpertPart part = ExpertPart::kWhole;
  int rows = 0;
  const Bf16* input = nullptr;     // [rows][hidden width]
  const int32_t* picks = nullptr;  // [rows][picks_per_row]
  int picks_per_row = 0;
  // [experts]: where each expert is now, in the device's memory or at a Pinning's on_device. Picks of a null slot are
  // left alone.
  const std::byte* const* slots = nullptr;
  int experts = 0;
  ExpertShape shape;
  Swiglu swiglu;
  Bf16* out = nullptr;  // [rows][picks_per_row][hidden width]

  // For adapters (ops/low_rank.h), all three or none. Each has a row for each pick, and kDown uses none of them.
  const Bf16* update = nullptr;  // [2 * inner width], added to the sums of gate and up as in ActivateArgs
  float* sums = nullptr;         // scratch of the same shape
  Bf16* inner = nullptr;         // [inner width]: kWhole keeps the down matmul's input here

  // In the device's memory, like the slots. Only for decode with no adapter.
  const DividedExpert* divided = nullptr;
  bool beside_lanes = false;  // other lanes' kernels may be waiting on the device meanwhile

  constexpr bool is_adapted() const { return update != nullptr && part != ExpertPart::kDown; }
};

// The two matmuls as linear operations with a row for each pick, whose matrices have no address yet.
inline LinearArgs gated_matmul(const ExpertMlpArgs& args, Bf16* inner) {
  LinearArgs matmul = dense_linear(args.kind, args.rows * args.picks_per_row, args.input, {args.shape.gate_up}, inner,
                                   LinearOutput::kSwiglu, args.swiglu);
  matmul.input.rows = args.rows;  // a row's picks share it
  return matmul;
}
inline LinearArgs down_matmul(const ExpertMlpArgs& args, const Bf16* inner) {
  return dense_linear(args.kind, args.rows * args.picks_per_row, inner, {args.shape.down}, args.out);
}

}  // namespace sluice::ops
