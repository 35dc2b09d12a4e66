// ggml's types, as a GGUF file's tensors have them once they have MiniMax's names (gguf/tensors.h):
//   W[n, k] = value k of the blocks of weight[n] * scale
// ops/pack_ggml.cpp reads the blocks. NVFP4 has the release's codes and scales, interleaved.

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/formats/format.h"

namespace sluice::checkpoint {
namespace {

std::vector<Part> ggml_parts(int64_t rows, int64_t columns, const Coding& coding) {
  return {{".weight", name_of(coding.format->id), {rows, columns}, &StoredLinear::codes},
          {".scale", "F32", {}, &StoredLinear::global_multiplier}};
}

// What gives blocks of random bytes a mean of zero and a known deviation.
struct RandomBlock {
  WeightFormat format;
  int d_offset;         // of the fp16 scale, which IQ1_M spreads over four nibbles from there on
  float deviation;      // where that is 1
  float mean_code = 0;  // in a type whose minimums' scale follows
};

constexpr auto kRandomBlocks = [] {
  using enum WeightFormat;
  return std::to_array<RandomBlock>({
      {kQ80, 0, 73.9F},
      {kQ2K, 80, 13.9F, 1.5F},
      {kQ3K, 108, 43.3F},
      {kQ4K, 0, 257, 7.5F},
      {kQ5K, 0, 527, 15.5F},
      {kQ6K, 208, 1367},
      {kIq4Xs, 0, 1244},
      {kIq3S, 0, 140},
      {kIq3Xxs, 0, 142},
      {kIq2S, 0, 56.3F},
      {kIq2Xs, 0, 55.7F},
      {kIq2Xxs, 0, 53.4F},
      {kIq1M, 48, 7.2F},
      {kIq1S, 0, 7.16F},
  });
}();

// `mend` makes a block of random bytes a legal one.
template <typename Mend>
ByteSource mended_blocks(uint64_t key, WeightFormat format, Mend mend) {
  const std::string type = name_of(format);
  const uint64_t bytes = TensorHeader{"", type, {block_length(type)}}.bytes();
  return [=, bits = random_bits(key)](uint64_t offset, std::span<std::byte> out) {
    std::vector<uint8_t> blocks(round_up<uint64_t>(offset % bytes + out.size(), bytes));
    bits(offset - offset % bytes, std::as_writable_bytes(std::span(blocks)));
    for (uint64_t index = 0; index < blocks.size() / bytes; ++index) mend(&blocks[index * bytes]);
    std::ranges::copy(std::as_bytes(std::span(blocks)).subspan(offset % bytes, out.size()), out.begin());
  };
}

std::vector<ByteSource> random_ggml(uint64_t key, double deviation, const Coding& coding) {
  const RandomBlock kind = *std::ranges::find(kRandomBlocks, coding.format->id, &RandomBlock::format);
  const auto mend = [kind, size = static_cast<float>(deviation) / kind.deviation](uint8_t* block) {
    uint8_t* place = block + kind.d_offset;
    const float d = size * signed_factor(static_cast<uint16_t>(place[1] << 8 | place[0]));
    const std::array halves{float_to_half(d), float_to_half(d * kind.mean_code)};
    if (kind.format != WeightFormat::kIq1M) {
      std::memcpy(place, halves.data(), (kind.mean_code > 0 ? 2 : 1) * sizeof(uint16_t));
      return;
    }
    for (int i = 0; i < 4; ++i) place[2 * i + 1] = (place[2 * i + 1] & 15) | (halves[0] >> (4 * i) & 15) << 4;
  };
  return {mended_blocks(key, kind.format, mend), uniform_f32(key, 1, 1)};
}

// Block scales run from 1 to 3.75, with a mean square of 5.3. Each module's own scale is a little different.
std::vector<ByteSource> random_gguf_nvfp4(uint64_t key, double deviation, const Coding& /*coding*/) {
  const auto mend = [](uint8_t* block) {
    for (int i = 0; i < 4; ++i) block[i] = 0x38 + (block[i] & 15);
  };
  const double scale = deviation / std::sqrt(kE2m1MeanSquare * 5.3);
  return {mended_blocks(key, WeightFormat::kNvfp4, mend),
          uniform_f32(random_key(key, "scale"), 0.8 * scale, 1.2 * scale)};
}

const auto kGgmlFormats = [] {
  std::array<Format, kRandomBlocks.size() + 1> formats{};
  for (size_t index = 0; const RandomBlock& kind : kRandomBlocks) {
    formats[index++] = {kind.format, name_of(kind.format), true, ggml_parts, random_ggml};
  }
  formats.back() = {WeightFormat::kNvfp4, name_of(WeightFormat::kNvfp4), false, ggml_parts, random_gguf_nvfp4};
  return formats;
}();

}  // namespace

const Format* find_ggml_format(std::string_view type) {
  const auto* format = std::ranges::find(kGgmlFormats, type, &Format::name);
  return format == kGgmlFormats.end() ? nullptr : format;
}

}  // namespace sluice::checkpoint
