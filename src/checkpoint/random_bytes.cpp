#include "checkpoint/random_bytes.h"

namespace sluice {
namespace {

// Cuts each word into lanes of kLaneBits, and stores `encode` of a value in each.
template <int kLaneBits, typename Encode>
ByteSource uniform(uint64_t key, double low, double high, Encode encode) {
  constexpr uint64_t kSteps = uint64_t{1} << kLaneBits;
  const double step = (high - low) / kSteps;
  return random_words(key, [=](uint64_t bits) {
    uint64_t word = 0;
    for (int shift = 0; shift < 64; shift += kLaneBits) {
      const double value = low + (step * (static_cast<double>((bits >> shift) % kSteps) + 0.5));
      word |= uint64_t{encode(static_cast<float>(value))} << shift;
    }
    return word;
  });
}

}  // namespace

uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = mix64(seed);
  for (const char letter : name) key = mix64(key + static_cast<unsigned char>(letter));
  return key;
}

ByteSource uniform_f32(uint64_t key, double low, double high) {
  return uniform<32>(key, low, high, [](float value) { return float_bits(value); });
}

ByteSource uniform_bf16(uint64_t key, double low, double high) {
  return uniform<16>(key, low, high, [](float value) { return to_bf16(value).bits; });
}

}  // namespace sluice
