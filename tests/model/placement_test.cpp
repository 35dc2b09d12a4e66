// The model gives the same bits wherever its experts sit and whoever computes them.

#include <cmath>
#include <numeric>

#include "bench/forced_routing.h"
#include "model/model_fixture.h"
#include "support/labels.h"

namespace sluice::model {
namespace {

// 24 experts, 8 to a layer.
checkpoint::SyntheticSpec spec() { return {.layers = 4, .vocabulary = 500, .kept_blocks = 3}; }

constexpr memory::ExpertTiers kHalf{.device_slots = 12, .fewest_device_slots = 12, .host_slots = 20};
constexpr memory::ExpertTiers kFewest{.device_slots = 8, .fewest_device_slots = 8, .host_slots = 24};
constexpr memory::ExpertTiers kDisk{.device_slots = 8, .fewest_device_slots = 8, .host_slots = 12};
constexpr experts::MissRates kBalanced{.cpu = 2, .cpu_more_rows = 8, .link = 1, .fetch = 1};

class Placement : public ops::BackendTest {
 protected:
  struct Outcome {
    std::vector<Fingerprint> prints;
    ExpertCounters counters;
  };

  // A sequence decodes between the layers of another's prefill, and then beside it.
  Outcome converse(ModelLimits limits, ops::Backend& backend) {
    limits.pages = 6;
    limits.offload.threads = 2;
    const std::vector<TokenId> first = random_tokens(200, 1);
    const std::vector<TokenId> second = random_tokens(500, 2);
    ForcedModel forced(backend, *checkpoint_, limits);
    std::vector<Fingerprint> prints = forced.prompt({run_of(first, 0, 100, 0)});
    const auto keep = [&](const std::vector<Fingerprint>& more) {
      prints.insert(prints.end(), more.begin(), more.end());
    };
    int position = 100;
    const auto step = [&] { keep(forced.step({run_of(first, position++, 1, 0)})); };
    keep(forced.prompt({run_of(second, 0, 420, 1)}, step));
    keep(forced.prompt({run_of(second, 420, 2, 1)}));
    for (int round = 0; round < steps_; ++round) step();
    keep(forced.step({run_of(first, position, 3, 0), run_of(second, 422, 9, 1)}));
    keep(forced.step({run_of(second, 431, 1, 1), run_of(first, position + 3, 1, 0)}));
    return {prints, forced.model().expert_counters()};
  }

  ExpertCounters expect_same_bits(const memory::ExpertTiers& tiers, std::optional<experts::MissRates> rates) {
    const Outcome resident =
        converse(kTestLimits, *ops::open_test_backend(GetParam().substr(0, GetParam().find("_eager"))));
    EXPECT_EQ(resident.counters.misses, 0);
    ModelLimits limits = kTestLimits;
    limits.chunk_rows = 190;
    limits.tiers = tiers;
    limits.offload.rates = rates;
    limits.offload.lanes = lanes_;
    limits.seldom_read_on_host = lanes_ > 1;
    limits.borrows_scratch = borrows_scratch_;
    const Outcome placed = converse(limits, backend());
    EXPECT_EQ(placed.prints.size(), resident.prints.size());
    EXPECT_TRUE(same_rows(placed.prints, resident.prints));
    EXPECT_EQ(placed.counters.hits + placed.counters.misses, resident.counters.hits);
    EXPECT_GT(placed.counters.misses, 0);
    return placed.counters;
  }

