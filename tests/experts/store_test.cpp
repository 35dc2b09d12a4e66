// Wherever experts sit, a store gives the bits of one that holds them all. The CPU stands in for a GPU here, with the
// same threads and the same miss channels.

#include <gmock/gmock.h>

#include <future>
#include <set>

#include "base/progress.h"
#include "device/graph_cache.h"
#include "experts/store_rig.h"
#include "ops/support/backend_fixture.h"
#include "support/errors.h"
#include "support/labels.h"

namespace sluice::experts {
namespace {

// There are 48 experts, 12 to a layer.
constexpr memory::ExpertTiers kExclusive{.device_slots = 28, .fewest_device_slots = 20, .host_slots = 40};
constexpr memory::ExpertTiers kInclusive{.device_slots = 24, .fewest_device_slots = 12, .host_slots = 48};
constexpr memory::ExpertTiers kFewestOnDevice{.device_slots = 12, .fewest_device_slots = 12, .host_slots = 48};
constexpr memory::ExpertTiers kWithDisk{.device_slots = 18, .fewest_device_slots = 12, .host_slots = 16};

constexpr MissRates kBalanced{.cpu = 2, .cpu_more_rows = 8, .link = 1, .fetch = 1};
constexpr MissRates kOnlyCpu{.cpu = 1, .cpu_more_rows = 1};
constexpr MissRates kOnlyLink{.link = 1};
constexpr MissRates kSharedPrefill{
    .cpu = 2, .cpu_more_rows = 8, .link = 1, .fetch = 1, .prefill = 2, .prefill_more_rows = 8};

class Store : public ops::BackendTest {
 protected:
  void SetUp() override {
    ops::BackendTest::SetUp();
    if (IsSkipped()) return;
    faulty_ = std::make_unique<FaultyBackend>(backend());
    choose_format(WeightFormat::kNvfp4);
  }

  void choose_format(WeightFormat format) {
    experts_ = std::make_unique<RandomExperts>(format);
    source_ = std::make_unique<RoutedSource>(layout());
    driver_ = std::make_unique<StoreDriver>(backend(), layout());
    resident_ = make_resident_store(backend(), layout());
    experts_->load(device(), *resident_);
  }

  void offload(
      const memory::ExpertTiers& tiers, std::optional<MissRates> rates, std::function<void()> before_read = [] {}) {
    store_.reset();
    faulty_->pinned.clear();
    tiers_ = tiers;
    arena_ = {faulty_->device(), tiers.device_slots * layout().slot_bytes(), layout().slot_bytes()};
    store_ = make_offload_store(*faulty_, layout(), tiers, arena_, {kRigRows, kRigRows, kRigRows},
                                experts_->reader(std::move(before_read)),
                                {.threads = 2, .rates = rates, .lanes = lanes_, .timeout = timeout_});
    experts_->load(device(), *store_);
  }

  void step(int rows) {
    std::vector<Routed> layers;
    for (int layer = layout().next_layer(0); layer >= 0; layer = layout().next_layer(layer + 1)) {
      layers.push_back(source_->next(layer, rows));
    }
    const std::vector<Bf16> got =
        rows % 2 == 0 ? driver_->step_in_lanes(*store_, layers) : driver_->step(*store_, layers);
    ASSERT_TRUE(got == driver_->step(*resident_, layers)) << "a step of " << rows << " rows";
    ASSERT_TRUE(std::ranges::all_of(got, [](Bf16 value) { return std::isfinite(to_float(value)); }));
  }

  // Steps and loans come between its layers, and it may be abandoned.
  void prefill(int chunks, int rows) {
    store_->begin_prefill(chunks * rows, 0);
    for (int layer = layout().next_layer(0); layer >= 0; layer = layout().next_layer(layer + 1)) {
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const Routed routed = source_->next(layer, rows);
        ASSERT_TRUE(driver_->chunk(*store_, routed) == driver_->chunk(*resident_, routed)) << "layer " << layer;
      }
      store_->end_prefill_layer();
      const int choice = source_->below(10);
      if (choice < 3) step(2);
      if (choice == 3) lend();
      if (choice == 4) break;
    }
    store_->end_prefill();
  }

