// With adapters, a row's bits depend on its own adapter alone, wherever the experts and the adapters are.

#include <cstring>

#include "model/model_fixture.h"
#include "support/labels.h"

namespace sluice::model {
namespace {

constexpr std::array kSyntheticAdapters{"synthetic:12:all", "synthetic:4"};

class Adapters : public ops::BackendTest {
 protected:
  using Prints = std::vector<std::vector<Fingerprint>>;  // by sequence

  ModelLimits with_room(ModelLimits limits = kTestLimits) const {
    limits.adapters =
        std::make_shared<AdapterLayout>(*checkpoint_, checkpoint::RankShard{}, AdapterRoom{2, 12, 12}, false);
    return limits;
  }

  ModelLimits all_on_device_but_the_adapters(int cache_entries) const {
    ModelLimits limits = with_room();
    limits.tiers = {.device_slots = 24, .fewest_device_slots = 24, .host_slots = 8 + memory::kMovingExperts};
    limits.offload = {.threads = 1, .rates = rates_};
    limits.cached_expert_adapters = cache_entries;
    return limits;
  }

  // Each of `slots` is a sequence's adapter. They have the same tokens, and share every batch.
  Prints converse(ops::Backend& backend, const ModelLimits& limits, const std::vector<int>& slots) {
    ForcedModel forced(backend, *checkpoint_, limits);
    for (int slot = 0; limits.adapters && slot < std::ssize(kSyntheticAdapters); ++slot) {
      forced.model().adapters()->load(slot, kSyntheticAdapters[slot], 2);
    }
    const std::vector<TokenId> tokens = random_tokens(prompt_tokens_ + 6, 1);
    Prints prints(slots.size());
    int position = 0;
    for (const int rows : {prompt_tokens_, 1, 1, 3, 1}) {
      std::vector<TokenRun> runs;
      for (const int slot : slots) {
        runs.push_back(run_of(tokens, position, rows, static_cast<int>(runs.size())));
        runs.back().adapter = slot;
      }
      const std::vector<Fingerprint> all = position == 0 ? forced.prompt(runs) : forced.step(runs);
      for (size_t row = 0; row < all.size(); ++row) prints[row / rows].push_back(all[row]);
      position += rows;
    }
    counters_ = forced.model().expert_counters();
    return prints;
  }

  void expect_each_as_if_alone() {
    const Prints mixed = converse(backend(), with_room(), {0, kNoAdapter, 1});
    EXPECT_TRUE(same_rows(mixed[1], converse(backend(), kTestLimits, {kNoAdapter})[0]));
    EXPECT_TRUE(same_rows(mixed[0], converse(backend(), with_room(), {0})[0]));
    EXPECT_TRUE(same_rows(mixed[2], converse(backend(), with_room(), {1})[0]));
    for (size_t row = 0; row < mixed[1].size(); ++row) {
      ASSERT_TRUE(mixed[0][row] != mixed[1][row] && mixed[2][row] != mixed[1][row] && mixed[0][row] != mixed[2][row])
          << row;
    }
  }

  // Against a model that has all on the device, with graphs and overlapped launches.
  ExpertCounters expect_same_bits(const memory::ExpertTiers& tiers, int lanes = 1,
                                  std::optional<LowVram> low_vram = {}) {
    const std::vector slots{0, kNoAdapter, 1};
    const Prints resident =
        converse(*ops::open_test_backend(GetParam().substr(0, GetParam().find("_eager"))), with_room(), slots);
    ModelLimits limits = with_room();
    limits.pages = 6;
    limits.chunk_rows = 50;
    limits.tiers = tiers;
    limits.borrows_scratch = true;
    limits.offload = {.threads = 2, .rates = rates_, .lanes = lanes};
    limits.low_vram = low_vram;
    limits.cached_expert_adapters = cache_entries_.value_or(tiers.device_slots);
    const Prints placed = converse(backend(), limits, slots);
    for (size_t sequence = 0; sequence < slots.size(); ++sequence)
      EXPECT_TRUE(same_rows(placed[sequence], resident[sequence])) << sequence;
    return counters_;
  }

  void expect_same_bits_in_each_way_of_missing() {
    const ExpertCounters done = expect_same_bits({.device_slots = 8, .fewest_device_slots = 8, .host_slots = 12});
    for (const int64_t count : {done.disk_reads, done.shared, done.on_cpu, done.over_link}) EXPECT_GT(count, 0);
  }

