#include <cmath>

#include "checkpoint/load/open.h"
#include "model/model_fixture.h"
#include "support/errors.h"
#include "support/labels.h"

namespace sluice::model {
namespace {

class Loading : public ops::BackendTest {
 protected:
  void load(const checkpoint::Checkpoint& checkpoint, const Progress& progress = {}) {
    const Model model(backend(), checkpoint, kTestLimits, 2, progress);
  }

  std::vector<Fingerprint> fingerprints(const checkpoint::Checkpoint& checkpoint) {
    const std::vector<TokenId> tokens = random_tokens(400, 1);
    return ForcedModel(backend(), checkpoint).prompt({run_of(tokens, 0, 400, 0)});
  }
};

// Rewrites an MXFP8 module as the bf16 values that it stands for.
void dequantize_to_bf16(EditedCheckpoint& checkpoint, checkpoint::StoredLinear& linear) {
  const std::vector<std::byte> scales = checkpoint.copy(linear.scales);
  std::vector<std::byte>& bytes = checkpoint.copy(linear.codes);
  std::vector<Bf16> values;
  for (const std::byte byte : bytes) {
    const int code = static_cast<int>(byte);
    const int exponent = (code >> 3) & 15;
    const int scale = static_cast<int>(scales[values.size() / 32]) - 127;
    const float magnitude = std::ldexp((code & 7) + (exponent > 0 ? 8.0F : 0.0F), std::max(exponent, 1) - 10 + scale);
    values.push_back(to_bf16(code >= 128 ? -magnitude : magnitude));
  }
  bytes.resize(values.size() * sizeof(Bf16));
  std::memcpy(bytes.data(), values.data(), bytes.size());
  linear.format = WeightFormat::kBf16;
  linear.scales = nullptr;
}

TEST_P(Loading, ProjectionsOfMixedFormatsGiveTheSameAnswers) {
  EditedCheckpoint mixed(small_spec());
  dequantize_to_bf16(mixed, mixed.edited.layers[1].key);
  dequantize_to_bf16(mixed, mixed.edited.layers[2].index_key);
  const std::vector<Fingerprint> got = fingerprints(mixed);
  const std::vector<Fingerprint> expected = fingerprints(*checkpoint::make_synthetic_checkpoint(small_spec()));
  // A format may sum in its own order, so this compares tokens rather than bits. A misplaced matrix gives chance.
  size_t agreeing = 0;
  for (size_t row = 0; row < got.size(); ++row) agreeing += got[row][0].first == expected[row][0].first ? 1 : 0;
  EXPECT_GT(agreeing, got.size() * 9 / 10);
}

TEST_P(Loading, RefusesValuesThatCannotBeDecodedByTensorName) {
  const auto refused = [&](const auto& choose, uint8_t value, const std::string& reason) {
    EditedCheckpoint checkpoint(small_spec());
    const checkpoint::Tensor*& tensor = choose(checkpoint.edited.layers[2]);
    checkpoint.copy(tensor).back() = std::byte{value};
    return fails_with([&] { load(checkpoint); }, {tensor->name(), reason});
  };
  using Ref = const checkpoint::Tensor*&;
  EXPECT_TRUE(refused([](checkpoint::StoredLayer& layer) -> Ref { return layer.output.codes; }, 0xFF, "NaN code"));
  EXPECT_TRUE(refused([](checkpoint::StoredLayer& layer) -> Ref { return layer.mlp.up.scales; }, 255, "above 2^7"));
  EXPECT_TRUE(refused([](checkpoint::StoredLayer& layer) -> Ref { return layer.experts[7].down.scales; }, 0x7F, "NaN"));
}

TEST_P(Loading, ReportsProgressToTheEndAndCanBeInterrupted) {
  const std::unique_ptr<checkpoint::Checkpoint> checkpoint = checkpoint::make_synthetic_checkpoint(small_spec());
  std::vector<uint64_t> left;
  load(*checkpoint, [&](uint64_t done, uint64_t total) { left.push_back(total - done); });
  EXPECT_TRUE(std::ranges::is_sorted(left, std::greater{}));
  EXPECT_EQ(left.back(), 0);

  size_t calls = 0;
  EXPECT_THROW(load(*checkpoint, [&](uint64_t, uint64_t) { ++calls, throw Interrupted(); }), Interrupted);
  EXPECT_LT(calls, left.size() / 4);
}

SLUICE_ON_EACH_BACKEND(Loading);

// The published bytes of the text model, with norms as fp32, routers as three bf16 terms, and a scale for every 8 rows
// of an expert in place of its six scalars.
TEST(LoadedSize, OfTheRelease) {
  SLOW_UNDER_SANITIZERS();
  const uint64_t head_bases = 200'064 * 6144 / 64;  // a byte for each 64 weights of the split head
  const uint64_t expected =
      248'369'266'176 + 774'144 * 2 + 57 * 128 * 6144 * 2 + 57 * 128 * (1536 * 4 - 6 * 4) + head_bases;
  const std::unique_ptr<checkpoint::Checkpoint> release = checkpoint::open_checkpoint("synthetic:full");
  EXPECT_EQ(Weights::dense_bytes(*release) + expert_layout(*release).bytes(), expected);
}

TEST(LoadedSize, OfTheReleasesCache) {
  SLOW_UNDER_SANITIZERS();
  const checkpoint::ModelConfig full = checkpoint::open_checkpoint("synthetic:full")->config();
  EXPECT_EQ(page_layout(full, ops::CacheFormat::kBf16).bytes(), 138'240 * kBlockTokens);
  EXPECT_EQ(page_layout(full, ops::CacheFormat::kFp8).bytes(), 69'120 * kBlockTokens);
  EXPECT_EQ(page_layout(full, ops::CacheFormat::kNvfp4).bytes(), 38'880 * kBlockTokens);
}

}  // namespace
}  // namespace sluice::model
