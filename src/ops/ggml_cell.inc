// How a cell's fields (ggml_layout.inc) become its codes and scales, for every back end, in the part of the language
// that C++ and GLSL share. ops/pack_ggml.cpp does the reverse. The includer defines:
//
//   Word           32 unsigned bits, or a vector of them with a lane for each cell
//   Codebook       a type's rows, and codebook_row(Codebook, Word)
//   GGML_FUNCTION  what has a function inlined, so that `type` is a constant

struct CellFields {
  Word at[kMostPlanes];
};

// Weight i is d * scale * scale_factor() * (code i - code_bias()) - m * minimum.
struct Cell {
  Word codes[4];  // a byte for each weight in order, or where there are levels a nibble, in the first two words
  Word scale;     // signed
  Word minimum;
};

// Sixteen bits become the lowest two of each of eight nibbles. The others are left with rubbish.
GGML_FUNCTION Word spread_bits(Word bits) { return bits | (bits << 14); }

// Seven signs become one bit of each nibble, with an eighth that makes their parity even. The first product copies sign
// 2 6 3 0 4 1 5 to nibble 0 1 2 3 4 5 6, and the second adds those up in the last.
GGML_FUNCTION Word spread_signs(Word signs, int bit) {
  const Word seven = ((signs & 127U) * (0x00204081U << (bit - 2))) & (0x01111111U << bit);
  return seven | ((seven * 0x11111111U) & (0x10000000U << bit));
}

// Bit `from` of each byte or nibble, as bit `to`.
GGML_FUNCTION Word moved_bits(Word word, int from, int to, uint lowest_bits) {
  return (from > to ? word >> (from - to) : word << (to - from)) & (lowest_bits << to);
}

GGML_FUNCTION Word nibbles_as_bytes(Word first, Word second, int quad) {
  return ((quad < 2 ? first : second) >> (4 * (quad % 2))) & 0x0F0F0F0FU;
}

GGML_FUNCTION Word two_bit_codes(Word word, int quad) { return (word >> (2 * quad)) & 0x03030303U; }

GGML_FUNCTION Word top_bits(Word bits, int quad, int to) {
  return moved_bits(spread_bits(bits), quad % 2 + 4 * (quad / 2), to, 0x01010101U);
}

// Weights 4 * quad to 4 * quad + 3, in a type without levels.
GGML_FUNCTION Word decode_bytes(int type, CellFields f, int quad) {
  if (type == kQ80) return f.at[1 + quad];
  if (type == kQ2K) return two_bit_codes(f.at[2], quad);
  if (type == kQ3K) return two_bit_codes(f.at[4], quad) | top_bits(f.at[3], quad, 2);
  if (type == kQ4K) return nibbles_as_bytes(f.at[3], f.at[4], quad);
  if (type == kQ5K) return nibbles_as_bytes(f.at[4], f.at[5], quad) | top_bits(f.at[3], quad, 4);
  return nibbles_as_bytes(f.at[3], f.at[4], quad) | moved_bits(f.at[2], 2 * quad, 4, 0x03030303U);
}

GGML_FUNCTION Word byte_of(Word word, int index) { return (word >> (8 * index)) & 255U; }

// Weights 8 * part to 8 * part + 7, in a type with levels. `odd` is 1 in the second cell of a pair.
GGML_FUNCTION Word decode_nibbles(int type, CellFields f, int part, Word odd, Codebook book) {
  if (type == kIq4Xs) return f.at[3 + part];
  if (type == kIq3S) {
    const Word first = byte_of(f.at[4], 2 * part) | moved_bits(f.at[2], 2 * part, 8, 1U);
    const Word second = byte_of(f.at[4], 2 * part + 1) | moved_bits(f.at[2], 2 * part + 1, 8, 1U);
    return codebook_row(book, first) | (codebook_row(book, second) << 16) |
           moved_bits(spread_bits(f.at[3]), part, 3, 0x11111111U);
  }
  if (type == kIq3Xxs) {
    return codebook_row(book, byte_of(f.at[2], 2 * part)) | (codebook_row(book, byte_of(f.at[2], 2 * part + 1)) << 16) |
           spread_signs((f.at[1] >> (odd * 14U)) >> (7 * part), 3);
  }
  if (type == kIq2S) {
    return codebook_row(book, byte_of(f.at[2], part) | moved_bits(f.at[1], 2 * part, 8, 3U)) |
           moved_bits(spread_bits(f.at[2] >> 16), part, 2, 0x11111111U);
  }
  if (type == kIq2Xs) {
    return codebook_row(book, (f.at[2] >> (16 * part)) & 511U) | spread_signs(f.at[2] >> (16 * part + 9), 2);
  }
  if (type == kIq2Xxs) {
    return codebook_row(book, byte_of(f.at[2], part)) | spread_signs((f.at[1] >> (odd * 14U)) >> (7 * part), 2);
  }
  if (type == kIq1M) {
    return codebook_row(book, byte_of(f.at[4], part) | moved_bits(f.at[3], 4 * part, 8, 7U)) |
           (((f.at[3] >> (4 * part + 3)) & 1U) * 0x44444444U);
  }
  return codebook_row(book, byte_of(f.at[2], part) | moved_bits(f.at[1] >> (odd * 6U), 3 * part, 8, 7U)) |
         ((f.at[1] >> 15) * 0x44444444U);
}

GGML_FUNCTION Word decode_scale(int type, CellFields f) {
  if (type == kQ80) return (f.at[0] & 0U) + 1U;
  if (type == kQ2K) return f.at[1] & 15U;
  if (type == kQ3K || type == kIq4Xs) return ((f.at[1] << 4) | f.at[2]) - 32U;
  if (type == kQ4K || type == kQ5K) return f.at[2] & 63U;
  if (type == kQ6K) return f.at[1] - 128U;
  if (type == kIq3S || type == kIq2Xs) return (f.at[1] << 1) + 1U;
  if (type == kIq3Xxs || type == kIq2Xxs) return (f.at[1] >> 27) | 1U;
  if (type == kIq2S) return (f.at[1] >> 3) | 1U;
  if (type == kIq1M) return (f.at[1] << 3) | (f.at[2] << 1) | 1U;
  return ((f.at[1] >> 11) & 14U) | 1U;
}

GGML_FUNCTION Cell decode_cell(int type, CellFields f, Word odd, Codebook book) {
  const bool has_levels = level_count(type) > 0;
  Cell cell;
  cell.codes[0] = has_levels ? decode_nibbles(type, f, 0, odd, book) : decode_bytes(type, f, 0);
  cell.codes[1] = has_levels ? decode_nibbles(type, f, 1, odd, book) : decode_bytes(type, f, 1);
  cell.codes[2] = has_levels ? odd & 0U : decode_bytes(type, f, 2);
  cell.codes[3] = has_levels ? odd & 0U : decode_bytes(type, f, 3);
  cell.scale = decode_scale(type, f);
  cell.minimum = !has_minimum(type) ? odd & 0U : type == kQ2K ? f.at[1] >> 4 : (f.at[1] << 2) | (f.at[2] >> 6);
  return cell;
}
