#include "ops/pack.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ops/ggml.h"
#include "ops/split_bf16.h"
#include "ops/trellis.h"

namespace sluice::ops {
namespace {

// Nibbles 0 1 2 3 4 5 6 7 of each 32-bit word become 0 2 4 6 1 3 5 7.
uint64_t separate_even_and_odd(uint64_t nibbles) {
  uint64_t moved = (nibbles ^ (nibbles >> 4)) & 0x00F000F000F000F0;
  nibbles ^= moved ^ (moved << 4);
  moved = (nibbles ^ (nibbles >> 8)) & 0x0000FF000000FF00;
  return nibbles ^ moved ^ (moved << 8);
}

// The 16 codes of three bits at `from`, in a nibble each.
uint64_t spread_to_nibbles(const std::byte* from) {
  uint64_t codes = 0;
  std::memcpy(&codes, from, 6);
  codes = (codes & 0xFFFFFF000000) << 8 | (codes & 0xFFFFFF);
  codes = (codes & 0x00FFF00000FFF000) << 4 | (codes & 0x00000FFF00000FFF);
  codes = (codes & 0x0FC00FC00FC00FC0) << 2 | (codes & 0x003F003F003F003F);
  return (codes & 0x3838383838383838) << 1 | (codes & 0x0707070707070707);
}

// Half 0 must come first, since half 1 adds to its words.
void pack_affine3_lane(const std::byte* codes, size_t half, std::byte* lane_words) {
  const uint64_t nibbles = separate_even_and_odd(spread_to_nibbles(codes));
  const auto low = static_cast<uint32_t>(nibbles);
  const auto high = static_cast<uint32_t>(nibbles >> 32);
  std::array words{low, high, low};
  for (size_t i = 0; i < words.size(); ++i) {
    std::byte* place = lane_words + i * kTileBytesPerBit;
    if (half == 1) {
      if (i < 2) std::memcpy(&words[i], place, sizeof(uint32_t));
      words[i] |= high << (3 - i) & 0x88888888;
    }
    std::memcpy(place, &words[i], sizeof(uint32_t));
  }
}

// pack_codes() and pack_scales() place the 64 columns of row g + 8 * half in a tile.
template <WeightFormat kFormat>
void pack_codes(const std::byte* codes, size_t half, size_t g, std::byte* tile) {
  if constexpr (code_bits(kFormat) == 16) {
    for (size_t t = 0; t < 4; ++t) {
      for (size_t i = 0; i < 2; ++i) {
        std::memcpy(tile + (((half * 2 + i) * 8 + g) * 4 + t) * 16, codes + (t * 2 + i) * 16, 16);
      }
    }
  } else if constexpr (code_bits(kFormat) == 8) {
    std::memcpy(tile + (half * 8 + g) * 64, codes, 64);
  } else if constexpr (code_bits(kFormat) == 4) {
    std::array<uint64_t, 4> blocks{};
    std::memcpy(blocks.data(), codes, sizeof blocks);
    for (uint64_t& block : blocks) block = separate_even_and_odd(block);
    for (size_t t = 0; t < 4; ++t) std::memcpy(tile + ((g * 4 + t) * 2 + half) * 8, &blocks[t], 8);
  } else {
    static_assert(code_bits(kFormat) == 3, "codes of this width have no place in a tile");
    for (size_t t = 0; t < 4; ++t) pack_affine3_lane(codes + t * 6, half, tile + (g * 4 + t) * sizeof(uint32_t));
  }
}

// `offset` is that of the tile's first scale among the stored ones.
template <WeightFormat kFormat>
void pack_scales(const StoredRows& source, size_t offset, size_t half, size_t g, std::byte* tile_scales) {
  if constexpr (is_affine(kFormat)) {
    std::memcpy(tile_scales + (g * 4 + half) * sizeof(Bf16), source.scales + offset, sizeof(Bf16));
    std::memcpy(tile_scales + (g * 4 + 2 + half) * sizeof(Bf16), source.biases + offset, sizeof(Bf16));
  } else if constexpr (constexpr size_t kBlocks = tile_scale_bytes(kFormat) / kStripRows; kBlocks > 0) {
    for (size_t block = 0; block < kBlocks; ++block) {
      tile_scales[(g * kBlocks + block) * 2 + half] = source.scales[offset + block];
    }
  }
}

// `source` is a copy, which the stores cannot alias.
template <WeightFormat kFormat>
void pack_half_strip(int columns, const StoredRows source, size_t first_row, size_t half, std::byte* strip) {
  for (size_t g = 0; g < kHalfStripRows; ++g) {
    const std::byte* codes = source.codes + (first_row + g) * stored_code_bytes(kFormat, columns);
    const size_t row_scales = (first_row + g) * stored_scale_bytes(kFormat, columns, source.group);
    std::byte* tile = strip;
    for (int column = 0; column < columns; column += kTileColumns, tile += tile_bytes(kFormat)) {
      pack_codes<kFormat>(codes + stored_code_bytes(kFormat, column), half, g, tile);
      pack_scales<kFormat>(source, row_scales + stored_scale_bytes(kFormat, column, source.group), half, g,
                           tile + tile_code_bytes(kFormat));
    }
  }
}

// Fills one half of every strip, taking 8 source rows and then moving `row_step` on.
void pack_halves(const MatrixShape& shape, const StoredRows& source, size_t first_row, size_t row_step, size_t half,
                 std::byte* out) {
  const size_t scale_bytes = sizeof(float) * output_scales_per_strip(shape.format) / 2;
  for (size_t strip = 0; strip < static_cast<size_t>(shape.strips()); ++strip) {
    const size_t row = first_row + strip * row_step;
    std::byte* place = out + strip * shape.strip_bytes();
    if (is_ggml(shape.format)) {
      const std::byte* rows = source.codes + row * stored_code_bytes(shape.format, shape.columns);
      ggml::pack_half_strip(shape.format, shape.columns, rows, static_cast<int>(half), place);
    } else {
      with_format(shape.format,
                  [&](auto format) { pack_half_strip<format()>(shape.columns, source, row, half, place); });
    }
    const void* scales = &source.output_scale;
    if (traits_of(shape.format).output_scale == OutputScale::kPerRow) scales = source.scales + row * sizeof(float);
    std::memcpy(out + shape.output_scales_offset() + (strip * 2 + half) * scale_bytes, scales, scale_bytes);
  }
}

// Written without an early exit, so that it vectorises.
template <typename Word>
Word largest_word(std::span<const std::byte> bytes, Word mask) {
  Word largest = 0;
  for (size_t offset = 0; offset + sizeof(Word) <= bytes.size(); offset += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, bytes.data() + offset, sizeof word);
    largest = std::max<Word>(largest, word & mask);
  }
  return largest;
}

}  // namespace