  std::unique_ptr<checkpoint::Checkpoint> checkpoint_ =
      checkpoint::make_synthetic_checkpoint({.layers = 4, .kv_heads = 1, .vocabulary = 500});
  int prompt_tokens_ = 21;
  experts::MissRates rates_{.cpu = 2, .cpu_more_rows = 8, .link = 1, .fetch = 1};
  std::optional<int> cache_entries_;
  ExpertCounters counters_;
};

TEST_P(Adapters, SanitizeSeveralAndTheBaseInOneBatch) { expect_each_as_if_alone(); }

TEST_P(Adapters, OnEachFormatOfWeights) {
  SLOW_UNDER_SANITIZERS();
  prompt_tokens_ = 9;
  for (const auto& [name, format] : checkpoint::checkpoint_formats()) {
    SCOPED_TRACE(name);
    checkpoint_ = checkpoint::make_synthetic_checkpoint({.layers = 2, .kv_heads = 1, .format = format});
    expect_each_as_if_alone();
  }
}

TEST_P(Adapters, SanitizeWhoeverComputesAMiss) { expect_same_bits_in_each_way_of_missing(); }

TEST_P(Adapters, OnGgmlTypesWhoeverComputesAMiss) {
  SLOW_UNDER_SANITIZERS();
  prompt_tokens_ = 9;
  checkpoint_ = checkpoint::make_synthetic_checkpoint(
      {.layers = 4, .kv_heads = 1, .expert_width = 256, .format = checkpoint::CheckpointFormat::kUdIq1M});
  expect_each_as_if_alone();
  const ExpertCounters done = expect_same_bits({.device_slots = 8, .fewest_device_slots = 8, .host_slots = 24});
  for (const int64_t count : {done.shared, done.on_cpu, done.over_link}) EXPECT_GT(count, 0);
}

TEST_P(Adapters, InTwoLanes) {
  SLOW_UNDER_SANITIZERS();
  const ExpertCounters done = expect_same_bits({.device_slots = 8, .fewest_device_slots = 8, .host_slots = 24}, 2);
  EXPECT_EQ(done.extra_lanes, backend().capabilities().host_polling ? 4 : 0);
}

TEST_P(Adapters, SanitizeAPrefillThatTheCpuShares) {
  prompt_tokens_ = 2;
  rates_.prefill = rates_.prefill_more_rows = 8;
  const ExpertCounters done = expect_same_bits({.device_slots = 8, .fewest_device_slots = 8, .host_slots = 24});
  // The CPU has no model of AMD's matrix instructions, or of Vulkan's cooperative matrices.
  EXPECT_EQ(done.prefill_on_cpu > 0,
            GetParam() != "hip" && backend().description().find("cooperative") == std::string::npos);
}

TEST_P(Adapters, InHostMemoryWithExpertsInWaves) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_GT(expect_same_bits({.device_slots = 4, .fewest_device_slots = 4, .host_slots = 24}, 1, LowVram{}).misses, 0);
}

TEST_P(Adapters, WithACacheOfAnySize) {
  SLOW_UNDER_SANITIZERS();
  prompt_tokens_ = 9;
  for (const int entries : {0, 1, 48}) {
    cache_entries_ = entries;
    expect_same_bits({.device_slots = 12, .fewest_device_slots = 12, .host_slots = 24});
  }
}

// Once the cache has what the rows need, wiping the slots in host memory changes nothing.
TEST_P(Adapters, OffloadedExpertsAdaptersAreReadFromTheCache) {
  SLOW_UNDER_SANITIZERS();
  const std::vector<TokenId> tokens = random_tokens(3, 1);
  const std::vector<TokenRun> runs{{.tokens = tokens, .adapter = 0}, {.tokens = tokens, .sequence = 1, .adapter = 1}};
  for (const int entries : {0, 48}) {
    for (const bool prefills : {false, true}) {
      const ModelLimits limits = all_on_device_but_the_adapters(entries);
      ForcedModel forced(backend(), *checkpoint_, limits);
      AdapterStore& store = *forced.model().adapters();
      for (const int slot : {0, 1}) store.load(slot, kSyntheticAdapters[slot], 1);
      const auto run = [&] { return prefills ? forced.prompt(runs) : forced.step(runs); };
      const std::vector<Fingerprint> first = run();
      for (int step = 0; !prefills && step < 16; ++step) ASSERT_TRUE(same_rows(run(), first));
      for (int piece = 0; piece < 48; ++piece) {
        std::memset(store.experts().home(piece / 24, 1 + piece / 8 % 3, piece % 8), 0, limits.adapters->expert_bytes());
      }
      EXPECT_EQ(static_cast<bool>(same_rows(run(), first)), entries > 0) << entries << ' ' << prefills;
    }
  }
}

TEST_P(Adapters, ASlotThatIsLoadedAgainRunsInTheSameGraph) {
  SLOW_UNDER_SANITIZERS();
  const std::vector<TokenId> tokens = random_tokens(1, 1);
  for (const ModelLimits& limits : {with_room(), all_on_device_but_the_adapters(24)}) {
    ForcedModel forced(backend(), *checkpoint_, limits);
    AdapterStore& store = *forced.model().adapters();
    const auto step = [&](int slot) { return forced.step({{.tokens = tokens, .adapter = slot}}); };
    const Digest first = store.load(0, "synthetic:3", 1);
    const std::vector<Fingerprint> with_first = step(0);
    forced.prompt({{.tokens = tokens, .adapter = 0}});  // which leaves its experts' adapters in any cache

    EXPECT_NE(store.load(0, "synthetic:4", 1), first);
    const std::vector<Fingerprint> with_second = step(0);
    EXPECT_FALSE(same_rows(with_second, with_first));
    store.load(1, "synthetic:4", 1);
    EXPECT_TRUE(same_rows(step(1), with_second));
    EXPECT_EQ(store.load(1, "synthetic:3", 2), first);
    EXPECT_TRUE(same_rows(step(1), with_first));
  }
}

TEST_P(Adapters, PassFromModelToModelInAnyPlacement) {
  SLOW_UNDER_SANITIZERS();
  const std::vector<TokenId> tokens = random_tokens(2, 1);
  std::unique_ptr<AdapterStore> kept;
  std::vector<Fingerprint> expected;
  for (const bool offloaded : {false, true, true, false}) {
    ModelLimits limits = offloaded ? all_on_device_but_the_adapters(6) : with_room();
    limits.earlier_adapters = kept.get();
    ForcedModel forced(backend(), *checkpoint_, limits);
    AdapterStore& store = *forced.model().adapters();
    if (!kept) store.load(1, kSyntheticAdapters[0], 1);
    const std::vector<Fingerprint> prints = forced.prompt({{.tokens = tokens, .adapter = 1}});
    if (!kept) expected = prints;
    EXPECT_TRUE(same_rows(prints, expected)) << offloaded;
    if (offloaded && kept->experts().pinned_bytes() > 0) {
      EXPECT_EQ(store.experts().home(1, 1, 0), kept->experts().home(1, 1, 0));
    }
    kept = copy_to_host(&store);
    if (offloaded) {
      EXPECT_EQ(kept->experts().home(1, 1, 0), store.experts().home(1, 1, 0));
    }
  }
}

SLUICE_ON_EACH_BACKEND(Adapters);

class ImitatedAdapters : public Adapters {};

TEST_P(ImitatedAdapters, SanitizeWithATensorCoresArithmetic) { expect_each_as_if_alone(); }

INSTANTIATE_TEST_SUITE_P(, ImitatedAdapters, testing::Values("cpu_hopper"), ops::backend_case_name);

class EagerAdapters : public Adapters {};

TEST_P(EagerAdapters, SanitizeTheBlockingMissChannel) { expect_same_bits_in_each_way_of_missing(); }

INSTANTIATE_TEST_SUITE_P(, EagerAdapters, testing::Values("cpu_eager", "cuda_eager"), ops::backend_case_name);

class AdaptersOnGpu : public Adapters {};

// The prompts together are more than one slab of the dense MLP.
TEST_P(AdaptersOnGpu, AtTheRealWidths) {
  if (!is_fast()) GTEST_SKIP() << "too slow without a GPU";
  checkpoint_ = checkpoint::make_synthetic_checkpoint(
      {.layers = 4, .hidden_width = 6144, .expert_width = 3072, .vocabulary = 500});
  expect_same_bits_in_each_way_of_missing();
  prompt_tokens_ = 790;
  expect_each_as_if_alone();
}

INSTANTIATE_TEST_SUITE_P(, AdaptersOnGpu, testing::Values("cuda", "vulkan"), ops::backend_case_name);

}  // namespace
}  // namespace sluice::model