  std::unique_ptr<checkpoint::Checkpoint> checkpoint_ = checkpoint::make_synthetic_checkpoint(spec());
  int steps_ = 60;
  int lanes_ = 1;
  bool borrows_scratch_ = true;
};

TEST_P(Placement, HalfOnTheDeviceWithMeasuredRates) {
  SLOW_UNDER_SANITIZERS();
  const ExpertCounters done = expect_same_bits(kHalf, std::nullopt);
  EXPECT_GT(done.prefill_copies, 0);
  EXPECT_GT(done.promotions, 0);
  EXPECT_EQ(done.disk_reads, 0);
}

TEST_P(Placement, TheFewestWithEveryMissOnTheCpu) {
  SLOW_UNDER_SANITIZERS();
  const ExpertCounters done = expect_same_bits(kFewest, experts::MissRates{.cpu = 1, .cpu_more_rows = 1});
  EXPECT_EQ(done.shared + done.over_link, 0);
}

TEST_P(Placement, TheFewestWithEveryMissOverTheLink) {
  SLOW_UNDER_SANITIZERS();
  const ExpertCounters done = expect_same_bits(kFewest, experts::MissRates{.link = 1});
  EXPECT_EQ(done.shared + done.on_cpu, 0);
}

// The pages lie below every slot. The batches follow each other, so they displace the 16 spare slots once.
TEST_P(Placement, SanitizePrefillTakesItsScratchFromExperts) {
  steps_ = 2;
  const ExpertCounters done =
      expect_same_bits({.device_slots = 24, .fewest_device_slots = 8, .host_slots = 24}, kBalanced);
  EXPECT_EQ(done.displaced, 16);
}

ModelLimits with_long_chunks() {
  ModelLimits limits = kTestLimits;
  limits.prefill_rows = 120;
  limits.chunk_rows = 25;
  limits.long_chunk_rows = 60;
  limits.tiers = {.device_slots = 24, .fewest_device_slots = 8, .host_slots = 24};
  limits.offload.rates = kBalanced;
  limits.borrows_scratch = true;
  return limits;
}

// After the first layer every page is taken and filled, and after the second they are freed again.
TEST_P(Placement, SanitizeLongChunksHaveTheRoomOfPagesOnlyWhileThoseAreUnused) {
  const std::vector<TokenId> tokens = random_tokens(120, 1);
  const std::vector runs{run_of(tokens, 0, 70, 0), run_of(tokens, 0, 50, 1)};
  const std::vector<Fingerprint> expected = ForcedModel(backend(), *checkpoint_).prompt(runs);
  ForcedModel forced(backend(), *checkpoint_, with_long_chunks());
  Model& model = forced.model();
  memory::KvCache& cache = model.cache();
  const std::vector filled(cache.layout().bytes(), std::byte{0xFF});
  std::vector<int> taken;
  std::vector<uint64_t> chunks;  // of each layer, which the pulse counts
  uint64_t pulse = model.pulse();
  const auto between_layers = [&] {
    chunks.push_back(model.pulse() - std::exchange(pulse, model.pulse()));
    for (const int page : std::exchange(taken, {})) {
      std::vector<std::byte> saved(filled.size());
      device().copy_now(saved.data(), cache.address(page), saved.size());
      EXPECT_TRUE(saved == filled) << "page " << page;
      cache.free_page(page);
    }
    while (chunks.size() == 1 && cache.free_pages() > 0) taken.push_back(cache.take_page());
    model.claim_pages();
    for (const int page : taken) device().copy_now(cache.address(page), filled.data(), filled.size());
  };
  EXPECT_TRUE(same_rows(forced.prompt(runs, between_layers), expected));
  EXPECT_EQ(chunks, (std::vector<uint64_t>{2, 5, 2}));
}

TEST_P(Placement, ABatchTakesTheLongestChunksThatPagesLeaveRoomFor) {
  SLOW_UNDER_SANITIZERS();
  const std::vector<TokenId> tokens = random_tokens(120, 1);
  const std::vector runs{run_of(tokens, 0, 120, 0)};
  const std::vector<Fingerprint> expected = ForcedModel(backend(), *checkpoint_).prompt(runs);
  ModelLimits limits = with_long_chunks();
  limits.longest_chunk_rows = 128;
  std::vector<uint64_t> chunks;  // in a layer, as the cache gets larger
  for (limits.pages = 1; limits.pages < 64 && (chunks.empty() || chunks.back() > 1); limits.pages += 2) {
    ForcedModel forced(backend(), *checkpoint_, limits);
    const uint64_t pulse = forced.model().pulse();
    EXPECT_TRUE(same_rows(forced.prompt(runs), expected));
    chunks.push_back((forced.model().pulse() - pulse) / checkpoint_->config().layers.size());
  }
  chunks.erase(std::ranges::unique(chunks).begin(), chunks.end());
  EXPECT_EQ(chunks, (std::vector<uint64_t>{5, 2, 1}));
}

TEST_P(Placement, PagesTakeTheirMemoryFromExperts) {
  SLOW_UNDER_SANITIZERS();
  borrows_scratch_ = false;
  const ExpertCounters done =
      expect_same_bits({.device_slots = 24, .fewest_device_slots = 8, .host_slots = 24}, kBalanced);
  EXPECT_GT(done.displaced, 8);
}

TEST_P(Placement, SanitizeFewerSlotsThanALayerHasExperts) {
  steps_ = 2;
  EXPECT_GT(expect_same_bits({.device_slots = 4, .fewest_device_slots = 4, .host_slots = 24}, kBalanced).prefill_copies,
            24);
  EXPECT_GT(expect_same_bits({.device_slots = 5, .fewest_device_slots = 5, .host_slots = 15}, kBalanced).disk_reads, 0);
}

TEST_P(Placement, Mxfp8Experts) {
  SLOW_UNDER_SANITIZERS();
  checkpoint::SyntheticSpec mxfp8 = spec();
  mxfp8.format = checkpoint::CheckpointFormat::kMxfp8;
  checkpoint_ = checkpoint::make_synthetic_checkpoint(mxfp8);
  expect_same_bits(kHalf, std::nullopt);  // measured rates may leave the link unused
  EXPECT_GT(expect_same_bits(kHalf, kBalanced).over_link, 0);
}

TEST_P(Placement, ExpertsOfTheConversions) {
  SLOW_UNDER_SANITIZERS();
  steps_ = 4;
  for (const char* format : {"mxfp4", "fp8", "mix34", "exl3"}) {
    SCOPED_TRACE(format);
    checkpoint_ = checkpoint::make_synthetic_checkpoint(
        {.kv_heads = 1, .kept_blocks = 3, .format = checkpoint::checkpoint_formats().at(format)});
    expect_same_bits(kDisk, std::nullopt);
    EXPECT_GT(expect_same_bits(kDisk, kBalanced).over_link, 0);
  }
}

// Its 64 experts come in several sizes, and 50 host slots are enough for each size to have its own.
TEST_P(Placement, ExpertsOfMixedGgmlTypes) {
  SLOW_UNDER_SANITIZERS();
  steps_ = 8;
  checkpoint_ = checkpoint::make_synthetic_checkpoint({.layers = 9,
                                                       .kv_heads = 1,
                                                       .expert_width = 256,
                                                       .kept_blocks = 3,
                                                       .format = checkpoint::CheckpointFormat::kUdIq1M});
  const uint64_t usual = memory::usual_expert_bytes(expert_layout(*checkpoint_).sizes());
  ASSERT_LT(usual, expert_layout(*checkpoint_).slot_bytes());
  const ExpertCounters done = expect_same_bits({11, 11, 50, usual}, kBalanced);
  for (const int64_t count : {done.disk_reads, done.shared, done.on_cpu, done.over_link}) EXPECT_GT(count, 0);
  const ExpertCounters without_disk = expect_same_bits({40, 22, 50, usual}, std::nullopt);
  EXPECT_EQ(without_disk.disk_reads, 0);
  EXPECT_GT(without_disk.displaced, 0);
}

TEST_P(Placement, SanitizeTheDiskWithMissesShared) {
  steps_ = 4;
  const ExpertCounters done = expect_same_bits(kDisk, kBalanced);
  for (const int64_t count : {done.disk_reads, done.shared, done.on_cpu, done.over_link}) EXPECT_GT(count, 0);
}

TEST_P(Placement, SanitizeTwoLanesAndAPrefillThatTheCpuShares) {
  steps_ = 2;
  lanes_ = 2;
  experts::MissRates rates = kBalanced;
  rates.prefill = rates.prefill_more_rows = 8;
  const ExpertCounters done = expect_same_bits(kFewest, rates);
  EXPECT_EQ(done.extra_lanes, backend().capabilities().host_polling ? 2 : 0);
  // The CPU has no model of Vulkan's cooperative matrices.
  EXPECT_EQ(done.prefill_on_cpu > 0, backend().description().find("cooperative") == std::string::npos);
}

TEST_P(Placement, ForcedPicksTakeThePlaceOfTheRouters) {
  SLOW_UNDER_SANITIZERS();
  bench::ForcedPicks picks(3, 4, 4);
  for (int layer = 0; layer < 4; ++layer) {
    for (int position = 0; position < 3; ++position) {
      std::ranges::generate(picks.at(position, layer), [expert = layer + position]() mutable { return expert++ % 8; });
    }
  }
  ModelLimits limits = kTestLimits;
  limits.chunk_rows = 2;
  limits.tiers = kHalf;
  bench::ForcedRouting routing(*checkpoint_, [&](RequestId, int) -> const bench::ForcedPicks& { return picks; });
  limits.routing = &routing;
  ForcedModel forced(backend(), *checkpoint_, limits);
  const std::vector<TokenId> tokens = random_tokens(5, 1);
  forced.prompt({{std::span(tokens).first(3), 0, 0}});
  forced.step({{std::span(tokens).last(2), 3, 0}});
  const std::vector<float> heat = forced.model().expert_heat();
  for (int layer = 1; layer < 4; ++layer) {
    // Each of the three prefill rows counts. The step has the picks of positions 0 and 1 again, which count once.
    const std::array expected{2, 3, 4, 4, 3, 1, 0, 0};
    for (int i = 0; i < 8; ++i) EXPECT_NEAR(heat[layer * 8 + (layer + i) % 8], expected[i], 0.2) << layer << " " << i;
  }
}

// The steps route alike, and the first one's forecast comes in the second. Counts alone would part its picks by 2.
TEST_P(Placement, HeatFollowsTheRoutersRanking) {
  SLOW_UNDER_SANITIZERS();
  ModelLimits limits = kTestLimits;
  limits.tiers = kHalf;
  limits.keeps_picks = true;
  limits.offload.lanes = 2;
  const std::vector<TokenId> tokens = random_tokens(2, 1);
  for (const std::vector<TokenRun>& runs :
       {std::vector{run_of(tokens, 0, 1, 0)}, {run_of(tokens, 0, 1, 0), run_of(tokens, 0, 1, 1)}}) {
    ForcedModel forced(backend(), *checkpoint_, limits);
    forced.step(runs);
    forced.step(runs);
    const std::vector<float> heat = forced.model().expert_heat();
    const std::vector<int32_t> picks = forced.model().picks(ops::RowKind::kDecode, 0, 1);
    for (int layer = 1; layer < 4; ++layer) {
      const std::span own = std::span(heat).subspan(layer * 8, 8);
      std::vector<int32_t> hottest(8);
      std::iota(hottest.begin(), hottest.end(), 0);
      std::ranges::sort(hottest, std::greater(), [&](int32_t expert) { return own[expert]; });
      EXPECT_TRUE(std::ranges::is_permutation(std::span(picks).subspan(layer * 4, 4), std::span(hottest).first(4)));
      EXPECT_GT(own[hottest[3]], own[hottest[4]] + 5);
    }
  }
}

// Every ten tokens the best expert falls to the last place, and the others move up.
TEST_P(Placement, HeatFollowsAForcedRanking) {
  SLOW_UNDER_SANITIZERS();
  constexpr int kSteps = 300;
  bench::ForcedPicks picks(kSteps, 4, 4, 4);
  const auto expert_at = [](int position, int layer, int rank) { return (layer + 3 * (rank + position / 10)) % 8; };
  for (int position = 0; position < kSteps; ++position) {
    for (int layer = 0; layer < 4; ++layer) {
      for (int rank = 0; rank < 8; ++rank) picks.ranking(position, layer)[rank] = expert_at(position, layer, rank);
    }
  }
  ModelLimits limits = kTestLimits;
  limits.tiers = kHalf;
  bench::ForcedRouting routing(*checkpoint_, [&](RequestId, int) -> const bench::ForcedPicks& { return picks; });
  limits.routing = &routing;
  ForcedModel forced(backend(), *checkpoint_, limits);
  const std::vector<TokenId> tokens = random_tokens(kSteps, 1);
  for (int position = 0; position < kSteps; ++position) forced.step({run_of(tokens, position, 1, 0)});
  const std::vector<float> heat = forced.model().expert_heat();
  for (int layer = 1; layer < 4; ++layer) {
    const auto heat_at = [&](int rank) { return heat[layer * 8 + expert_at(kSteps - 1, layer, rank)]; };
    EXPECT_GT(heat_at(4), heat_at(7) + 30) << "the next to be picked, and the last that was";
  }
}

// What a step of twelve rows leaves of the heat of an expert that it does not use.
float heat_left_by_step(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint,
                        const memory::ExpertTiers& tiers, int sequences) {
  bench::ForcedPicks picks(1, 4, 4);
  for (int layer = 0; layer < 4; ++layer) std::iota(picks.at(0, layer).begin(), picks.at(0, layer).end(), 0);
  ModelLimits limits = kTestLimits;
  limits.tiers = tiers;
  bench::ForcedRouting routing(checkpoint, [&](RequestId, int) -> const bench::ForcedPicks& { return picks; });
  limits.routing = &routing;
  ForcedModel forced(backend, checkpoint, limits);
  forced.model().warm_experts(std::vector<float>(forced.model().expert_heat().size(), 1));
  const std::vector<TokenId> tokens = random_tokens(1, 1);
  std::vector<TokenRun> runs;
  runs.reserve(12);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int position = 0; position < 12 / sequences; ++position) runs.push_back({tokens, position, sequence});
  }
  forced.step(runs);
  return forced.model().expert_heat().back();
}