  // Lends any slots that the tiers can spare, and overwrites them.
  void lend() {
    memory::LentSlots lent{std::vector<bool>(tiers_.device_slots), std::vector<bool>(tiers_.host_slots)};
    const device::Arena* host = lends_host_slots_ ? store_->lendable_host_slots() : nullptr;
    const std::vector garbage(layout().slot_bytes(), std::byte{0xFF});
    const int share = source_->below(4);  // in thirds
    for (int slot = tiers_.fewest_device_slots; slot < tiers_.device_slots; ++slot) {
      if (source_->below(3) < share) {
        lent.device[slot] = true;
      } else if (host != nullptr && source_->below(3) > 0) {
        lent.host[source_->below(tiers_.host_slots)] = true;
      }
    }
    store_->lend(lent);
    for (int slot = 0; slot < tiers_.device_slots; ++slot) {
      std::byte* memory = arena_.at((tiers_.device_slots - 1 - slot) * garbage.size());
      if (lent.device[slot]) device().copy_now(memory, garbage.data(), garbage.size());
    }
    for (int slot = 0; slot < tiers_.host_slots; ++slot) {
      if (lent.host[slot]) std::ranges::copy(garbage, host->at(slot * garbage.size()));
    }
    lent_host_slots_ += std::ranges::count(lent.host, true);
  }

  ExpertCounters exercise() {
    for (int round = 0; round < 150 && !HasFatalFailure(); ++round) {
      const int choice = source_->below(20);
      if (choice == 0) prefill(1, 1 + source_->below(3));
      if (choice == 1) prefill(1 + source_->below(2), 20 + source_->below(80));
      if (choice == 2) lend();
      step(choice < 15 ? 1 : 2 + source_->below(9));
    }
    const ExpertCounters counters = store_->counters();
    EXPECT_GT(counters.hits, 0);
    EXPECT_GT(counters.misses, 0);
    if (arena_.size() > 0) {
      EXPECT_EQ(faulty_->posts > 0, backend().capabilities().host_polling) << "the wrong miss channel ran";
    }
    return counters;
  }

  void keep_stepping() {
    for (int round = 0; round < 100'000 && !HasFatalFailure(); ++round) step(1 + round % 2 * 7);
  }

  const ExpertLayout& layout() const { return experts_->layout(); }

  std::chrono::milliseconds timeout_ = std::chrono::seconds(20);
  int lanes_ = 2;
  bool lends_host_slots_ = true;
  int64_t lent_host_slots_ = 0;
  std::unique_ptr<FaultyBackend> faulty_;
  std::unique_ptr<RandomExperts> experts_;
  std::unique_ptr<RoutedSource> source_;
  std::unique_ptr<StoreDriver> driver_;
  std::unique_ptr<ExpertStore> resident_;
  memory::ExpertTiers tiers_;
  device::Arena arena_;
  std::unique_ptr<ExpertStore> store_;
};

TEST_P(Store, ExclusiveTiersSwapAndNeverReadTheDisk) {
  offload(kExclusive, kBalanced);
  const ExpertCounters done = exercise();
  for (const int64_t count : {done.on_cpu, done.shared, done.over_link, done.prefill_copies, done.promotions,
                              done.write_backs, done.displaced, lent_host_slots_}) {
    EXPECT_GT(count, 0);
  }
  EXPECT_EQ(done.disk_reads, 0);
  EXPECT_EQ(done.extra_lanes > 0, backend().capabilities().host_polling);
}

TEST_P(Store, AMissesDownMatrixServesItsNextMissAndItsPromotion) {
  offload(kFewestOnDevice, kBalanced);
  const auto least = [this] { return std::min(store_->counters().staged, store_->counters().staged_promotions); };
  for (int round = 0; round < 2000 && least() < 10 && !HasFatalFailure(); ++round) step(1 + round % 2);
  EXPECT_GE(least(), 10);
}

TEST_P(Store, FewerSlotsThanALayerHasExperts) {
  offload({.device_slots = 7, .fewest_device_slots = 4, .host_slots = layout().count()}, kBalanced);
  EXPECT_EQ(exercise().disk_reads, 0);
  offload({.device_slots = 7, .fewest_device_slots = 4, .host_slots = 20}, kBalanced);
  EXPECT_GT(exercise().disk_reads, 0);
}

TEST_P(Store, NoKernelWaitsForTheDiskUnderAWatchdog) {
  faulty_->pretended.has_watchdog = true;
  offload({.device_slots = 12, .fewest_device_slots = 12, .host_slots = 16}, kBalanced);
  for (int round = 0; round < 20; ++round) step(3);
  EXPECT_GT(store_->counters().disk_reads, 0);
  EXPECT_EQ(faulty_->posts, 0);
  offload(kExclusive, kBalanced);
  EXPECT_EQ(store_->can_be_captured(), backend().capabilities().host_polling);
}

TEST_P(Store, AShortPassCopiesOnlyWhatWasAbsent) {
  offload(kExclusive, kBalanced);
  store_->begin_prefill(kRigRows, 0);
  for (int layer = layout().next_layer(0); layer >= 0; layer = layout().next_layer(layer + 1)) {
    const Routed routed = source_->next(layer, kRigRows);
    ASSERT_EQ(std::ssize(std::set(routed.picks.begin(), routed.picks.end())), layout().experts);
    ASSERT_TRUE(driver_->chunk(*store_, routed) == driver_->chunk(*resident_, routed)) << "layer " << layer;
    store_->end_prefill_layer();
  }
  store_->end_prefill();
  EXPECT_EQ(store_->counters().prefill_copies, layout().count() - kExclusive.device_slots);
}

TEST_P(Store, InclusiveTiersNeverWriteBack) {
  lends_host_slots_ = false;
  offload(kInclusive, std::nullopt);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.promotions, 0);
  EXPECT_EQ(done.write_backs + done.disk_reads, 0);
}

TEST_P(Store, OneLayersSlotsWithEveryMissOnTheCpu) {
  offload(kFewestOnDevice, kOnlyCpu);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.on_cpu, 0);
  EXPECT_EQ(done.shared + done.over_link, 0);
}

