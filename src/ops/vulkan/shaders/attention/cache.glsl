// The planes of the paged KV cache, as ops/kv_layout.h lays them out.

layout(constant_id = 0) const int kCacheFormat = kBf16Cache;

const int kCodeBytes = kCacheFormat == kBf16Cache ? 256 : kCacheFormat == kFp8Cache ? 128 : 64;  // of one head
const int kScaleBytes = kCacheFormat == kNvfp4Cache ? 8 : 0;

int position_of(int row) { return load_int(args.cache.positions, row); }
int sequence_of(int row) { return load_int(args.cache.sequences, row); }

Address plane_at(int sequence, int block, int index) {
  const uint64_t page = load_long(args.cache.page_table, sequence * args.cache.max_blocks + block);
  return advance(args.cache.first_page + page, index * kBlockTokens * (kCodeBytes + kScaleBytes));
}

int scale_offset(int token, int column) { return kBlockTokens * kCodeBytes + token * kScaleBytes + column / 16; }

// Of floats that bf16 holds exactly.
uvec2 upper_halves(vec4 four) {
  const uvec4 bits = floatBitsToUint(four);
  return bits.xz >> 16 | (bits.yw & 0xFFFF0000u);
}

uvec2 from_fp8_cache(uint codes) {
  const bvec4 is_nan = equal((uvec4(codes) >> uvec4(0, 8, 16, 24)) & 0x7Fu, uvec4(0x7F));
  return upper_halves(mix(from_e4m3s(codes) * kE4m3Factor, vec4(kNan), is_nan));
}

uvec2 from_nvfp4_cache(uint nibbles, float scale) {
  const uint spread = (nibbles & 0xFFu) | (nibbles & 0xFF00u) << 8;
  return upper_halves(vec4(from_e2m1s(spread, 0), from_e2m1s(spread, 1)).xzyw * scale);
}

// Eight columns as bf16, which holds every format's values exactly.
uvec4 load_plane_chunk(Address plane, int token, int chunk) {
  const int index = token * (kHeadWidth / 8) + chunk;
  if (kCacheFormat == kBf16Cache) return load_chunk(plane, index);
  if (kCacheFormat == kFp8Cache) {
    const uvec2 codes = load_pair(plane, index);
    return uvec4(from_fp8_cache(codes.x), from_fp8_cache(codes.y));
  }
  const uint nibbles = load_word(plane, index);
  const float scale = from_e4m3(load_byte(plane, scale_offset(token, 8 * chunk))) * kE2m1Factor;
  return uvec4(from_nvfp4_cache(nibbles, scale), from_nvfp4_cache(nibbles >> 16, scale));
}