TEST_P(Placement, HeatDecaysByTheTokensOfEachSequence) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_NEAR(heat_left_by_step(backend(), *checkpoint_, kHalf, 1), std::pow(0.99, 12), 1e-4);
  EXPECT_NEAR(heat_left_by_step(backend(), *checkpoint_, kHalf, 3), std::pow(0.99, 4), 1e-4);
}

SLUICE_ON_EACH_BACKEND(Placement);

// Against the resident model with graphs and overlapped launches.
class Eager : public Placement {};

TEST_P(Eager, SanitizeTheBlockingMissChannel) {
  steps_ = 8;
  const ExpertCounters done = expect_same_bits(kDisk, kBalanced);
  for (const int64_t count : {done.disk_reads, done.shared, done.on_cpu, done.over_link}) EXPECT_GT(count, 0);
}

INSTANTIATE_TEST_SUITE_P(, Eager, testing::Values("cpu_eager", "cuda_eager", "vulkan_eager"), ops::backend_case_name);

class PlacementOnCpu : public Placement {};

TEST_P(PlacementOnCpu, AModelLargerThanMemory) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_GT(expect_same_bits({.host_slots = 12}, std::nullopt).disk_reads, 0);
}

TEST_P(PlacementOnCpu, HeatDecaysByTheTokensOfEachSequence) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_NEAR(heat_left_by_step(backend(), *checkpoint_, {.host_slots = 12}, 3), std::pow(0.99, 4), 1e-4);
}

