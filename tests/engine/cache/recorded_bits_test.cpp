// The disk cache trusts any page that was made under the same kArithmeticVersion. These tests hold the arithmetic to
// the bits that it gave when they were recorded, so that no change to it goes unnoticed.

#include <fmt/format.h>

#include "checkpoint/synthetic/drafter.h"
#include "engine/cache/page_identity.h"
#include "engine/media_requests.h"
#include "model/model_fixture.h"
#include "ops/cpu/targets.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

struct RecordedBits {
  std::string_view backend;
  std::string_view model;
  int since_version = 0;  // of the pages
  uint64_t pages = 0;
  uint64_t logprobs = 0;
};

const std::vector<RecordedBits> kRecordedBits = {
#include "engine/cache/recorded_bits.inc"
};

// The GPU's rows were recorded with these. Pages of any others get other names.
constexpr std::string_view kRecordedGpu = "(sm_90)";
constexpr std::string_view kRecordedCompiler = "13.0";

struct BitsCase {
  checkpoint::SyntheticSpec spec{.layers = 3, .hidden_width = 128, .kv_heads = 1, .vocabulary = 512, .kept_blocks = 3};
  ops::CacheFormat cache = ops::CacheFormat::kBf16;
  int pages = 1;
  std::optional<checkpoint::DrafterKind> drafter;
  bool has_media = false;
};

class Recorded : public ops::BackendTest {
 protected:
  void SetUp() override {
    ops::BackendTest::SetUp();
    if (IsSkipped() || !device().is_gpu()) return;
    if (backend().description().find(kRecordedGpu) == std::string::npos || cuda_compiler() != kRecordedCompiler) {
      GTEST_SKIP() << "no bits are recorded for " << backend().description() << " with nvcc " << cuda_compiler();
    }
  }

  // Prefills whole pages, and then decodes one token.
  static RecordedBits compute(ops::Backend& backend, const BitsCase& given) {
    const std::unique_ptr<checkpoint::Checkpoint> checkpoint = checkpoint::make_synthetic_checkpoint(given.spec);
    const auto drafter =
        given.drafter ? checkpoint::make_synthetic_drafter(*given.drafter, checkpoint->config()) : nullptr;
    const int tokens = given.pages * kBlockTokens;
    model::ForcedModel forced(backend, *checkpoint,
                              {.prefill_rows = tokens,
                               .decode_rows = 32,
                               .sequences = 1,
                               .window = tokens + kBlockTokens,
                               .pages = given.pages + 1,
                               .candidates = 500,
                               .cache_format = given.cache,
                               .drafter = drafter.get(),
                               .media_rows = given.has_media ? 128 : 0});
    GenerationRequest request{.prompt = model::random_tokens(tokens + 1, 1, 250)};
    if (given.has_media) {
      const VisionInput& vision = checkpoint->weights().tower->settings.input;
      request = with_media(with_media(request, vision, noise(4, 5, 1), 10), vision, noise(2, 3, 2, 3), 50);
    }
    const memory::KvCache& cache = forced.model().cache();
    std::vector<std::byte> pages(given.pages * cache.layout().bytes());
    backend.device().copy_now(cache.address(0), pages.data(), pages.size());  // a page may have padding

    const std::vector<TokenId> ids = request.prompt.copy();
    model::TokenRun prompt = model::run_of(ids, 0, tokens, 0);
    prompt.media = request.media;
    model::Fingerprint scores = forced.prompt({prompt}).back();
    const model::Fingerprint decoded = forced.step({model::run_of(ids, tokens, 1, 0)}).front();
    scores.insert(scores.end(), decoded.begin(), decoded.end());
    backend.device().synchronize();
    backend.device().copy_now(pages.data(), cache.address(0), pages.size());
    return {.pages = checksum(pages), .logprobs = checksum(std::as_bytes(std::span(scores)))};
  }

