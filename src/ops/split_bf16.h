#pragma once

// WeightFormat::kSplitBf16 holds any BF16 matrix exactly, and lets a GEMV read about 12 of each weight's 16 bits. The
// head is loaded so, because decode is bound by memory and no other matrix is as large. It has kernels for decode rows
// alone, which give the bits of kBf16's.
//
// A weight's high byte is its sign and the top seven bits of its exponent. Those seven are stored as an offset, modulo
// 128, from a base that the row's 64 weights in a tile share. An offset fits three bits unless its weight is over 2^14
// times smaller than the largest of them. So the upper four bits are kept apart, and are read only for a row whose base
// has kHasUpperBits set.
//
// A strip has its tiles, and then the upper bits of each. In the terms of ops/matrix.h:
//
//   a tile          low bytes[half][g][64], then nibbles[g][t][half][2] (words), then bases[g][half]
//   its upper bits  placed as the nibbles are
//
// A nibble has the sign above the offset's lower three bits. Column 16t + 4k + j is in byte j of word k % 2, in the low
// nibble for k below 2.

#include "ops/matrix.h"

namespace sluice::ops::split {

inline constexpr int kNibblesOffset = 8 * kTileBytesPerBit;
inline constexpr int kBasesOffset = 12 * kTileBytesPerBit;
inline constexpr int kTileBytes = kBasesOffset + kStripRows;
inline constexpr int kUpperBitsBytes = 4 * kTileBytesPerBit;
inline constexpr uint32_t kHasUpperBits = 0x80;
static_assert(kTileBytes == streamed_tile_bytes(WeightFormat::kSplitBf16));

// From the start of a strip of `tiles` tiles.
constexpr int upper_bits_offset(int tiles, int tile) { return tiles * kTileBytes + tile * kUpperBitsBytes; }

// Writes a strip from 16 rows of BF16 values.
void pack_strip(int columns, const std::byte* rows, std::byte* strip);

}  // namespace sluice::ops::split
