#pragma once

// Shapes of weight matrices, and their names in failures.

#include <fmt/format.h>

#include "ops/support/weight_problems.h"

namespace sluice::ops {

inline constexpr std::array kAffineFormats{WeightFormat::kAffine3, WeightFormat::kAffine4, WeightFormat::kAffine8};

inline std::string describe(const MatrixShape& shape) {
  return fmt::format("{} [{}, {}] of {} bits", name_of(shape.format), shape.rows, shape.columns,
                     code_bits(shape.format, shape.trellis_bits()));
}

inline MatrixShape trellis_shape(int columns, const std::array<TrellisModule, kMaxTrellisModules>& modules) {
  return {WeightFormat::kTrellis, modules[0].rows + modules[1].rows + modules[2].rows, columns, modules};
}

}  // namespace sluice::ops
