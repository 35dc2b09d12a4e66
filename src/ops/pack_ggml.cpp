// Rearranges ggml's stored blocks into the planes of ggml_layout.inc, as ggml_cell.inc reads them.

#include <array>
#include <cstring>

#include "ops/ggml.h"

namespace sluice::ops::ggml {
namespace {

using Fields = std::array<uint32_t, kMostPlanes>;
using Quads = std::array<uint32_t, 4>;  // a byte for each of a cell's weights

constexpr int kQ80BlockBytes = 34;

// The stored bytes of 256 weights.
class StoredBlock {
 public:
  explicit StoredBlock(const std::byte* bytes) : bytes_(bytes) {}

  uint32_t u8(int offset) const { return read<uint8_t>(offset); }
  uint32_t u16(int offset) const { return read<uint16_t>(offset); }
  uint32_t u32(int offset) const { return read<uint32_t>(offset); }
  // Field `index` of an array of fields of 1, 2 or 4 bits.
  uint32_t field(int offset, int bits, int index) const {
    return u8(offset + index * bits / 8) >> (index * bits % 8) & ((1 << bits) - 1);
  }
  // The same bits of each of 16 bytes.
  Quads slice(int offset, int first_bit, int bits) const {
    Quads quads{};
    for (int i = 0; i < 4; ++i) quads[i] = u32(offset + 4 * i) >> first_bit & ((1U << bits) - 1) * 0x01010101U;
    return quads;
  }

 private:
  template <typename T>
  T read(int offset) const {
    T value = 0;
    std::memcpy(&value, bytes_ + offset, sizeof value);
    return value;
  }

