#pragma once

// MatrixShape::bytes() for the expert kernel that sizes a matrix at run time. With the table of traits it compiles
// to about 100 more instructions. Only NVFP4 experts use the result, so a new format needs no case here.

#include "ops/matrix.h"

namespace sluice::ops::cuda::by_comparison {

using enum WeightFormat;

constexpr bool affine(WeightFormat format) { return format == kAffine3 || format == kAffine4 || format == kAffine8; }
constexpr int bits(WeightFormat format, int trellis_bits) {
  if (format == kNvfp4 || format == kMxfp4 || format == kAffine4) return 4;
  if (format == kTrellis) return trellis_bits;
  if (format == kAffine3) return 3;
  return format == kBf16 ? 16 : 8;
}
constexpr int scales(WeightFormat format) {
  if (format == kNvfp4 || affine(format)) return 64;
  return format == kMxfp8 || format == kMxfp4 ? 32 : 0;
}
constexpr int output_scales(WeightFormat format) {
  if (format == kFp8) return kStripRows;
  return format == kNvfp4 ? 2 : 0;
}
constexpr int tile(WeightFormat format, int trellis_bits) {
  return kTileBytesPerBit * bits(format, trellis_bits) + scales(format);
}
constexpr size_t strip(const MatrixShape& shape) {
  return static_cast<size_t>(shape.tiles_per_strip()) * tile(shape.format, shape.trellis_bits());
}
constexpr size_t bytes(const MatrixShape& shape) {
  const size_t end = shape.format == kTrellis
                         ? shape.output_factors_offset() + sizeof(uint16_t) * shape.rows
                         : shape.strips() * strip(shape) + sizeof(float) * output_scales(shape.format) * shape.strips();
  return round_up(end, kMatrixAlignment);
}
static_assert(bytes({kNvfp4, 6144, 3072}) == MatrixShape{kNvfp4, 6144, 3072}.bytes(), "the two must agree");

}  // namespace sluice::ops::cuda::by_comparison
