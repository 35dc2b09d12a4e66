#pragma once

// The one layout of weights in memory, which the prompt, reply and CPU kernels all read.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns. Tiles follow each other along a strip,
// and strips down the matrix, so a kernel streams a strip from one address. A tile holds its codes and then its scales.
// It is ordered for a tensor-core warp, whose lane 4g + t takes columns 16t .. 16t + 15 of rows g and g + 8 (`half` 0
// and 1) in 16-byte loads, and so needs one block scale a row:
//
//   kBf16   bf16  codes[half][2][g][t][8]        column 16t + 8i + j is at [half][i][g][t][j]
//   kMxfp8  e4m3  codes[half][g][64]             then e8m0 scales[g][2][half], for 32 columns each
//   kNvfp4  e2m1  codes[g][t][half][2] (words)   then e4m3 scales[g][t][half]
//
// An NVFP4 word holds 8 columns, in the order 0 2 4 6 1 3 5 7 from its lowest nibble up: one mask then takes out two
// neighbours. After the last tile of an NVFP4 matrix come fp32 output scales, [strip][half], which multiply the sums.
//
// A gated matrix holds an MLP's gate and up together: half 0 of strip s is gate rows 8s .. 8s + 7, and half 1 the same
// rows of up, so one lane ends with both inputs of the activation.

#include <cstddef>
#include <cstdint>

#include "base/architecture.h"
#include "base/numeric.h"

namespace sluice {

inline constexpr int kStripRows = 16;
inline constexpr int kHalfStripRows = 8;
inline constexpr int kTileColumns = 64;
inline constexpr int kMxfp8Block = 32;
inline constexpr int kNvfp4Block = 16;
// The kernels widen E4M3 by moving its bits into a bf16, and make up the exponent's bias in the block's scale.
inline constexpr int kMaxMxfp8ScaleByte = 134;

constexpr int tile_code_bytes(WeightFormat format) {
  return format == WeightFormat::kBf16 ? 2048 : format == WeightFormat::kMxfp8 ? 1024 : 512;
}
constexpr int tile_scale_bytes(WeightFormat format) {
  return format == WeightFormat::kBf16 ? 0 : format == WeightFormat::kMxfp8 ? 32 : 64;
}
constexpr int tile_bytes(WeightFormat format) { return tile_code_bytes(format) + tile_scale_bytes(format); }
constexpr bool has_output_scales(WeightFormat format) { return format == WeightFormat::kNvfp4; }

// Both sizes are multiples of kWidthMultiple.
struct MatrixShape {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;

  constexpr int strips() const { return rows / kStripRows; }
  constexpr int tiles_per_strip() const { return columns / kTileColumns; }
  constexpr size_t strip_bytes() const { return static_cast<size_t>(tiles_per_strip()) * tile_bytes(format); }
  constexpr size_t output_scales_offset() const { return strips() * strip_bytes(); }
  constexpr size_t bytes() const {
    const size_t scale_bytes = has_output_scales(format) ? sizeof(float) * 2 * strips() : 0;
    return round_up<size_t>(output_scales_offset() + scale_bytes, 256);
  }
};

struct Matrix {
  MatrixShape shape;
  const std::byte* data = nullptr;
};

}  // namespace sluice
