#pragma once

#include "ops/cuda/kernels.h"

namespace sluice::cuda {

inline constexpr int kGemmRows = 128;

// Up to kGemmRows rows that meet the same matrix.
struct RowGroup {
  const std::byte* expert;
  int first;  // in GroupedRows::order
  int count;  // 0 for a group that is not used
};

// For a product in which each group of rows has its own matrix.
struct GroupedRows {
  const RowGroup* groups = nullptr;
  int group_count = 0;
  size_t matrix_offset = 0;        // within an expert
  const int32_t* order = nullptr;  // the output rows, group by group
  int outputs_per_input = 1;       // output row r reads input row r / outputs_per_input
};

// The prompt kernel of the linear operation. With groups, args.rows and args.weights.data are not used.
void gemm(const Context& context, const LinearArgs& args, const GroupedRows& grouped);

}  // namespace sluice::cuda