void pack_matrix(const MatrixShape& shape, const StoredRows& rows, std::byte* out) {
  if (shape.format == WeightFormat::kSplitBf16) {
    const size_t stored_bytes = kStripRows * stored_code_bytes(shape.format, shape.columns);
    for (size_t strip = 0; strip < static_cast<size_t>(shape.strips()); ++strip) {
      split::pack_strip(shape.columns, rows.codes + strip * stored_bytes, out + strip * shape.strip_bytes());
    }
    return;
  }
  pack_halves(shape, rows, 0, kStripRows, 0, out);
  pack_halves(shape, rows, kHalfStripRows, kStripRows, 1, out);
}

void pack_gated_matrix(const MatrixShape& shape, const StoredRows& gate, const StoredRows& up, std::byte* out) {
  pack_halves(shape, gate, 0, kHalfStripRows, 0, out);
  pack_halves(shape, up, 0, kHalfStripRows, 1, out);
}

// A block's stream takes each little-endian word from its top bit down, so byte i of the stream is stored at i ^ 3.
void pack_trellis(const TrellisModule& module, int columns, const std::byte* blocks, std::byte* out) {
  constexpr size_t kBlocksPerTile = kTileColumns / kStripRows;
  const size_t bits = module.bits;
  const size_t block_bytes = kTrellisLanes * bits;
  const size_t strips = module.rows / kStripRows;
  const size_t column_step = strips * block_bytes;
  for (size_t strip = 0; strip < strips; ++strip) {
    for (size_t first = 0; first < static_cast<size_t>(columns / kStripRows); first += kBlocksPerTile) {
      const std::byte* from = blocks + first * column_step + strip * block_bytes;
      for (size_t plane = 0; plane < bits; ++plane) {
        for (size_t lane = 0; lane < kTrellisLanes; ++lane) {
          const size_t place = ((lane + 1) * bits - 1 - plane) ^ 3;
          for (size_t block = 0; block < kBlocksPerTile; ++block) *out++ = from[block * column_step + place];
        }
      }
    }
  }
}