INSTANTIATE_TEST_SUITE_P(, PlacementOnCpu, testing::Values("cpu"), ops::backend_case_name);

// At the release's widths, where a miss is split among many threads and blocks.
class PlacementOnGpu : public Placement {
 protected:
  void SetUp() override {
    Placement::SetUp();
    if (IsSkipped()) return;
    if (!is_fast()) GTEST_SKIP() << "too slow without a GPU";
    checkpoint::SyntheticSpec wide = spec();
    wide.hidden_width = 6144;
    wide.expert_width = 3072;
    checkpoint_ = checkpoint::make_synthetic_checkpoint(wide);
  }
};

TEST_P(PlacementOnGpu, AtTheRealWidths) {
  const ExpertCounters done = expect_same_bits(kHalf, kBalanced);
  for (const int64_t count : {done.shared, done.on_cpu, done.over_link, done.write_backs}) EXPECT_GT(count, 0);
}

INSTANTIATE_TEST_SUITE_P(, PlacementOnGpu, testing::Values("cuda", "cuda_eager", "vulkan"), ops::backend_case_name);

class LongChunks : public PlacementOnGpu {};

TEST_P(LongChunks, OfTheRealLength) {
  const std::vector<TokenId> tokens = random_tokens(32900, 1);
  TokenRun run = run_of(tokens, 0, 32900, 0);
  run.unread_rows = 32700;
  ModelLimits limits = kTestLimits;
  limits.prefill_rows = limits.window = 32900;
  limits.pages = 258;
  limits.chunk_rows = 2048;
  const std::vector<Fingerprint> expected = ForcedModel(backend(), *checkpoint_, limits).prompt({run});
  limits.pages = 16000;
  limits.long_chunk_rows = 16384;
  limits.longest_chunk_rows = 32768;
  limits.tiers = kHalf;
  limits.offload.rates = kBalanced;
  limits.borrows_scratch = true;
  ForcedModel forced(backend(), *checkpoint_, limits);
  const uint64_t pulse = forced.model().pulse();
  EXPECT_TRUE(same_rows(forced.prompt({run}), expected));
  EXPECT_EQ(forced.model().pulse() - pulse, 4 * 2) << "one for each chunk of each layer";
}

INSTANTIATE_TEST_SUITE_P(, LongChunks, testing::Values("cuda", "cuda_portable"), ops::backend_case_name);

}  // namespace
}  // namespace sluice::model