TEST_P(Store, TheDiskWithEveryMissOverTheLink) {
  offload(kWithDisk, kOnlyLink);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.over_link, 0);
  EXPECT_GT(done.disk_reads, 0);
  EXPECT_EQ(done.shared + done.on_cpu, 0);
}

TEST_P(Store, TheDiskWithMissesShared) {
  offload(kWithDisk, kBalanced);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.shared, 0);
  EXPECT_GT(done.disk_reads, 0);
}

TEST_P(Store, APromptReadsItsNextExpertBeforeTheLastIsReady) {
  std::atomic<int> begun = 0;
  std::atomic<bool> overlapped = false;
  offload({.device_slots = 18, .fewest_device_slots = 12, .host_slots = 20}, kOnlyLink, [&] {
    if (begun++ > 0) return;
    for (const Stopwatch watch; begun == 1 && watch.seconds() < 30;) std::this_thread::yield();
    overlapped = begun > 1;
  });
  prefill(1, kRigRows);
  store_.reset();
  EXPECT_TRUE(overlapped);
}

TEST_P(Store, MissesInAFloatFormatAreSharedToo) {
  choose_format(WeightFormat::kMxfp8);
  offload(kExclusive, kBalanced);
  const ExpertCounters done = exercise();
  for (const int64_t count : {done.on_cpu, done.shared, done.over_link}) EXPECT_GT(count, 0);
}

TEST_P(Store, Exl3IsLeftToTheDevice) {
  choose_format(WeightFormat::kTrellis);
  offload(kExclusive, kBalanced);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.over_link, 0);
  EXPECT_EQ(done.shared + done.on_cpu, 0);
}

TEST_P(Store, RefusedPinningWarnsAndLeavesMissesToTheCpu) {
  faulty_->refuses_pinning = true;
  testing::internal::CaptureStderr();
  offload(kExclusive, kOnlyLink);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("warning: cannot pin"));
  const ExpertCounters done = exercise();
  EXPECT_EQ(done.shared + done.over_link, 0);

  store_.reset();
  choose_format(WeightFormat::kTrellis);
  EXPECT_TRUE(fails_with([&] { offload(kExclusive, kOnlyLink); }, {"cannot pin", "--host-memory"}));
}

TEST_P(Store, MemoryComesInPiecesThatTheDeviceCanAllocateAndPin) {
  faulty_->pretended.largest_allocation = layout().slot_bytes() * 15 / 2;
  faulty_->pretended.largest_pinning = layout().slot_bytes() * 33 / 2;
  offload(kExclusive, kBalanced);
  EXPECT_EQ(faulty_->pinned.size(), 3);
  const ExpertCounters done = exercise();
  for (const int64_t count : {done.shared, done.over_link, done.write_backs, done.displaced}) EXPECT_GT(count, 0);
}

