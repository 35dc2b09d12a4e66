#pragma once

// The quantised types of ggml, which GGUF files hold, in memory.
//
// In all of them 16 neighbouring weights of a row, a cell, are small integer codes times one scale, less a minimum. A
// strip (ops/matrix.h) is a run of superblocks of 256 columns. Cell 64 * tile + 8g + 2t + half of a superblock is
// columns 16t .. 16t + 15 of that tile, in row g + 8 * half.
//
// A superblock has exactly the bits of its 16 stored blocks, rearranged into planes: arrays of fields of one width, so
// that a warp or a vector reads many cells' with one load. ggml_layout.inc lists each type's planes, and ggml_cell.inc
// decodes them. The matrix ends with output scales, as kNvfp4's does.

#include <cstdint>
#include <span>

#include "ops/matrix.h"

namespace sluice::ops::ggml {

using uint = uint32_t;

#define GGML_CONSTANT constexpr
#include "ops/ggml_layout.inc"
#undef GGML_CONSTANT

inline constexpr int kCellColumns = 16;
inline constexpr int kSuperblockTiles = kSuperblockColumns / kTileColumns;
inline constexpr int kTileCells = kSuperblockCells / kSuperblockTiles;

static_assert(kQ80 == static_cast<int>(WeightFormat::kQ80) && kIq1S == static_cast<int>(WeightFormat::kIq1S));

constexpr int type_of(WeightFormat format) { return static_cast<int>(format); }
constexpr int superblock_bytes(int type) { return plane_offset(type, kMostPlanes); }

// Calls `action` with the format's type as a compile-time constant.
template <int kType = kQ80, typename Action>
auto with_type(WeightFormat format, Action action) {
  static_assert(superblock_bytes(kType) == kSuperblockTiles * tile_bytes(static_cast<WeightFormat>(kType)),
                "a type takes as much memory as it does in its file");
  if constexpr (kType < kIq1S) {
    if (type_of(format) != kType) return with_type<kType + 1>(format, action);
  }
  return action(std::integral_constant<int, kType>{});
}

// Every type's, end to end.
std::span<const uint32_t, kCodebookWords> codebooks();

// Fills one half of a strip from 8 stored rows.
void pack_half_strip(WeightFormat format, int columns, const std::byte* rows, int half, std::byte* strip);

// Whether every `d` and `m` of some stored blocks is finite.
bool has_finite_scales(WeightFormat format, std::span<const std::byte> blocks);

}  // namespace sluice::ops::ggml