// Of 16 codes, GGUF has the first eight in the low nibbles. ggml reads the scale that is NaN in E4M3 as zero.
void separate_gguf_nvfp4(std::span<const std::byte> blocks, std::byte* codes, std::byte* scales) {
  const auto in_order = [](uint64_t low_nibbles) {
    low_nibbles &= 0x0F0F0F0F0F0F0F0F;
    low_nibbles = (low_nibbles | low_nibbles >> 4) & 0x00FF00FF00FF00FF;
    low_nibbles = (low_nibbles | low_nibbles >> 8) & 0x0000FFFF0000FFFF;
    return (low_nibbles | low_nibbles >> 16) & 0xFFFFFFFF;
  };
  for (size_t offset = 0; offset < blocks.size(); offset += kGgufNvfp4BlockBytes) {
    for (size_t i = 0; i < 4; ++i, codes += sizeof(uint64_t)) {
      *scales++ = blocks[offset + i] == std::byte{0x7F} ? std::byte{0} : blocks[offset + i];
      uint64_t word = 0;
      std::memcpy(&word, &blocks[offset + 4 + i * sizeof word], sizeof word);
      word = in_order(word) | in_order(word >> 4) << 32;
      std::memcpy(codes, &word, sizeof word);
    }
  }
}

std::optional<std::string_view> find_bad_code(WeightFormat format, std::span<const std::byte> codes) {
  if (is_ggml(format) && !ggml::has_finite_scales(format, codes)) return "a scale that is not finite";
  if (traits_of(format).codes == CodeType::kE4m3 && largest_word<uint8_t>(codes, 0x7F) == 0x7F) return "a NaN code";
  return std::nullopt;
}

std::optional<std::string_view> find_bad_scale(WeightFormat format, std::span<const std::byte> scales) {
  const auto fault_if = [](bool bad, std::string_view fault) { return bad ? std::optional(fault) : std::nullopt; };
  switch (traits_of(format).scales) {
    case ScaleType::kE8m0:
      return fault_if(largest_word<uint8_t>(scales, 0xFF) > kMaxMxfp8ScaleByte, "a scale that is NaN or above 2^7");
    case ScaleType::kE4m3:
      return fault_if(largest_word<uint8_t>(scales, 0xFF) >= 0x7F, "a scale that is NaN or negative");
    case ScaleType::kBf16AndBias:
      return fault_if(largest_word<uint16_t>(scales, 0x7FFF) >= to_bf16(128).bits,
                      "a value that is NaN, or 2^7 or more in magnitude");
    case ScaleType::kF32:
      return fault_if(largest_word<uint32_t>(scales, 0x7FFFFFFF) >= 0x7F800000, "a scale that is not finite");
    case ScaleType::kF16:
      return fault_if(largest_word<uint16_t>(scales, 0x7FFF) >= 0x7C00, "a scale that is not finite");
    case ScaleType::kNone:
      break;
  }
  return std::nullopt;
}

}  // namespace sluice::ops
