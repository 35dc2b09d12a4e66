// ggml's types: how a cell of a superblock (ops/ggml.h) is loaded and decoded. The includer declares kFormat.

#define GGML_CONSTANT
#include "ggml_layout.inc"

#define Word uint
#define Codebook Address
#define GGML_FUNCTION
uint codebook_row(Address book, uint row) { return load_word(book, int(row)); }
#include "ggml_cell.inc"

// Each weight is codes * scale - minimum, and the product does not round.
struct GgmlCell {
  vec4 codes[4];
  float scale;
  float minimum;
};

int superblock_bytes() { return plane_offset(kFormat, kMostPlanes); }

uint load_field(Address superblock, int plane, int cell) {
  const int bits = field_bits(plane_kind(kFormat, plane));
  if (bits == 0) return 0u;
  const int bit = 8 * plane_offset(kFormat, plane) + field_first_bit(plane_kind(kFormat, plane), cell);
  const uint word = load_word(superblock, bit >> 5);
  return bits == 32 ? word : bitfieldExtract(word, bit & 31, bits);
}

uint level_of(uint nibble) {
  const uint lower = (nibble & 4u) == 0u ? level_word(kFormat, 0) : level_word(kFormat, 1);
  const uint upper = (nibble & 4u) == 0u ? level_word(kFormat, 2) : level_word(kFormat, 3);
  return bitfieldExtract(level_count(kFormat) == 16 && nibble >= 8u ? upper : lower, 8 * int(nibble & 3u), 8);
}

// Some drivers flush a subnormal fp16, which the scales of real files often are.
float from_ggml_half(uint bits) {
  const uint magnitude = bits & 0x7FFFu;
  const float value = magnitude < 0x400u ? float(magnitude) / 16777216.0 : unpackHalf2x16(magnitude).x;
  return (bits & 0x8000u) == 0u ? value : -value;
}

GgmlCell load_ggml_cell(Address superblock, int index, Address codebooks) {
  CellFields fields;
  [[unroll]] for (int plane = 0; plane < kMostPlanes; ++plane)
    fields.at[plane] = load_field(superblock, plane, index);
  const Cell cell = decode_cell(kFormat, fields, uint(index >> 1 & 1), advance(codebooks, 4 * codebook_start(kFormat)));
  GgmlCell result;
  [[unroll]] for (int i = 0; i < 16; ++i) {
    const uint code = level_count(kFormat) > 0 ? level_of(bitfieldExtract(cell.codes[i / 8], 4 * (i % 8), 4))
                                               : bitfieldExtract(cell.codes[i / 4], 8 * (i % 4), 8);
    result.codes[i / 4][i % 4] = float(int(code) - code_bias(kFormat));
  }
  result.scale = from_ggml_half(fields.at[0]) * scale_factor(kFormat) * float(int(cell.scale));
  result.minimum = has_minimum(kFormat) ? from_ggml_half(fields.at[0] >> 16) * float(cell.minimum) : 0.0;
  return result;
}

vec4 ggml_weights(GgmlCell cell, int quad) { return fma(cell.codes[quad], vec4(cell.scale), vec4(-cell.minimum)); }
