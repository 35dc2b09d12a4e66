// The number formats of base/numeric.h, and the functions of ops/exact_math.h with the CPU's bits. Vulkan rounds sums
// and products correctly, and `precise` keeps them unfused and in order, as ../../shader_code.h does for
// fma(). It promises neither a correctly rounded division nor subnormal floats, so where those decide a bit they are
// done in integers.

#define kInfinity uintBitsToFloat(0x7F800000u)
#define kNan uintBitsToFloat(0x7FC00000u)
const float kRoundingShift = 12582912.0;

uint magnitude_bits(float value) { return floatBitsToUint(value) & 0x7FFFFFFFu; }
bool is_finite(float value) { return magnitude_bits(value) < 0x7F800000u; }
float power_of_two(int exponent) { return intBitsToFloat((exponent + 127) << 23); }

float from_bf16(uint bits) { return uintBitsToFloat(bits << 16); }
vec2 from_bf16s(uint pair) { return uintBitsToFloat(uvec2(pair << 16, pair & 0xFFFF0000u)); }
vec4 from_bf16s(uvec2 four) { return vec4(from_bf16s(four.x), from_bf16s(four.y)); }

uint bits_to_bf16(uint bits) {
  return (bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FFFu : (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
}
uint to_bf16(float value) { return bits_to_bf16(floatBitsToUint(value)); }
uint to_bf16s(vec2 pair) { return to_bf16(pair.x) | to_bf16(pair.y) << 16; }
uvec2 to_bf16s(vec4 four) { return uvec2(to_bf16s(four.xy), to_bf16s(four.zw)); }

float load_bf16(Address array, int index) { return from_bf16(load_short(array, index)); }
// `quad` counts fours of values.
vec4 load_bf16_quad(Address array, int quad) { return from_bf16s(load_pair(array, quad)); }
void store_bf16_quad(Address array, int quad, vec4 values) { store_pair(array, quad, to_bf16s(values)); }
vec4 load_float_quad(Address array, int quad) {
  const Address four = advance(array, 16 * quad);
  return vec4(load_float(four, 0), load_float(four, 1), load_float(four, 2), load_float(four, 3));
}

vec4 from_halves(uvec2 four) { return vec4(unpackHalf2x16(four.x), unpackHalf2x16(four.y)); }

// A running maximum of bf16 values, whose top byte is the largest biased exponent.
uint largest_in(uvec4 bf16s, uint largest) {
  const uvec4 four = max(bf16s << 1, bf16s << 17);
  return max(max(largest, four.x), max(max(four.y, four.z), four.w));
}

// The power of two that puts values whose largest has this biased exponent below 2^15. Every bf16 within 2^32 of that
// one is then exact in fp16.
int exponent_for_halves(int biased) { return 14 + 127 - clamp(biased, 16, 254); }

// Of values that fp16 holds exactly.
uvec4 to_halves(vec4 first, vec4 second) {
  return uvec4(packHalf2x16(first.xy), packHalf2x16(first.zw), packHalf2x16(second.xy), packHalf2x16(second.zw));
}

uvec4 scaled_halves(uvec4 bf16s, int exponent) {
  return to_halves(from_bf16s(bf16s.xy) * power_of_two(exponent), from_bf16s(bf16s.zw) * power_of_two(exponent));
}

// packHalf2x16 may round either way.
uint to_half(float value) {
  const uint bits = magnitude_bits(value);
  if (bits > 0x7F800000u) return 0x7FFFu;
  uint magnitude = 0x7C00u;
  if (bits < 113u << 23) {
    precise const float shifted = uintBitsToFloat(bits) + 0.5;
    magnitude = floatBitsToUint(shifted) - floatBitsToUint(0.5);
  } else if (bits < 143u << 23) {
    magnitude = (bits - (112u << 23) + 0xFFFu + ((bits >> 13) & 1u)) >> 13;
  }
  return magnitude | ((floatBitsToUint(value) >> 16) & 0x8000u);
}

// E4M3 and E2M1 codes are read by moving their bits into an fp16, which makes them too small by these factors.
const float kE4m3Factor = 256.0;
const float kE2m1Factor = 16384.0;

// Of the high byte of each half of a word. A NaN code reads as a number.
vec2 from_high_e4m3s(uint codes) { return unpackHalf2x16((codes & 0x80008000u) | ((codes >> 1) & 0x3F803F80u)); }
vec4 from_e4m3s(uint codes) { return vec4(from_high_e4m3s(codes << 8), from_high_e4m3s(codes)).xzyw; }
// Of the nth nibble of each half of a word.
vec2 from_e2m1s(uint codes, int nth) {
  const uint magnitudes = nth == 3 ? codes >> 3 : codes << (9 - 4 * nth);
  return unpackHalf2x16((codes << (12 - 4 * nth) & 0x80008000u) | (magnitudes & 0x0E000E00u));
}

float from_e4m3(uint code) { return (code & 0x7Fu) == 0x7Fu ? kNan : from_high_e4m3s(code << 8).x * kE4m3Factor; }

// The correctly rounded quotient, wherever it and both operands are normal numbers.
float exact_divide(float dividend, float divisor) {
  const uvec2 bits = floatBitsToUint(vec2(dividend, divisor));
  const ivec2 exponents = ivec2(bits >> 23) & 255;
  uvec2 significands = (bits & 0x7FFFFFu) | 0x800000u;
  int exponent = exponents.x - exponents.y + 127;
  if (significands.x < significands.y) {
    significands.x *= 2u;
    --exponent;
  }
  const ivec3 all_three = ivec3(exponents, exponent);
  if (any(lessThan(all_three, ivec3(1))) || any(greaterThan(all_three, ivec3(254)))) return dividend / divisor;

  // The GPU's own quotient is within a few units, so the remainder fits a word although its terms wrap around.
  uint quotient = uint(float(significands.x) / float(significands.y) * 8388608.0) - 8u;
  uint remainder = (significands.x << 23) - quotient * significands.y;
  quotient += remainder / significands.y;
  remainder %= significands.y;
  if (2u * remainder > significands.y) ++quotient;  // a quotient of two floats is never a tie
  return uintBitsToFloat(((bits.x ^ bits.y) & 0x80000000u) | ((uint(exponent - 1) << 23) + quotient));
}

// The bits of the product of two normal numbers, which may itself be subnormal.
uint exact_product_bits(float left, float right) {
  const uvec2 bits = floatBitsToUint(vec2(left, right));
  const ivec2 exponents = ivec2(bits >> 23) & 255;
  const int shift = 151 - exponents.x - exponents.y;  // from the significands' product to units of 2^-149
  precise const float product = left * right;
  if (shift < 23 || min(exponents.x, exponents.y) == 0 || magnitude_bits(product) >= 1u << 24) {
    return floatBitsToUint(product);
  }
  const uvec2 significands = (bits & 0x7FFFFFu) | 0x800000u;
  const uint64_t whole = uint64_t(significands.x) * significands.y;
  const int dropped = min(shift, 60);
  const uint64_t rounded = (whole + (1ul << (dropped - 1)) - 1ul + ((whole >> dropped) & 1ul)) >> dropped;
  return ((bits.x ^ bits.y) & 0x80000000u) | uint(rounded);
}

float exact_exp(float power) {
  float x = power < -87.0 ? -87.0 : power;
  x = x > 87.0 ? 87.0 : x;
  precise const float shifted = x * 1.44269504 + kRoundingShift;
  precise const float twos = shifted - kRoundingShift;
  precise const float rest = (x - twos * 0.693359375) + twos * 2.12194440e-4;
  precise float series = 1.0 / 5040.0;
  series = series * rest + 1.0 / 720.0;
  series = series * rest + 1.0 / 120.0;
  series = series * rest + 1.0 / 24.0;
  series = series * rest + 1.0 / 6.0;
  series = series * rest + 0.5;
  series = series * rest + 1.0;
  series = series * rest + 1.0;
  series *= uintBitsToFloat((floatBitsToUint(shifted) + 127u) << 23);
  return series;
}

float exact_sigmoid(float x) {
  precise const float divisor = 1.0 + exact_exp(-x);
  return exact_divide(1.0, divisor);
}

float swiglu(Activation activation, float gate, float up) {
  gate = gate > activation.limit ? activation.limit : gate;
  up = up > activation.limit ? activation.limit : up;
  up = up < -activation.limit ? -activation.limit : up;
  precise const float steep = activation.alpha * gate;
  precise const float result = gate * exact_sigmoid(steep) * (up + activation.offset);
  return result;
}

uint64_t ranking_key(float score, int index) {
  const uint bits = magnitude_bits(score) == 0u ? 0u : floatBitsToUint(score);
  return packUint2x32(uvec2(~uint(index), bits >= 0x80000000u ? ~bits : bits | 0x80000000u));
}

int ranked_index(uint64_t key) { return int(~unpackUint2x32(key).x); }

float ranked_score(uint64_t key) {
  const uint ordered = unpackUint2x32(key).y;
  return uintBitsToFloat(ordered >= 0x80000000u ? ordered & 0x7FFFFFFFu : ~ordered);
}
