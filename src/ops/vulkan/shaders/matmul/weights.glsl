// The weight formats: how a tile of ops/matrix.h is dequantized, exactly, and how a strip's outputs are written.

layout(constant_id = 0) const int kFormat = kBf16Weights;

// Only a shader that is compiled with this takes ggml's types, since a driver is slow to find their code unused.
#ifdef GGML_WEIGHTS
#include "matmul/ggml.glsl"
Address ggml_codebooks() { return args.input_exponents; }
#endif

const bool kIsAffine = kFormat == kAffine3 || kFormat == kAffine4 || kFormat == kAffine8;

int tile_code_bytes() {
  if (kFormat == kBf16Weights) return 2048;
  if (kFormat == kMxfp8 || kFormat == kFp8 || kFormat == kAffine8) return 1024;
  return kFormat == kTrellis ? 128 * args.trellis_bits : kFormat == kAffine3 ? 384 : 512;
}

int tile_bytes() {
  return tile_code_bytes() + (kFormat == kNvfp4 || kIsAffine ? 64 : kFormat == kMxfp8 || kFormat == kMxfp4 ? 32 : 0);
}

int tiles_per_strip() { return args.inputs.width / 64; }

Address tile_at(Address matrix, int strip, int tile) {
#ifdef GGML_WEIGHTS
  // The address of the superblock, plus the tile's place in that.
  return advance(row_of(matrix, (strip * tiles_per_strip() + tile) / 4, superblock_bytes()), tile % 4);
#endif
  return row_of(matrix, strip * tiles_per_strip() + tile, tile_bytes());
}

// Columns 16t .. 16t + 15 of one of a tile's rows. Each weight is codes * scale + bias, and no step of that rounds.
struct WeightBlock {
  vec4 codes[4];
  float scale;
  float bias;
};

// An affine code is read as a subnormal fp16, which makes it too small by this factor.
const float kAffineFactor = 16777216.0;

vec4 from_bytes(uint codes) {
  if (kFormat != kAffine8) return from_e4m3s(codes);
  return from_halves(uvec2(codes, codes >> 8) & 0x00FF00FFu).xzyw;
}

// The first four columns of a word of nibbles, or the next four.
vec4 from_nibbles(uint codes, int nth) {
  if (!kIsAffine) return vec4(from_e2m1s(codes, 2 * nth), from_e2m1s(codes, 2 * nth + 1));
  return from_halves(uvec2(codes, codes >> 4) >> (8 * nth) & (kFormat == kAffine3 ? 0x00070007u : 0x000F000Fu));
}

// Of both halves of the strip.
uvec4 fetch_nibbles(Address tile, int lane) {
  if (kFormat != kAffine3) return load_chunk(tile, lane);
  return uvec4(load_word(tile, lane), load_word(tile, 32 + lane), load_word(tile, 64 + lane), 0);
}

uvec2 nibbles_of(uvec4 words, int part) {
  const uvec3 tops = (words.xyz & 0x88888888u) >> uvec3(3, 2, 1);
  return part == 0 ? words.xy : uvec2(words.z, kFormat == kAffine3 ? tops.x | tops.y | tops.z : words.w);
}

// A lane's byte of each of the tile's four blocks. The two planes past the last are borrowed from the lanes before.
uvec4 load_trellis_plane(Address tile, int lane, int plane) {
  const int extra = plane - args.trellis_bits;
  if (extra >= 0) {
    lane = (lane - (args.trellis_bits == 1 ? 1 + extra : 1)) & 31;
    plane = args.trellis_bits == 1 ? 0 : extra;
  }
  return (uvec4(load_word(tile, 32 * plane + lane)) >> uvec4(0, 8, 16, 24)) & 255u;
}