TEST_P(Store, AReadErrorFailsThatStepAndAllThatFollows) {
  offload(kWithDisk, kBalanced, [] { throw Error("cannot read shard 7"); });
  EXPECT_TRUE(fails_with([&] { keep_stepping(); }, {"shard 7"}));
  EXPECT_TRUE(fails_with([&] { step(1); }, {"shard 7"}));
  EXPECT_TRUE(fails_with([&] { prefill(1, 50); }, {"shard 7"}));
}

TEST_P(Store, AReadErrorFailsAPrompt) {
  offload(kWithDisk, kBalanced, [] { throw Error("cannot read shard 7"); });
  EXPECT_TRUE(fails_with([&] { prefill(1, 100); }, {"shard 7"}));
}

TEST_P(Store, AFailedCopyFailsTheStore) {
  offload(kExclusive, kBalanced);
  faulty_->copies_fail = true;
  EXPECT_TRUE(fails_with([&] { keep_stepping(); }, {"fallen off"}));
}

TEST_P(Store, HeatFromAnEarlierRunBringsItsExpertsIn) {
  offload(kExclusive, kBalanced);
  std::vector<float> heat = store_->heat();
  std::vector<Routed> layers;
  for (const int layer : {0, 2, 3, 4}) {
    layers.push_back(source_->next(layer, 1));
    layers.back().picks = {9, 10, 11};
    for (const int expert : layers.back().picks) heat[layout().id(layer, expert)] = 50;
  }
  store_->warm(heat);
  while (store_->counters().promotions < 12) std::this_thread::yield();
  driver_->step(*store_, layers);
  EXPECT_EQ(store_->counters().hits, 12);
}

INSTANTIATE_TEST_SUITE_P(, Store, testing::Values("cpu", "cpu_eager", SLUICE_GPU_KERNEL_SETS, "cuda_eager"),
                         ops::backend_case_name);

class SharedPrefill : public Store {
 protected:
  // Batches too short for any guess.
  ExpertCounters short_prefills(const MissRates& rates) {
    offload(kFewestOnDevice, rates);
    for (int round = 0; round < 20; ++round) prefill(1, 1 + source_->below(15));
    return store_->counters();
  }
};

TEST_P(SharedPrefill, TheCpuTakesNone) {
  const ExpertCounters done = short_prefills(kBalanced);
  EXPECT_GT(done.prefill_copies, 0);
  EXPECT_EQ(done.prefill_on_cpu, 0);
}

TEST_P(SharedPrefill, TheCpuTakesSome) {
  const ExpertCounters done = short_prefills(kSharedPrefill);
  EXPECT_GT(done.prefill_copies, 0);
  EXPECT_GT(done.prefill_on_cpu, 0);
}

TEST_P(SharedPrefill, TheCpuTakesAll) {
  const ExpertCounters done = short_prefills({.cpu = 1, .cpu_more_rows = 1, .prefill = 1, .prefill_more_rows = 1});
  EXPECT_EQ(done.prefill_copies, 0);
  EXPECT_GT(done.prefill_on_cpu, 0);
}

TEST_P(SharedPrefill, BesideStepsLoansAndTheDisk) {
  for (const memory::ExpertTiers& tiers : {kExclusive, kWithDisk}) {
    offload(tiers, kSharedPrefill);
    EXPECT_GT(exercise().prefill_on_cpu, 0);
  }
}

TEST_P(SharedPrefill, AFailedCopyFailsIt) {
  offload(kFewestOnDevice, kSharedPrefill);
  faulty_->copies_fail = true;
  EXPECT_TRUE(fails_with([&] { prefill(1, 60); }, {"fallen off"}));
}

INSTANTIATE_TEST_SUITE_P(, SharedPrefill,
                         testing::Values("cpu", "cpu_hopper", "cpu_ampere", "cuda", "cuda_portable", "cuda_eager",
                                         "vulkan_portable"),
                         ops::backend_case_name);

class PollingStore : public Store {};

TEST_P(PollingStore, TheDeviceGivesUpOnAStalledHost) {
  SLOW_UNDER_SANITIZERS();
  std::promise<void> release;
  timeout_ = std::chrono::milliseconds(200);
  offload(kWithDisk, kBalanced, [released = release.get_future().share()] { released.wait(); });
  EXPECT_TRUE(fails_with([&] { keep_stepping(); }, {"stalled"}));
  release.set_value();
  EXPECT_TRUE(fails_with([&] { step(1); }, {"stalled"}));
}

