#pragma once

// The one layout of weights in memory, which the GEMM and GEMV of every back end read.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns. Tiles follow each other along a strip,
// and strips down the matrix, so a kernel streams a strip from one address. A tile holds its codes and then its scales.
// It is ordered for a tensor-core warp, whose lane 4g + t takes columns 16t .. 16t + 15 of rows g and g + 8 (`half` 0
// and 1) in 16-byte loads, and so needs one block scale a row:
//
//   kBf16     bf16  codes[half][2][g][t][8]        column 16t + 8i + j is at [half][i][g][t][j]
//   kMxfp8    e4m3  codes[half][g][64]             then e8m0 scales[g][2][half], for 32 columns each
//   kNvfp4    e2m1  codes[g][t][half][2] (words)   then e4m3 scales[g][t][half]
//   kMxfp4    the codes of kNvfp4, then the scales of kMxfp8
//   kFp8      the codes of kMxfp8
//   kAffine8  unsigned codes placed as kMxfp8's,   then bf16 [g][scale, bias][half]
//   kAffine4  unsigned codes placed as kNvfp4's,   then the same
//   kAffine3  codes[3][g][t] (words): a lane's first three words of kAffine4. Bit i of a nibble of the fourth is the
//             top bit of that nibble in word i. Then the same scales and biases
//   kTrellis  see ops/trellis.h, and for kSplitBf16 ops/split_bf16.h
//   ggml's    see ops/ggml.h; four tiles are stored together
//
// A word of nibbles holds 8 columns, in the order 0 2 4 6 1 3 5 7 from its lowest nibble up: one mask then takes out
// two neighbours. After a matrix's last tile come its fp32 output scales, which multiply the sums: [strip][half] for
// kNvfp4, and [strip][half][g] for kFp8.
//
// A gated matrix holds an MLP's gate and up together: half 0 of strip s is gate rows 8s .. 8s + 7, and half 1 the same
// rows of up, so one lane ends with both inputs of the activation.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/numeric.h"
#include "types/architecture.h"
#include "types/weight_format.h"

namespace sluice::ops {

inline constexpr int kStripRows = 16;
inline constexpr int kHalfStripRows = 8;
inline constexpr int kTileColumns = 64;
inline constexpr int kTileBytesPerBit = kStripRows * kTileColumns / 8;
inline constexpr int kNvfp4Block = 16;
inline constexpr size_t kMatrixAlignment = 256;  // in bytes; padding ends a matrix at a multiple
// The kernels dequantize a code by moving its bits into a bf16, and make up the exponent's bias in the block's scale.
// So an E8M0 scale may be 2^7 at most, and an affine scale must be below that.
inline constexpr int kMaxMxfp8ScaleByte = 134;

// A trellis matrix says how wide its own codes are.
constexpr int code_bits(WeightFormat format, int trellis_bits = kMaxTrellisBits) {
  return is_trellis(format) ? trellis_bits : traits_of(format).code_bits;
}
constexpr int tile_code_bytes(WeightFormat format, int trellis_bits = kMaxTrellisBits) {
  return kTileBytesPerBit * code_bits(format, trellis_bits);
}
constexpr int tile_scale_bytes(WeightFormat format) { return kStripRows * traits_of(format).block_scale_bytes; }
constexpr int tile_bytes(WeightFormat format, int trellis_bits = kMaxTrellisBits) {
  if (is_ggml(format)) return traits_of(format).ggml_bytes * kStripRows * kTileColumns / kSuperblockColumns;
  return tile_code_bytes(format, trellis_bits) + tile_scale_bytes(format);
}
// What a GEMV reads of every tile, and the step from one to the next.
constexpr int streamed_tile_bytes(WeightFormat format, int trellis_bits = kMaxTrellisBits) {
  return tile_bytes(format, trellis_bits) - (format == WeightFormat::kSplitBf16 ? 4 * kTileBytesPerBit : 0);
}
constexpr int output_scales_per_strip(WeightFormat format) {
  const OutputScale scale = traits_of(format).output_scale;
  return scale == OutputScale::kPerRow ? kStripRows : scale == OutputScale::kPerModule ? 2 : 0;
}

// Some rows of a trellis matrix, which have their own width of code and their own rotation of the input.
struct TrellisModule {
  int rows = 0;
  int bits = 0;
};
inline constexpr int kMaxTrellisModules = 3;

// Both sizes are multiples of kWidthMultiple.
struct MatrixShape {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;
  std::array<TrellisModule, kMaxTrellisModules> modules{};  // of kTrellis; those that are not used have no rows

  constexpr int strips() const { return rows / kStripRows; }
  constexpr int tiles_per_strip() const { return columns / kTileColumns; }
  // trellis_bits(), strip_bytes() and output_scales_offset() are for a matrix whose codes all have one width.
  constexpr int trellis_bits() const { return modules[0].bits; }
  constexpr size_t strip_bytes() const {
    return static_cast<size_t>(tiles_per_strip()) * tile_bytes(format, trellis_bits());
  }
  constexpr size_t output_scales_offset() const { return strips() * strip_bytes(); }

  constexpr int module_count() const {
    int count = 0;
    for (const TrellisModule& module : modules) count += module.rows > 0 ? 1 : 0;
    return count;
  }
  constexpr size_t module_offset(int module) const {
    size_t bits_per_column = 0;
    for (int i = 0; i < module; ++i) bits_per_column += static_cast<size_t>(modules[i].rows) * modules[i].bits;
    return bits_per_column * columns / 8;
  }
  constexpr size_t input_factors_offset(int module) const {
    return module_offset(kMaxTrellisModules) + sizeof(uint16_t) * module * columns;
  }
  constexpr size_t output_factors_offset() const { return input_factors_offset(module_count()); }

  constexpr size_t bytes() const {
    const size_t end = is_rotated(format)
                           ? output_factors_offset() + sizeof(uint16_t) * rows
                           : output_scales_offset() + sizeof(float) * output_scales_per_strip(format) * strips();
    return round_up(end, kMatrixAlignment);
  }
};

struct Matrix {
  MatrixShape shape;
  const std::byte* data = nullptr;
};

}  // namespace sluice::ops
