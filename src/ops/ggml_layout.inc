// Where the bits of each of ggml's types lie in a superblock (ops/ggml.h), in the part of the language that C++ and
// GLSL share. The includer defines GGML_CONSTANT as what makes a function one of constants.

// WeightFormat
const int kQ80 = 9;
const int kQ2K = 10;
const int kQ3K = 11;
const int kQ4K = 12;
const int kQ5K = 13;
const int kQ6K = 14;
const int kIq4Xs = 15;
const int kIq3S = 16;
const int kIq3Xxs = 17;
const int kIq2S = 18;
const int kIq2Xs = 19;
const int kIq2Xxs = 20;
const int kIq1M = 21;
const int kIq1S = 22;

const int kSuperblockCells = 256;
const int kMostPlanes = 6;

// A plane has a field for each cell, for each pair of cells that are 32 neighbouring weights, or for each row. The
// number is the field's width in bits.
const int kCell1 = 1;
const int kCell2 = 2;
const int kCell4 = 3;
const int kCell8 = 4;
const int kCell16 = 5;
const int kCell32 = 6;
const int kPair2 = 8 + kCell2;
const int kPair4 = 8 + kCell4;
const int kPair8 = 8 + kCell8;
const int kPair16 = 8 + kCell16;
const int kPair32 = 8 + kCell32;
const int kRow16 = 16 + kCell16;
const int kRow32 = 16 + kCell32;

GGML_CONSTANT int plane_list(int a, int b, int c, int d, int e, int f) {
  return a | b << 5 | c << 10 | d << 15 | e << 20 | f << 25;
}

// The first plane has ggml's fp16 `d`, and then `m` if there is one. The last is kCell16 or kCell32.
GGML_CONSTANT int planes_of(int type) {
  if (type == kQ80) return plane_list(kPair16, kCell32, kCell32, kCell32, kCell32, 0);
  if (type == kQ2K) return plane_list(kRow32, kCell8, kCell32, 0, 0, 0);
  if (type == kQ3K) return plane_list(kRow16, kCell2, kCell4, kCell16, kCell32, 0);
  if (type == kQ4K) return plane_list(kRow32, kPair4, kPair8, kCell32, kCell32, 0);
  if (type == kQ5K) return plane_list(kRow32, kPair4, kPair8, kCell16, kCell32, kCell32);
  if (type == kQ6K) return plane_list(kRow16, kCell8, kCell32, kCell32, kCell32, 0);
  if (type == kIq4Xs) return plane_list(kRow16, kPair2, kPair4, kCell32, kCell32, 0);
  if (type == kIq3S) return plane_list(kRow16, kPair4, kCell4, kCell16, kCell32, 0);
  if (type == kIq3Xxs) return plane_list(kRow16, kPair32, kCell32, 0, 0, 0);
  if (type == kIq2S) return plane_list(kRow16, kCell8, kCell32, 0, 0, 0);
  if (type == kIq2Xs) return plane_list(kRow16, kCell4, kCell32, 0, 0, 0);
  if (type == kIq2Xxs) return plane_list(kRow16, kPair32, kCell16, 0, 0, 0);
  if (type == kIq1M) return plane_list(kRow16, kCell1, kCell2, kCell8, kCell16, 0);
  return plane_list(kRow16, kPair16, kCell16, 0, 0, 0);
}

GGML_CONSTANT int plane_kind(int type, int plane) { return planes_of(type) >> (5 * plane) & 31; }
GGML_CONSTANT int field_bits(int kind) { return (1 << (kind & 7)) >> 1; }  // 0 past the last plane
GGML_CONSTANT int plane_bytes(int kind) { return field_bits(kind) * (kind < 8 ? 32 : kind < 16 ? 16 : 2); }

// Plane kMostPlanes begins where the superblock ends.
GGML_CONSTANT int plane_offset(int type, int plane) {
  return (plane > 0 ? plane_bytes(plane_kind(type, 0)) : 0) + (plane > 1 ? plane_bytes(plane_kind(type, 1)) : 0) +
         (plane > 2 ? plane_bytes(plane_kind(type, 2)) : 0) + (plane > 3 ? plane_bytes(plane_kind(type, 3)) : 0) +
         (plane > 4 ? plane_bytes(plane_kind(type, 4)) : 0) + (plane > 5 ? plane_bytes(plane_kind(type, 5)) : 0);
}

// Within its plane. The two halves' fields are always neighbours.
GGML_CONSTANT int field_first_bit(int kind, int cell) {
  return field_bits(kind) * (kind < 8 ? cell : (kind < 16 ? cell >> 2 : cell >> 3 & 7) * 2 + (cell & 1));
}

GGML_CONSTANT bool has_minimum(int type) { return type == kQ2K || type == kQ4K || type == kQ5K; }

GGML_CONSTANT int cells_per_scale(int type) {
  return type == kQ2K || type == kQ3K || type == kQ6K || type == kIq2S || type == kIq2Xs || type == kIq1M ? 1 : 2;
}

// What makes `d` times a cell's integer scale the step between its codes.
GGML_CONSTANT float scale_factor(int type) { return type > kIq3Xxs ? 0.125F : type == kIq3Xxs ? 0.25F : 1.0F; }

// A code is a byte, less this.
GGML_CONSTANT int code_bias(int type) {
  return type == kQ80 || type == kIq4Xs ? 128 : type > kIq4Xs ? 64 : type == kQ6K ? 32 : type == kQ3K ? 4 : 0;
}

// The IQ types decode to nibbles, which choose among 8 or 16 such bytes.
GGML_CONSTANT int level_count(int type) { return type < kIq4Xs ? 0 : type <= kIq3Xxs ? 16 : 8; }

// Levels 4 * word to 4 * word + 3. The upper half are the lower with the other sign, or in IQ1 the other offset.
GGML_CONSTANT uint level_word(int type, int word) {
  if (type == kIq4Xs) return word == 0 ? 0x3F2D1801U : word == 1 ? 0x766A5D4FU : word == 2 ? 0xA6998D81U : 0xF1D9C5B5U;
  if (type == kIq3S) return word == 0 ? 0x47454341U : word == 1 ? 0x4F4D4B49U : word == 2 ? 0x393B3D3FU : 0x31333537U;
  if (type == kIq3Xxs) return word == 0 ? 0x5C544C44U : word == 1 ? 0x7E746C64U : word == 2 ? 0x242C343CU : 0x020C141CU;
  if (type < kIq1M) return word == 0 ? 0x006B5948U : 0x00152738U;
  return word == 0 ? 0x00494139U : 0x00473F37U;
}

// A type's part of the words that cmake/GgmlCodebooks.cmake writes.
const int kCodebookWords = 4608;
GGML_CONSTANT int codebook_rows(int type) {
  if (type <= kIq4Xs) return 0;
  return type >= kIq1M ? 2048 : type == kIq2S ? 1024 : type == kIq3S || type == kIq2Xs ? 512 : 256;
}
GGML_CONSTANT int codebook_start(int type) {
  if (type <= kIq3S) return 0;
  return type == kIq3Xxs ? 512 : type == kIq2S ? 768 : type == kIq2Xs ? 1792 : type == kIq2Xxs ? 2304 : 2560;
}