TEST_P(PollingStore, LanesPromoteMissesAsTheyFetchThem) {
  lanes_ = 4;
  offload(kExclusive, kBalanced);
  for (int round = 0; round < 2000 && store_->counters().promoted_misses < 20 && !HasFatalFailure(); ++round) step(2);
  const ExpertCounters done = store_->counters();
  EXPECT_GE(done.promoted_misses, 20);
  EXPECT_GT(done.layers_without_host, 0);
}

TEST_P(PollingStore, ALinkAsFastAsTheCpuTakesStripsOfGateAndUp) {
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kMxfp8, WeightFormat::kQ4K}) {
    choose_format(format);
    offload(kFewestOnDevice, MissRates{.cpu = 1, .cpu_more_rows = 4, .link = 1, .fetch = 1});
    for (int round = 0; round < 30; ++round) step(1 + round % 3 * 4);
    EXPECT_GT(store_->counters().divided, 10) << name_of(format);
    store_.reset();
  }
}

// The matrices that such misses leave staged lack those strips, which later misses and promotions must bring.
TEST_P(PollingStore, ACpuThatOutrunsTheLinkTakesStripsOfDown) {
  for (const WeightFormat format : {WeightFormat::kNvfp4, WeightFormat::kMxfp8, WeightFormat::kQ4K}) {
    choose_format(format);
    // With the link's rate for whole experts at 0, no strips of gate and up can be counted.
    offload(kFewestOnDevice, MissRates{.cpu = 1, .cpu_more_rows = 4, .fetch = 0.35});
    const auto least = [this] {
      const ExpertCounters done = store_->counters();
      return std::min({done.divided, done.staged, done.staged_promotions});
    };
    for (int round = 0; round < 3000 && least() < 10 && !HasFatalFailure(); ++round) step(1 + round % 4 / 3 * 4);
    EXPECT_GE(least(), 10) << name_of(format);
    store_.reset();
  }
}

INSTANTIATE_TEST_SUITE_P(, PollingStore, testing::Values("cpu", "cuda", "cuda_portable"), ops::backend_case_name);

class StoreOnCpu : public Store {};

TEST_P(StoreOnCpu, KernelsGetTheDevicesAddressesOfPinnedMemory) {
  SLOW_UNDER_SANITIZERS();
  faulty_->maps_elsewhere = true;
  offload(kExclusive, std::nullopt);  // measuring the rates reads that memory too
  offload(kExclusive, kBalanced);
  const ExpertCounters done = exercise();
  EXPECT_GT(done.shared, 0);
  EXPECT_GT(done.over_link, 0);
}

TEST_P(StoreOnCpu, AnUnknownTensorCoreLeavesPrefillToTheLink) {
  faulty_->has_unknown_sums = true;
  testing::internal::CaptureStderr();
  offload(kFewestOnDevice, kSharedPrefill);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("wait for the link alone"));
  prefill(1, 10);
  EXPECT_EQ(store_->counters().prefill_on_cpu, 0);
}

TEST_P(StoreOnCpu, GraphsAreBoundedByTheirNumberAndByFreeMemory) {
  for (const auto& [free_bytes, most] : {std::pair{kGiB, device::kMaxGraphRows}, {kMiB, device::kMostLanes + 1}}) {
    faulty_->pretended_free_bytes = free_bytes;
    device::GraphCache graphs(faulty_->device());
    const auto runs = std::make_shared<int>();
    for (int rows = 1; rows <= 256; ++rows) {
      for (int variant = 0; variant < 2; ++variant) graphs.run(rows, [runs] { ++*runs; }, variant);
    }
    EXPECT_EQ(*runs, 512);
    EXPECT_EQ(runs.use_count() - 1, most);
  }
}

INSTANTIATE_TEST_SUITE_P(, StoreOnCpu, testing::Values("cpu"), ops::backend_case_name);

class PagedExperts : public Store {};

TEST_P(PagedExperts, ServesMoreExpertsThanItHolds) {
  store_ = make_paged_store(backend(), layout(), 16, experts_->reader());
  experts_->load(device(), *store_);
  EXPECT_GT(exercise().disk_reads, 0);
}

INSTANTIATE_TEST_SUITE_P(, PagedExperts, testing::Values("cpu"), ops::backend_case_name);

}  // namespace
}  // namespace sluice::experts