// One of a lane's eight values, in each of the tile's blocks. All is exact in fp32, and then rounds as an fp16 would.
vec4 load_trellis_values(Address tile, int lane, int value) {
  const int lowest_bit = (7 - value) * args.trellis_bits;
  uvec4 window = uvec4(0);
  [[unroll]] for (int i = 0; i < 3; ++i)
    window |= load_trellis_plane(tile, lane, lowest_bit / 8 + i) << (8 * i);
  const uvec4 mixed = ((window >> (lowest_bit % 8)) & 0xFFFFu) * 0x83DCD12Du;
  const uvec4 halves = (mixed & 0x00FF00FFu) + ((mixed >> 8) & 0x00FF00FFu);
  const vec2 codebook = unpackHalf2x16(0xC9311EEEu);  // its step and its start
  const vec4 exact = vec4((halves & 0xFFFFu) + (halves >> 16) + 1024u) * codebook.x + codebook.y;
  const uvec4 bits = floatBitsToUint(exact);
  return uintBitsToFloat((bits + 0xFFFu + ((bits >> 13) & 1u)) & ~0x1FFFu);
}

// A WeightBlock as it is stored. Kernels fetch several before they wait for one, so fetching does no arithmetic.
struct FetchedWeights {
  Address tile;  // for a format that reads its codes as it dequantizes them
  uvec4 codes[2];
  uint scale;  // where a scale is a byte, of both halves
  uint bias;
};

// `lane` is 4g + t, and `part` is the strip's half.
FetchedWeights fetch_weights(Address tile, int lane, int part) {
  FetchedWeights fetched = FetchedWeights(tile, uvec4[](uvec4(0), uvec4(0)), 0u, 0u);
  if (kFormat >= kTrellis) return fetched;
  if (kFormat == kBf16Weights) {
    [[unroll]] for (int i = 0; i < 2; ++i)
      fetched.codes[i] = load_chunk(tile, 64 * part + 32 * i + lane);
  } else if (tile_code_bytes() == 1024) {
    fetched.codes[0] = load_chunk(tile, 32 * part + lane);
  } else {
    fetched.codes[0] = fetch_nibbles(tile, lane);
  }

  const Address scales = advance(tile, tile_code_bytes());
  if (kFormat == kNvfp4) fetched.scale = load_short(scales, lane);
  if (kFormat == kMxfp8 || kFormat == kMxfp4) fetched.scale = load_short(scales, lane / 2);
  if (kIsAffine) {
    fetched.scale = load_short(scales, (lane & ~3) + part);
    fetched.bias = load_short(scales, (lane & ~3) + 2 + part);
  }
  return fetched;
}

// Both halves, with one load where they are stored together.
FetchedWeights[2] fetch_both(Address tile, int lane) {
  const FetchedWeights first = fetch_weights(tile, lane, 0);
  return FetchedWeights[](first, kFormat == kNvfp4 || kFormat == kMxfp4 ? first : fetch_weights(tile, lane, 1));
}

// For kSplitBf16, whose layout is in ops/split_bf16.h. `tile` is then the address of the tile's upper bits.
FetchedWeights[2] fetch_split(Address matrix, int strip, int tile, int lane) {
  const Address start = row_of(matrix, strip * tiles_per_strip(), kSplitTileBytes + kSplitUpperBitsBytes);
  const Address own = row_of(start, tile, kSplitTileBytes);
  const Address upper_bits = advance(start, tiles_per_strip() * kSplitTileBytes + tile * kSplitUpperBitsBytes);
  const uvec4 nibbles = load_chunk(own, kSplitNibblesOffset / 16 + lane);
  const uint bases = load_short(own, kSplitBasesOffset / 2 + lane / 4);
  return FetchedWeights[](FetchedWeights(upper_bits, uvec4[](load_chunk(own, lane), nibbles), bases, 0u),
                          FetchedWeights(upper_bits, uvec4[](load_chunk(own, 32 + lane), nibbles), bases, 0u));
}

// Each word has the high bytes of four weights.
uvec4 split_high_bytes(FetchedWeights fetched, int lane, int part) {
  const uint base = fetched.scale >> (8 * part);
  const uvec4 nibbles = nibbles_of(fetched.codes[1], part).xyxy >> uvec4(0, 0, 4, 4);
  uvec4 exponents = (nibbles & 0x07070707u) + (base & 0x7Fu) * 0x01010101u;
  if ((base & 0x80u) != 0)
    exponents += (nibbles_of(load_chunk(fetched.tile, lane), part).xyxy >> uvec4(0, 0, 4, 4) & 0x0F0F0F0Fu) << 3;
  return (exponents & 0x7F7F7F7Fu) | (nibbles << 4 & 0x80808080u);
}