  void expect_as_recorded(const std::string& model, const BitsCase& given) {
    const RecordedBits got = compute(backend(), given);
    const auto line = [&](int version) {
      return fmt::format("\n{{\"{}\", \"{}\", {}, {:#018x}, {:#018x}}},\n", GetParam(), model, version, got.pages,
                         got.logprobs);
    };
    const auto row = std::ranges::find_if(
        kRecordedBits, [&](const RecordedBits& each) { return each.backend == GetParam() && each.model == model; });
    if (row == kRecordedBits.end())
      FAIL() << "Add this line to tests/engine/cache/recorded_bits.inc:" << line(kArithmeticVersion);
    ASSERT_EQ(got.pages, row->pages) << "The KV pages have changed. If that is meant, raise kArithmeticVersion, and "
                                        "replace the line in tests/engine/cache/recorded_bits.inc with:"
                                     << line(kArithmeticVersion + 1);
    EXPECT_EQ(got.logprobs, row->logprobs) << "The log-probabilities have changed. If that is meant, replace the line "
                                              "in tests/engine/cache/recorded_bits.inc with:"
                                           << line(row->since_version);
    EXPECT_LE(row->since_version, kArithmeticVersion)
        << "Raise kArithmeticVersion in src/engine/cache/page_identity.h.";
  }
};

// With five pages, the indexer has to choose.
TEST_P(Recorded, EachCacheFormat) {
  SLOW_UNDER_SANITIZERS();
  for (const ops::CacheFormat format : ops::kCacheFormats) {
    expect_as_recorded(fmt::format("{} cache", name_of(format)), {.cache = format, .pages = 5});
  }
}

TEST_P(Recorded, EachWeightFormat) {
  SLOW_UNDER_SANITIZERS();
  for (const auto& [name, format] : checkpoint::checkpoint_formats()) {
    BitsCase given;
    given.spec.format = format;
    expect_as_recorded(name + " weights", given);
  }
}

TEST_P(Recorded, FullAttentionMediaAndDrafters) {
  SLOW_UNDER_SANITIZERS();
  BitsCase m3{.pages = 2};
  m3.spec.variant = checkpoint::ModelVariant::kM3;
  expect_as_recorded("M3", m3);
  expect_as_recorded("media", {.has_media = true});
  expect_as_recorded("DSpark", {.drafter = checkpoint::DrafterKind::kDspark});
  expect_as_recorded("DFlash2", {.drafter = checkpoint::DrafterKind::kDflash2});
}

class RecordedOnCpu : public Recorded {};

TEST_P(RecordedOnCpu, EverySimdWidthAgrees) {
  SLOW_UNDER_SANITIZERS();
  const BitsCase given{.drafter = checkpoint::DrafterKind::kDspark, .has_media = true};
  const RecordedBits fastest = compute(backend(), given);
  for (const std::string& target : ops::cpu_simd_targets()) {
    const RecordedBits got = compute(*ops::open_cpu_backend_on(target, 1), given);
    EXPECT_EQ(std::tie(got.pages, got.logprobs), std::tie(fastest.pages, fastest.logprobs)) << target;
  }
}

// From position 4,096 on, a GPU's prefill attends with another kernel. The widths are large enough to split sums.
TEST_P(Recorded, ALongPromptAndWideLayersOnAGpu) {
  SLOW_UNDER_SANITIZERS();
  if (!device().is_gpu()) GTEST_SKIP() << "the CPU has one way for all positions";
  expect_as_recorded("long", {.spec = {.layers = 3,
                                       .hidden_width = 6144,
                                       .kv_heads = 4,
                                       .expert_width = 3072,
                                       .dense_width = 12288,
                                       .vocabulary = 512},
                              .pages = 34});
}

INSTANTIATE_TEST_SUITE_P(, RecordedOnCpu, testing::Values("cpu"), ops::backend_case_name);
INSTANTIATE_TEST_SUITE_P(, Recorded, testing::Values("cpu", "cuda", "cuda_portable"), ops::backend_case_name);

}  // namespace
}  // namespace sluice::engine
