#include "ops/split_bf16.h"

#include <algorithm>
#include <cstring>

namespace sluice::ops::split {
namespace {

constexpr int kLaneColumns = 16;
constexpr int kLaneNibbleBytes = kLaneColumns / 2;
constexpr int kLargestShortOffset = 7;

using RowBytes = std::array<uint8_t, kTileColumns>;

void store_nibbles(const RowBytes& nibbles, size_t half, size_t g, std::byte* plane) {
  for (size_t t = 0; t < 4; ++t) {
    std::array<uint8_t, kLaneNibbleBytes> bytes{};
    const uint8_t* own = &nibbles[t * kLaneColumns];
    for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = own[i] | own[bytes.size() + i] << 4;
    std::memcpy(plane + ((g * 4 + t) * 2 + half) * bytes.size(), bytes.data(), bytes.size());
  }
}

void pack_row(const std::byte* values, size_t half, size_t g, std::byte* tile, std::byte* upper_bits) {
  std::array<uint16_t, kTileColumns> bits{};
  std::memcpy(bits.data(), values, sizeof bits);
  uint16_t largest = 0;
  for (const uint16_t weight : bits) largest = std::max<uint16_t>(largest, weight & 0x7FFF);
  const int base = std::max((largest >> 8) - kLargestShortOffset, 0);

  RowBytes low{};
  RowBytes nibbles{};
  RowBytes upper{};
  uint8_t any_upper = 0;
  for (size_t column = 0; column < bits.size(); ++column) {
    const int offset = ((bits[column] >> 8) - base) & 0x7F;
    low[column] = bits[column] & 0xFF;
    nibbles[column] = (bits[column] >> 15) << 3 | (offset & kLargestShortOffset);
    any_upper |= upper[column] = offset >> 3;
  }
  std::memcpy(tile + (half * kHalfStripRows + g) * kTileColumns, low.data(), low.size());
  store_nibbles(nibbles, half, g, tile + kNibblesOffset);
  store_nibbles(upper, half, g, upper_bits);
  tile[kBasesOffset + g * 2 + half] = static_cast<std::byte>(base | (any_upper != 0 ? kHasUpperBits : 0));
}

}  // namespace

void pack_strip(int columns, const std::byte* rows, std::byte* strip) {
  const int tiles = columns / kTileColumns;
  for (size_t row = 0; row < kStripRows; ++row) {
    for (int tile = 0; tile < tiles; ++tile) {
      pack_row(rows + (row * tiles + tile) * kTileColumns * sizeof(Bf16), row / kHalfStripRows, row % kHalfStripRows,
               strip + ptrdiff_t{tile} * kTileBytes, strip + upper_bits_offset(tiles, tile));
    }
  }
}

}  // namespace sluice::ops::split
