// W[n, k] = e4m3(weight[n, k]) * 2^(weight_scale_inv[n, k / 32] - 127). The scale multiplies, despite its name.

#include <bit>
#include <cmath>

#include "checkpoint/formats/format.h"

namespace sluice {
namespace {

constexpr int kGroup = 32;
constexpr int kScaleBias = 127;

std::vector<Part> parts(int64_t rows, int64_t columns) {
  return {{".weight", "F8_E4M3", {rows, columns}, &StoredLinear::codes},
          {".weight_scale_inv", "U8", {rows, columns / kGroup}, &StoredLinear::scales}};
}

// Every code but NaN occurs. As in quantised weights, most are large: each of the top two exponent bits is set three
// times in four.
constexpr uint64_t bend_codes(uint64_t bits) {
  const uint64_t codes = bits | (std::rotl(bits, 8) & in_every_byte(0x60));
  const uint64_t is_nan = ((codes & in_every_byte(0x7F)) + in_every_byte(1)) & in_every_byte(0x80);
  return codes ^ (is_nan >> 7);
}

constexpr double kCodeMeanSquare = [] {
  double sum = 0;
  for (int neighbour = 0; neighbour < 4; ++neighbour) {
    for (int code = 0; code < 128; ++code) {
      const double value = e4m3_magnitude(std::min(code | (neighbour << 5), 0x7E));
      sum += value * value;
    }
  }
  return sum / (4 * 128);
}();

// A scale is 2^(lowest + a + b), where a is a fair bit and b is set with a chance p. Its mean square is
// 4^lowest * 2.5 * (1 + 3p), so p reaches the deviations that lie between two powers of two.
ByteSource random_scales(uint64_t key, double deviation) {
  const double wanted = deviation * deviation / (kCodeMeanSquare * 2.5);
  const int lowest = std::ilogb(std::sqrt(wanted));
  const double chance = (std::ldexp(wanted, -2 * lowest) - 1) / 3;
  const uint64_t floor = in_every_byte(kScaleBias + lowest);
  const uint64_t threshold = in_every_byte(std::lround(chance * 128));
  return random_words(key, [floor, threshold](uint64_t bits) {
    const uint64_t fair = (bits >> 7) & in_every_byte(1);
    const uint64_t biased = (((bits & in_every_byte(0x7F)) + threshold) >> 7) & in_every_byte(1);
    return floor + fair + biased;
  });
}

std::vector<ByteSource> random_parts(uint64_t key, double deviation) {
  return {random_words(key, [](uint64_t bits) { return bend_codes(bits); }),
          random_scales(random_key(key, "scales"), deviation)};
}

}  // namespace

const Format kMxfp8Format{WeightFormat::kMxfp8, "MXFP8", parts, random_parts};

}  // namespace sluice
