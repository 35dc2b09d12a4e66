#include "ops/pack.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace sluice {
namespace {

// Nibbles 0 1 2 3 4 5 6 7 of each 32-bit word become 0 2 4 6 1 3 5 7.
uint64_t separate_even_and_odd(uint64_t nibbles) {
  uint64_t moved = (nibbles ^ (nibbles >> 4)) & 0x00F000F000F000F0;
  nibbles ^= moved ^ (moved << 4);
  moved = (nibbles ^ (nibbles >> 8)) & 0x0000FF000000FF00;
  return nibbles ^ moved ^ (moved << 8);
}

// Places the 64 columns of row g + 8 * half in a tile.
template <WeightFormat kFormat>
void pack_tile_row(const std::byte* codes, const std::byte* scales, size_t half, size_t g, std::byte* tile) {
  std::byte* tile_scales = tile + tile_code_bytes(kFormat);
  if constexpr (kFormat == WeightFormat::kBf16) {
    for (size_t t = 0; t < 4; ++t) {
      for (size_t i = 0; i < 2; ++i) {
        std::memcpy(tile + (((half * 2 + i) * 8 + g) * 4 + t) * 16, codes + (t * 2 + i) * 16, 16);
      }
    }
  } else if constexpr (kFormat == WeightFormat::kMxfp8) {
    std::memcpy(tile + (half * 8 + g) * 64, codes, 64);
    for (size_t block = 0; block < 2; ++block) tile_scales[(g * 2 + block) * 2 + half] = scales[block];
  } else {
    std::array<uint64_t, 4> blocks{};
    std::memcpy(blocks.data(), codes, sizeof blocks);
    for (uint64_t& block : blocks) block = separate_even_and_odd(block);
    for (size_t t = 0; t < 4; ++t) {
      const size_t place = (g * 4 + t) * 2 + half;
      std::memcpy(tile + place * 8, &blocks[t], 8);
      tile_scales[place] = scales[t];
    }
  }
}

template <WeightFormat kFormat>
void pack_half_strip(const MatrixShape& shape, const StoredRows& source, size_t first_row, size_t half,
                     std::byte* strip) {
  for (size_t g = 0; g < kHalfStripRows; ++g) {
    const std::byte* codes = source.codes + (first_row + g) * stored_code_bytes(kFormat, shape.columns);
    const std::byte* scales = source.scales + (first_row + g) * stored_scale_bytes(kFormat, shape.columns);
    for (std::byte* tile = strip; tile != strip + shape.strip_bytes(); tile += tile_bytes(kFormat)) {
      pack_tile_row<kFormat>(codes, scales, half, g, tile);
      codes += stored_code_bytes(kFormat, kTileColumns);
      scales += stored_scale_bytes(kFormat, kTileColumns);
    }
  }
}

// Fills one half of every strip, taking 8 source rows and then moving `row_step` on.
void pack_halves(const MatrixShape& shape, const StoredRows& source, size_t first_row, size_t row_step, size_t half,
                 std::byte* out) {
  const auto pack = shape.format == WeightFormat::kBf16    ? pack_half_strip<WeightFormat::kBf16>
                    : shape.format == WeightFormat::kMxfp8 ? pack_half_strip<WeightFormat::kMxfp8>
                                                           : pack_half_strip<WeightFormat::kNvfp4>;
  for (size_t strip = 0; strip < static_cast<size_t>(shape.strips()); ++strip) {
    pack(shape, source, first_row + strip * row_step, half, out + strip * shape.strip_bytes());
    if (has_output_scales(shape.format)) {
      std::byte* place = out + shape.output_scales_offset() + (strip * 2 + half) * sizeof(float);
      std::memcpy(place, &source.output_scale, sizeof(float));
    }
  }
}

// Written without an early exit, so that it vectorises.
uint8_t largest_byte(std::span<const std::byte> bytes, uint8_t mask) {
  uint8_t largest = 0;
  for (const std::byte value : bytes) largest = std::max<uint8_t>(largest, static_cast<uint8_t>(value) & mask);
  return largest;
}

}  // namespace

void pack_matrix(const MatrixShape& shape, const StoredRows& rows, std::byte* out) {
  pack_halves(shape, rows, 0, kStripRows, 0, out);
  pack_halves(shape, rows, kHalfStripRows, kStripRows, 1, out);
}

void pack_gated_matrix(const MatrixShape& shape, const StoredRows& gate, const StoredRows& up, std::byte* out) {
  pack_halves(shape, gate, 0, kHalfStripRows, 0, out);
  pack_halves(shape, up, 0, kHalfStripRows, 1, out);
}

std::optional<std::string_view> find_bad_code(WeightFormat format, std::span<const std::byte> codes) {
  if (format == WeightFormat::kMxfp8 && largest_byte(codes, 0x7F) == 0x7F) return "a NaN code";
  return std::nullopt;
}

std::optional<std::string_view> find_bad_scale(WeightFormat format, std::span<const std::byte> scales) {
  const uint8_t largest = largest_byte(scales, 0xFF);
  if (format == WeightFormat::kMxfp8 && largest > kMaxMxfp8ScaleByte) return "a scale that is NaN or above 2^7";
  if (format == WeightFormat::kNvfp4 && largest >= 0x7F) return "a scale that is NaN or negative";
  return std::nullopt;
}

}  // namespace sluice