WeightBlock dequantize(FetchedWeights fetched, int lane, int part) {
  WeightBlock block;
#ifdef GGML_WEIGHTS
  const GgmlCell cell =
      load_ggml_cell(fetched.tile & ~3ul, 64 * int(fetched.tile & 3ul) + 2 * lane + part, ggml_codebooks());
  [[unroll]] for (int i = 0; i < 4; ++i)
    block.codes[i] = ggml_weights(cell, i);
  block.scale = 1.0;
  block.bias = 0.0;
  return block;
#endif
  if (kFormat == kBf16Weights) {
    [[unroll]] for (int i = 0; i < 2; ++i) {
      block.codes[2 * i] = from_bf16s(fetched.codes[i].xy);
      block.codes[2 * i + 1] = from_bf16s(fetched.codes[i].zw);
    }
  } else if (kFormat == kSplitBf16) {
    const uvec4 high = split_high_bytes(fetched, lane, part);
    const uvec4 even = (fetched.codes[0] & 0x00FF00FFu) | (high << 8 & 0xFF00FF00u);
    const uvec4 odd = (fetched.codes[0] >> 8 & 0x00FF00FFu) | (high & 0xFF00FF00u);
    [[unroll]] for (int i = 0; i < 4; ++i)
      block.codes[i] = from_bf16s(uvec2(even[i], odd[i])).xzyw;
  } else if (kFormat == kTrellis) {
    [[unroll]] for (int j = 0; j < 4; ++j) {
      const vec4 values = load_trellis_values(fetched.tile, lane, 4 * part + j);
      [[unroll]] for (int i = 0; i < 4; ++i)
        block.codes[i][j] = values[i];
    }
  } else if (tile_code_bytes() == 1024) {
    [[unroll]] for (int i = 0; i < 4; ++i)
      block.codes[i] = from_bytes(fetched.codes[0][i]);
  } else {
    const uvec2 words = nibbles_of(fetched.codes[0], part);
    [[unroll]] for (int i = 0; i < 4; ++i)
      block.codes[i] = from_nibbles(words[i / 2], i % 2);
  }

  block.scale = kFormat == kFp8 ? kE4m3Factor : 1.0;
  block.bias = 0.0;
  if (kFormat == kNvfp4) {
    block.scale = from_high_e4m3s(fetched.scale << (8 - 8 * part)).x * (kE4m3Factor * kE2m1Factor);
  } else if (kFormat == kMxfp8 || kFormat == kMxfp4) {
    // The codes' factor keeps even the least scale a normal number.
    block.scale = power_of_two(int(fetched.scale >> (8 * part) & 255u) - 127 + (kFormat == kMxfp8 ? 8 : 14));
  } else if (kIsAffine) {
    block.scale = from_bf16(fetched.scale) * kAffineFactor;
    block.bias = from_bf16(fetched.bias);
  }
  return block;
}

vec4 from_inputs(uvec2 four) { return kFormat == kTrellis ? from_halves(four) : from_bf16s(four); }

// `sums` are of rows g and g + 8 of the strip, for one output row.
void write_outputs(Address matrix, int strip, int g, int row, vec2 sums) {
  uvec2 bits = floatBitsToUint(sums);
  if (kFormat == kNvfp4 || kFormat == kFp8 || kFormat > kTrellis) {
    const Address scales = tile_at(matrix, args.strips, 0);
    [[unroll]] for (int part = 0; part < 2; ++part) {
      const int index = kFormat != kFp8 ? 2 * strip + part : 16 * strip + 8 * part + g;
      bits[part] = exact_product_bits(sums[part], load_float(scales, index));
    }
  }
  const Address outputs = row_of(args.outputs, row);
  if (args.activation.kind == kSwigluOutput) {
    const float activated = swiglu(args.activation, uintBitsToFloat(bits.x), uintBitsToFloat(bits.y));
    store_short(outputs, 8 * strip + g, to_bf16(activated));
    return;
  }
  [[unroll]] for (int part = 0; part < 2; ++part) {
    if (args.activation.kind == kFloatOutput) {
      store_word(outputs, 16 * strip + 8 * part + g, bits[part]);
    } else {
      store_short(outputs, 16 * strip + 8 * part + g, bits_to_bf16(bits[part]));
    }
  }
}