  const std::byte* bytes_;
};

// The reverse of spread_bits().
uint32_t gathered_bits(uint32_t spread) { return (spread & 0x3333) | (spread >> 14 & 0xCCCC); }

uint32_t top_bits_field(const Quads& bits) {
  return gathered_bits(bits[0] | bits[1] << 1 | bits[2] << 4 | bits[3] << 5);
}

// Cell h's two-bit codes, from the 64 bytes that Q2_K, Q3_K and Q6_K keep them in.
uint32_t two_bit_field(const StoredBlock& block, int offset, int h) {
  const Quads codes = block.slice(offset + 32 * (h / 8) + 16 * (h % 2), 2 * (h / 2 % 4), 2);
  return codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6;
}

// Eight bytes' low nibbles, in order.
uint32_t as_nibbles(uint32_t first, uint32_t second) {
  const auto four = [](uint32_t bytes) {
    const uint32_t pairs = bytes | bytes >> 4;
    return (pairs & 0xFF) | (pairs >> 8 & 0xFF00);
  };
  return four(first) | four(second) << 16;
}

// Sixteen signs, in order.
uint32_t signs_field(uint32_t signs) {
  const auto in_nibbles = [](uint32_t eight) {
    eight = (eight | eight << 12) & 0x000F000F;
    eight = (eight | eight << 6) & 0x03030303;
    return (eight | eight << 3) & 0x11111111;
  };
  return gathered_bits(in_nibbles(signs & 0xFF) | in_nibbles(signs >> 8) << 1);
}

// Seven signs, in the order that spread_signs() takes.
constexpr auto kShuffledSigns = [] {
  constexpr std::array kPlaces{2, 6, 3, 0, 4, 1, 5};
  std::array<uint8_t, 128> shuffled{};
  for (size_t signs = 0; signs < shuffled.size(); ++signs) {
    for (size_t sign = 0; sign < kPlaces.size(); ++sign) shuffled[signs] |= (signs >> sign & 1) << kPlaces[sign];
  }
  return shuffled;
}();

uint32_t with_shuffled_signs(uint32_t word, std::initializer_list<int> first_bits) {
  for (const int bit : first_bits) word = (word & ~(127U << bit)) | uint32_t{kShuffledSigns[word >> bit & 127]} << bit;
  return word;
}

// The scale of pair j in Q4_K and Q5_K, with its minimum above it.
uint32_t scale_and_minimum(const StoredBlock& block, int j) {
  const auto s = [&](int index) { return block.u8(4 + index); };
  if (j < 4) return (s(j) & 63) | (s(j + 4) & 63) << 6;
  return (s(j + 4) & 15) | (s(j - 4) >> 6) << 4 | (s(j + 4) >> 4) << 6 | (s(j) >> 6) << 10;
}

// For cell h of the block's 16, which is in pair j.
template <int kType>
Fields fields_of(const StoredBlock& b, int h) {
  const int j = h / 2;
  const int odd = h % 2;
  if constexpr (kType == kQ80) {
    const auto codes = [&](int quad) { return b.u32(kQ80BlockBytes * j + 2 + 16 * odd + 4 * quad) ^ 0x80808080; };
    return {b.u16(kQ80BlockBytes * j), codes(0), codes(1), codes(2), codes(3)};
  } else if constexpr (kType == kQ2K) {
    return {b.u32(80), b.u8(h), two_bit_field(b, 16, h)};
  } else if constexpr (kType == kQ3K) {
    return {b.u16(108), b.field(104 + h % 4, 2, h / 4), b.field(96 + h % 8, 4, h / 8),
            top_bits_field(b.slice(16 * odd, j, 1)), two_bit_field(b, 32, h)};
  } else if constexpr (kType == kQ4K || kType == kQ5K) {
    const uint32_t scales = scale_and_minimum(b, j);
    const Quads low = b.slice((kType == kQ4K ? 16 : 48) + 32 * (j / 2) + 16 * odd, 4 * (j % 2), 4);
    const uint32_t first = low[0] | low[1] << 4;
    const uint32_t second = low[2] | low[3] << 4;
    if (kType == kQ4K) return {b.u32(0), scales >> 8, scales & 255, first, second};
    return {b.u32(0), scales >> 8, scales & 255, top_bits_field(b.slice(16 + 16 * odd, j, 1)), first, second};
  } else if constexpr (kType == kQ6K) {
    const Quads low = b.slice(64 * (h / 8) + 16 * (h % 4), 4 * (h / 4 % 2), 4);
    return {b.u16(208), b.u8(192 + h) ^ 0x80, two_bit_field(b, 128, h), low[0] | low[1] << 4, low[2] | low[3] << 4};
  } else if constexpr (kType == kIq4Xs) {
    const Quads codes = b.slice(8 + 16 * j, 4 * odd, 4);
    return {b.u16(0), b.field(2, 2, j), b.field(4, 4, j), as_nibbles(codes[0], codes[1]),
            as_nibbles(codes[2], codes[3])};
  } else if constexpr (kType == kIq3S) {
    return {b.u16(0), b.field(106, 4, j), b.field(66, 4, h), signs_field(b.u16(74 + 2 * h)), b.u32(2 + 4 * h)};
  } else if constexpr (kType == kIq3Xxs) {
    return {b.u16(0), with_shuffled_signs(b.u32(66 + 4 * j), {0, 7, 14, 21}), b.u32(2 + 4 * h)};
  } else if constexpr (kType == kIq2S) {
    return {b.u16(0), b.field(66, 4, h) | b.field(74, 4, h) << 4,
            b.u16(2 + 2 * h) | signs_field(b.u16(34 + 2 * h)) << 16};
  } else if constexpr (kType == kIq2Xs) {
    return {b.u16(0), b.field(66, 4, h), with_shuffled_signs(b.u32(2 + 4 * h), {9, 25})};
  } else if constexpr (kType == kIq2Xxs) {
    return {b.u16(0), with_shuffled_signs(b.u32(6 + 8 * j), {0, 7, 14, 21}), b.u16(2 + 8 * j + 2 * odd)};
  } else if constexpr (kType == kIq1M) {
    const uint32_t d = b.u8(49) >> 4 | (b.u8(51) & 0xF0) | (b.u8(53) & 0xF0) << 4 | (b.u8(55) & 0xF0) << 8;
    const uint32_t scale = b.u16(48 + 2 * (h / 4)) >> (3 * (h % 4)) & 7;
    return {d, scale >> 2, scale & 3, b.u8(32 + h), b.u16(2 * h)};
  } else {
    return {b.u16(0), b.u16(34 + 2 * j), b.u16(2 + 2 * h)};
  }
}

// Narrow fields share their bytes with the other half's, which are left as they are.
template <int kKind>
void store_field(std::byte* plane, int cell, uint32_t value) {
  constexpr int kBits = field_bits(kKind);
  const int bit = field_first_bit(kKind, cell);
  if constexpr (kBits >= 8) {
    std::memcpy(plane + bit / 8, &value, kBits / 8);
  } else if constexpr (kBits > 0) {
    const auto mask = static_cast<std::byte>(((1 << kBits) - 1) << bit % 8);
    plane[bit / 8] = (plane[bit / 8] & ~mask) | static_cast<std::byte>(value << bit % 8);
  }
}

template <int kType, int... kPlanes>
void pack_block(const StoredBlock& block, int first_cell, std::byte* superblock,
                std::integer_sequence<int, kPlanes...> /*planes*/) {
  for (int tile = 0; tile < kSuperblockTiles; ++tile) {
    for (int t = 0; t < 4; ++t) {
      const Fields fields = fields_of<kType>(block, 4 * tile + t);
      const int cell = first_cell + kTileCells * tile + 2 * t;
      (store_field<plane_kind(kType, kPlanes)>(superblock + plane_offset(kType, kPlanes), cell, fields[kPlanes]), ...);
    }
  }
}

template <int kType>
void pack_rows(int blocks, const std::byte* rows, int half, std::byte* strip) {
  constexpr size_t kStoredBytes = superblock_bytes(kType) / kStripRows;
  for (int block = 0; block < blocks; ++block, strip += superblock_bytes(kType)) {
    for (int g = 0; g < kHalfStripRows; ++g) {
      pack_block<kType>(StoredBlock(rows + (g * blocks + block) * kStoredBytes), 8 * g + half, strip,
                        std::make_integer_sequence<int, kMostPlanes>());
    }
  }
}

template <int kType>
bool are_finite(std::span<const std::byte> blocks) {
  constexpr size_t kStoredBytes = kType == kQ80 ? kQ80BlockBytes : superblock_bytes(kType) / kStripRows;
  for (size_t offset = 0; offset + kStoredBytes <= blocks.size(); offset += kStoredBytes) {
    const uint32_t halves = fields_of<kType>(StoredBlock(&blocks[offset]), 0)[0];
    if ((halves & 0x7C00) == 0x7C00 || (halves & 0x7C000000) == 0x7C000000) return false;
  }
  return true;
}

}  // namespace

std::span<const uint32_t, kCodebookWords> codebooks() {
  static constexpr uint32_t kWords[] = {
  // NOLINT(modernize-avoid-c-arrays): the span checks its length
#include "generated/ggml_codebooks.inc"
  };
  return kWords;
}

void pack_half_strip(WeightFormat format, int columns, const std::byte* rows, int half, std::byte* strip) {
  with_type(format, [&](auto type) { pack_rows<type()>(columns / kSuperblockColumns, rows, half, strip); });
}

bool has_finite_scales(WeightFormat format, std::span<const std::byte> blocks) {
  return with_type(format, [&](auto type) { return are_finite<type()>(blocks); });
}

}  // namespace sluice::ops::ggml
