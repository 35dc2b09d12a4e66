#pragma once

// Random tensors with no storage. Word i of a tensor is a hash of its key and i, bent into legal values by a few
// operations on all of its bytes at once. Any range can be made alone, by any thread, at the speed of memory.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string_view>

#include "base/numeric.h"

namespace sluice {

// Fills `out` with a tensor's bytes from `offset` on.
using ByteSource = std::function<void(uint64_t offset, std::span<std::byte> out)>;

uint64_t random_key(uint64_t seed, std::string_view name);

constexpr uint64_t in_every_byte(uint64_t byte) { return byte * 0x0101010101010101ULL; }

// `bend` turns 64 random bits into eight bytes of the tensor.
template <typename Bend>
ByteSource random_words(uint64_t key, Bend bend) {
  return [key, shared_bend = bend](uint64_t offset, std::span<std::byte> out) {
    constexpr uint64_t kStep = 0x9E3779B97F4A7C15ULL;  // SplitMix64's
    constexpr size_t kWord = sizeof(uint64_t);
    const Bend bend = shared_bend;  // a local copy stays in registers, since the stores cannot alias it
    uint64_t state = key + (offset / kWord * kStep);
    const auto emit = [&](size_t skipped, size_t count) {
      const uint64_t word = bend(mix64(state)) >> (8 * skipped);
      std::memcpy(out.data(), &word, count);
      out = out.subspan(count);
      state += kStep;
    };
    if (const size_t skipped = offset % kWord; skipped != 0 && !out.empty()) {
      emit(skipped, std::min(kWord - skipped, out.size()));
    }
    while (out.size() >= kWord) emit(0, kWord);
    if (!out.empty()) emit(0, out.size());
  };
}

// Values spread evenly from `low` to `high`, for the small tensors.
ByteSource uniform_f32(uint64_t key, double low, double high);
ByteSource uniform_bf16(uint64_t key, double low, double high);

// The value of an E4M3 code from 0 to 0x7E.
constexpr double e4m3_magnitude(int code) {
  const int exponent = code >> 3;
  const int mantissa = code & 7;
  return (exponent == 0 ? 2 * mantissa : (8 + mantissa) << exponent) / 1024.0;
}

}  // namespace sluice
