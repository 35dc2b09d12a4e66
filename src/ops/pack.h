#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ops/matrix.h"

namespace sluice::ops {

// Rows of a linear module as a checkpoint stores them, row-major.
struct StoredRows {
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
  float output_scale = 1;
  const std::byte* biases = nullptr;  // of an affine format
  int group = kTileColumns;           // the columns that share an affine scale and bias: a multiple of kTileColumns
};

// Of one stored row, in any format but kTrellis.
constexpr size_t stored_code_bytes(WeightFormat format, int columns) {
  if (is_ggml(format)) return static_cast<size_t>(columns / kSuperblockColumns) * traits_of(format).ggml_bytes;
  return static_cast<size_t>(columns) * code_bits(format) / 8;
}
constexpr size_t stored_scale_bytes(WeightFormat format, int columns, int group) {
  if (is_affine(format)) return sizeof(Bf16) * (columns / group);
  if (traits_of(format).output_scale == OutputScale::kPerRow) return sizeof(float);
  return static_cast<size_t>(columns) * traits_of(format).block_scale_bytes / kTileColumns;
}

// Writes a whole matrix of `shape`, shape.bytes() long, from `shape.rows` stored rows.
void pack_matrix(const MatrixShape& shape, const StoredRows& rows, std::byte* out);
// The same for a gated matrix, from `shape.rows / 2` rows of each.
void pack_gated_matrix(const MatrixShape& shape, const StoredRows& gate, const StoredRows& up, std::byte* out);
// Writes the tiles of a trellis module, from blocks that are stored as [columns / 16][module.rows / 16].
void pack_trellis(const TrellisModule& module, int columns, const std::byte* blocks, std::byte* out);

// Takes NVFP4 as GGUF stores it, with four scales before each 64 codes, to the codes and the scales of StoredRows.
inline constexpr size_t kGgufNvfp4BlockBytes = 36;
void separate_gguf_nvfp4(std::span<const std::byte> blocks, std::byte* codes, std::byte* scales);

// Each describes a stored value that is not a number or that the kernels cannot dequantize exactly. Affine biases and a
// trellis module's factors count as scales.
std::optional<std::string_view> find_bad_code(WeightFormat format, std::span<const std::byte> codes);
std::optional<std::string_view> find_bad_scale(WeightFormat format, std::span<const std::byte> scales);

}  // namespace sluice::ops
