#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <list>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "bench/synthetic_routing.h"
#include "experts/directory.h"
#include "experts/forecaster.h"
#include "experts/miss_split.h"
#include "experts/router_clock.h"
#include "experts/staging_slots.h"
#include "support/labels.h"

namespace sluice::experts {
namespace {

constexpr bench::RoutingShape kRelease{.layers = 57, .experts = 128, .picks = 4};
constexpr ops::ExpertShape kExpert{{WeightFormat::kNvfp4, 6144, 6144}, {WeightFormat::kNvfp4, 6144, 3072}};
// The published figures come from a trace of this length, less its start.
constexpr int kTokens = 1904;
constexpr int kUncounted = 100;
constexpr double kCountedPicks = (kTokens - kUncounted) * 228.0;

const bench::ForcedPicks& trace() {
  static const bench::ForcedPicks kTrace = [] {
    ThreadPool pool(2);
    return bench::synthetic_routing(kRelease, {kTokens, 1}, pool);
  }();
  return kTrace;
}

double lru_miss_percent(size_t slots) {
  std::list<int> recent;
  std::vector<std::list<int>::iterator> places(size_t{57} * 128, recent.end());
  int misses = 0;
  for (int token = 0; token < kTokens; ++token) {
    for (int layer = 0; layer < kRelease.layers; ++layer) {
      for (const int expert : trace().at(token, layer)) {
        auto& place = places[layer * 128 + expert];
        misses += place == recent.end() && token >= kUncounted ? 1 : 0;
        if (place != recent.end()) recent.erase(place);
        place = recent.insert(recent.end(), layer * 128 + expert);
        if (recent.size() <= slots) continue;
        places[recent.front()] = recent.end();
        recent.pop_front();
      }
    }
  }
  return 100 * misses / kCountedPicks;
}

// From the cachalot project's trace of MiniMax-M3.
TEST(SyntheticRouting, MissesAsTheTrainedModelDoes) {
  SLOW_UNDER_SANITIZERS();
  for (const auto& [slots, published] :
       {std::pair{584, 55.3}, {876, 45.5}, {1240, 36.1}, {1824, 25.7}, {2481, 17.9}, {3300, 11.5}}) {
    EXPECT_NEAR(lru_miss_percent(slots), published, 1.5) << slots << " slots";
  }
}

// From the Strata project's traces of M3.1.
TEST(SyntheticRouting, NeighbouringTokensShareExpertsAsPublished) {
  SLOW_UNDER_SANITIZERS();
  for (const auto& [window, published] : {std::pair{2, 0.86}, {4, 0.74}, {6, 0.67}, {8, 0.61}, {16, 0.475}}) {
    double distinct = 0;
    for (int layer = 0; layer < kRelease.layers; ++layer) {
      for (int first = 0; first < kTokens - kTokens % window; first += window) {
        std::set<int> experts;
        for (int token = first; token < first + window; ++token) {
          experts.insert(trace().at(token, layer).begin(), trace().at(token, layer).end());
        }
        distinct += static_cast<double>(experts.size());
      }
    }
    EXPECT_NEAR(distinct / (228 * (kTokens - kTokens % window)), published, 0.03) << window << " tokens";
  }
}

// The policy for which the inference-optimization-playbook project gives its rates on M3.1: 64 slots a layer, counters
// with a half-life of 230 tokens that only decode feeds, and up to 8 swaps a token.
class PublishedCache {
 public:
  int misses_at(const bench::ForcedPicks& picks, int position) {
    int misses = 0;
    std::vector<std::tuple<float, int*, int*>> swaps;
    for (int layer = 0; layer < kRelease.layers; ++layer) {
      auto& [heat, order] = layers_[layer];
      const auto absent = order.begin() + 64;
      for (float& value : heat) value *= std::exp2(-1.0F / 230);
      for (const int expert : picks.at(position, layer)) {
        heat[expert] += 1;
        misses += static_cast<int>(std::count(absent, order.end(), expert));
      }
      const auto colder = [&heat = heat](int one, int other) { return heat[one] < heat[other]; };
      int& out = *std::min_element(order.begin(), absent, colder);
      int& in = *std::max_element(absent, order.end(), colder);
      if (colder(out, in)) swaps.emplace_back(heat[out] - heat[in], &out, &in);
    }
    std::ranges::sort(swaps);
    swaps.resize(std::min<size_t>(swaps.size(), 8));
    for (const auto& [loss, out, in] : swaps) std::swap(*out, *in);
    return misses;
  }

 private:
  struct Layer {
    Layer() { std::iota(order.begin(), order.end(), 0); }
    std::array<float, 128> heat{};
    std::array<int, 128> order{};  // those in the cache come first
  };
  std::vector<Layer> layers_{kRelease.layers};
};

// That project reports 15% on a replay of agents' sessions, and 24 to 29% on their tool calls of 23 to 132 tokens. It
// does not give the lengths of the sessions' other replies, so those are assumed.
TEST(SyntheticRouting, ChangesTopicAsAnAgentsWorkDoes) {
  SLOW_UNDER_SANITIZERS();
  const std::vector replies{400, 23, 700, 132, 1100, 60, 40, 500, 90};
  bench::RoutingScript script{.conversation = 1};
  for (const int tokens : replies) {
    script.topic_changes.push_back(script.positions);
    script.positions += tokens;
  }
  ThreadPool pool(2);
  const bench::ForcedPicks picks = bench::synthetic_routing(kRelease, script, pool);
  PublishedCache cache;
  double all = 0, all_tokens = 0, calls = 0, call_tokens = 0;
  for (int turn = 0, position = 0; turn < std::ssize(replies); ++turn) {
    double misses = 0;
    for (int token = 0; token < replies[turn]; ++token) misses += cache.misses_at(picks, position++) / 228.0;
    if (turn == 0) continue;
    all += misses, all_tokens += replies[turn];
    if (replies[turn] <= 132) calls += misses, call_tokens += replies[turn];
  }
  EXPECT_NEAR(100 * all / all_tokens, 15, 1.5);
  EXPECT_NEAR(100 * calls / call_tokens, 26.5, 2.5);
}

constexpr int kH200Slots = 3840;

struct Traffic {
  int misses = 0;
  int promotions = 0;
};

// Replays the trace in steps of `rows` neighbouring tokens, with as many swaps as the link can carry in a step.
Traffic reply_in_steps(int rows, int swaps, bool ranked = false) {
  const ExpertLayout layout{std::vector(57, kExpert), 128, 4};
  Directory directory(layout,
                      {kH200Slots, kH200Slots, memory::host_slots_without_disk(layout.count(), 128, kH200Slots)});
  ExpertHistogram tally(128);
  PickForecaster forecaster(layout);
  std::vector<int32_t> rankings;  // of the step before
  Traffic traffic;
  for (int first = 0; first < kTokens; first += rows) {
    if (first == kUncounted) traffic = {};
    if (!rankings.empty()) {
      directory.set_forecast(forecaster.forecast(std::array{ops::RowRun{0, rows, first - rows}},
                                                 std::exchange(rankings, {}), [&] { return directory.take_counts(); }));
    }
    for (int layer = 0; layer < kRelease.layers; ++layer) {
      std::vector<int32_t> picks;
      for (int token = first; token < first + rows; ++token) {
        picks.insert(picks.end(), trace().at(token, layer).begin(), trace().at(token, layer).end());
      }
      tally.count(picks);
      for (const int expert : tally.experts())
        traffic.misses += directory[layout.id(layer, expert)].on_device() ? 0 : 1;
      directory.observe(layer, tally.experts(), static_cast<float>(rows), ranked);
      for (int token = first; ranked && token < first + rows; ++token) {
        std::ranges::copy(trace().ranking(token, layer), std::back_inserter(rankings));
      }
    }
    for (int swap = 0; swap < swaps; ++swap) {
      const std::optional<Move> up = directory.promote();
      const std::optional<Move> down = directory.write_back();
      if (up) directory.finish(*up), ++traffic.promotions;
      if (down) directory.finish(*down);
      if (!up && !down) break;
    }
  }
  for (ExpertId id = 0; id < layout.id_count(); ++id) EXPECT_TRUE(directory[id].on_device() || directory[id].on_host());
  return traffic;
}

// LRU promotes every miss, which the link has no time for.
TEST(Directory, MissesLittleMoreThanLruWithFewerPromotions) {
  SLOW_UNDER_SANITIZERS();
  const auto [misses, promotions] = reply_in_steps(1, 14);
  EXPECT_LT(100 * misses / kCountedPicks, 1.1 * lru_miss_percent(kH200Slots));
  EXPECT_LT(promotions, misses * 0.7);
}

TEST(Directory, FollowsTheTextAsCloselyWhenDraftsAreAccepted) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_LT(100 * reply_in_steps(4, 40).misses / kCountedPicks, 1.1 * lru_miss_percent(kH200Slots));
}

TEST(Directory, RankingsSaveMissesThatPicksAloneDoNot) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_LT(reply_in_steps(1, 11, true).misses, 0.72 * reply_in_steps(1, 11).misses);
  EXPECT_LT(reply_in_steps(4, 40, true).misses, 0.8 * reply_in_steps(4, 40).misses) << "with drafts";
}

// The misses of a reply's first tokens, after a prompt that has drawn every expert through the device.
int misses_after_prompt(bool write_backs) {
  constexpr int kPrefill = 256;
  const ExpertLayout layout{std::vector(57, kExpert), 128, 4};
  Directory directory(layout,
                      {kH200Slots, kH200Slots, memory::host_slots_without_disk(layout.count(), 128, kH200Slots)});
  int misses = 0;
  for (int layer = 0; layer < kRelease.layers; ++layer) {
    for (ExpertId id = layout.id(layer, 0); id < layout.id(layer + 1, 0); ++id) {
      if (!directory[id].on_device()) directory.finish(directory.stage(id, layer, false).value());
    }
    for (int token = 0; token < kPrefill; ++token) {
      directory.observe(layer, std::vector<int32_t>(trace().at(token, layer).begin(), trace().at(token, layer).end()));
    }
    while (const auto move = write_backs ? directory.write_back(layer + 1, true) : std::nullopt) {
      directory.finish(*move);
    }
  }
  for (int token = kPrefill; token < kPrefill + 16; ++token) {
    for (int layer = 0; layer < kRelease.layers; ++layer) {
      for (const int expert : trace().at(token, layer))
        misses += directory[layout.id(layer, expert)].on_device() ? 0 : 1;
    }
  }
  return misses;
}

TEST(Directory, APromptLeavesItsHottestExpertsOnTheDevice) {
  SLOW_UNDER_SANITIZERS();
  EXPECT_LT(misses_after_prompt(true), 0.65 * misses_after_prompt(false));
}

TEST(Directory, EachPromptOfABatchHeatsItsOwnExperts) {
  const ExpertLayout layout{{kExpert}, 128, 1};
  Directory directory(layout, {128, 128, 128});
  std::vector<int32_t> picks(300, 7);
  picks.resize(600, 9);
  directory.observe_prefill(0, picks, std::array{ops::RowRun{0, 300}, ops::RowRun{300, 300}});
  EXPECT_GT(directory.heat()[7], 80);
  EXPECT_NEAR(directory.heat()[7], directory.heat()[9], 1);
}

std::vector<MissWay> ways(const std::vector<int>& rows, const MissRates& rates) {
  std::vector<Miss> misses(rows.size());
  for (size_t index = 0; index < rows.size(); ++index) misses[index] = {static_cast<int>(index), rows[index]};
  split_misses(misses, kExpert, rates);
  std::vector<MissWay> chosen(rows.size());
  for (const Miss& miss : misses) chosen[miss.expert] = miss.way;
  return chosen;
}

TEST(MissSplit, TheCpuTakesWholeExpertsWhileAPromotionCrossesTheLink) {
  using enum MissWay;
  constexpr MissRates kServer{.cpu = 96e9, .cpu_more_rows = 300e9, .link = 48e9, .fetch = 48e9};
  std::vector<Miss> first{{0, 1}, {1, 1, kPromoted}};
  MissBacklog backlog = split_misses(first, kExpert, kServer);
  EXPECT_EQ(first[0].expert, 1);
  std::vector chosen{first[0].way, first[1].way};
  for (int lane = 0; lane < 2; ++lane) {
    Miss next{0, 1};
    backlog = split_misses({&next, 1}, kExpert, kServer, backlog);
    chosen.push_back(next.way);
  }
  EXPECT_EQ(chosen, (std::vector{kPromoted, kCpu, kCpu, kShared}));
}

TEST(Directory, AWriteBackIsUrgentOnlyIfItGainsMuchAndMissesLeaveItNoTime) {
  const auto is_urgent = [](float gain, double miss_fraction) {
    const ExpertLayout layout{std::vector(2, kExpert), 64, 4};
    Directory directory(layout, {.device_slots = 100, .fewest_device_slots = 100, .host_slots = 100});
    while (const std::optional<Move> move = directory.promote()) directory.finish(*move);
    std::vector<float> heat(layout.id_count());
    for (ExpertId id = 0; id < layout.id_count(); ++id) heat[id] = directory[id].on_host() ? gain : 0;
    directory.warm(heat);
    directory.set_miss_fraction(miss_fraction);
    return directory.write_back().value().urgent;
  };
  EXPECT_TRUE(is_urgent(20, 0.9));
  EXPECT_FALSE(is_urgent(4, 0.9));
  EXPECT_FALSE(is_urgent(20, 0.3));
}

TEST(Directory, AStepsSlotsAreNotFilledUntilItEnds) {
  const ExpertLayout layout{std::vector(2, kExpert), 64, 4};
  Directory directory(layout, {.device_slots = 100, .fewest_device_slots = 100, .host_slots = 128});
  while (const std::optional<Move> move = directory.promote()) directory.finish(*move);
  std::vector<int> promotions;
  for (int step = 0; step < 3; ++step) {
    std::set<int> held;
    for (ExpertId id = 0; id < layout.id_count(); ++id) held.insert(directory[id].device);
    directory.hold_device_slots(2);
    directory.observe(0, std::array{60, 61, 62, 63});
    promotions.push_back(0);
    while (const std::optional<Move> move = directory.promote()) {
      EXPECT_FALSE(held.contains(move->slot));
      directory.finish(*move);
      ++promotions.back();
    }
    directory.release_device_slots();
  }
  EXPECT_EQ(promotions, (std::vector{0, 3, 1}));
}

TEST(MissSplit, FollowsTheRates) {
  using enum MissWay;
  constexpr MissRates kServer{.cpu = 92e9, .cpu_more_rows = 300e9, .link = 45e9, .fetch = 51e9};
  EXPECT_EQ(ways({1}, kServer), std::vector{kShared});
  EXPECT_EQ(ways({1}, {.cpu = 60e9, .cpu_more_rows = 200e9, .link = 10e9, .fetch = 12e9}), std::vector{kCpu});
  EXPECT_EQ(ways({1}, {.cpu = 20e9, .cpu_more_rows = 60e9, .link = 45e9, .fetch = 51e9}), std::vector{kLink});
  EXPECT_EQ(ways({1, 4, 1}, kServer), (std::vector{kCpu, kLink, kCpu}));

  const std::vector<MissWay> many = ways(std::vector(30, 1), kServer);
  EXPECT_NEAR(std::ranges::count(many, kLink), 10, 1);
  EXPECT_LE(std::ranges::count(many, kShared), ops::kMostSharedMisses);
}

TEST(MissSplit, AStagedMissIsSharedAndLeavesTheLinkToOthers) {
  constexpr MissRates kEven{.cpu = 50e9, .cpu_more_rows = 300e9, .link = 50e9, .fetch = 50e9};
  std::vector<Miss> misses{{.expert = 0, .rows = 1, .staged = StagedMatrix{}}, {.expert = 1, .rows = 1}};
  const MissBacklog ends = split_misses(misses, kExpert, kEven);
  EXPECT_EQ(misses[0].expert, 1);
  EXPECT_EQ(misses[0].way, MissWay::kLink);
  EXPECT_EQ(misses[1].way, MissWay::kShared);
  EXPECT_DOUBLE_EQ(ends.cpu, kExpert.gate_up.bytes() / kEven.cpu);
  EXPECT_DOUBLE_EQ(ends.link, kExpert.bytes() / kEven.link);
}

TEST(StagingSlots, KeepTheMatricesThatWereUsedLastAndThoseThatAreHeld) {
  const ExpertLayout layout{{{{WeightFormat::kNvfp4, 128, 64}, {WeightFormat::kNvfp4, 64, 64}}}, 128, 4};
  std::vector<std::byte> memory(StagingSlots::device_bytes(layout));
  StagingSlots slots(layout, memory.data());
  std::byte* held = slots.take(0);
  EXPECT_FALSE(slots.hold(0)) << "it has yet to be filled";
  std::byte* used_again = slots.take(1);
  slots.release({used_again});
  for (ExpertId expert = 2; expert < layout.experts; ++expert) {
    std::byte* slot = slots.take(expert);
    ASSERT_TRUE(slot != held && slot != used_again) << expert;
    slots.release({slot});
    ASSERT_EQ(slots.hold(1).value().memory, used_again);
    slots.release({used_again});
  }
  const ExpertId oldest_kept = layout.experts - (StagingSlots::kCount - 2);
  EXPECT_TRUE(slots.hold(oldest_kept));
  EXPECT_FALSE(slots.hold(oldest_kept - 1));

  slots.release({held, 512});
  const StagedMatrix promoted = slots.hold(0).value();
  EXPECT_EQ(promoted.lacking, 512);
  slots.release({slots.hold(0).value().memory, 0});
  slots.release(promoted);
  EXPECT_EQ(slots.hold(0).value().lacking, 0) << "a miss has fetched the rest meanwhile";
}

TEST(MissSplit, StripsLetTheCpuAndTheLinkEndTogether) {
  // Of gate and up that the link takes, or below 0, of down that the CPU takes.
  const auto part = [](double cpu, double link) {
    const MissRates rates{.cpu = cpu, .cpu_more_rows = 300e9, .link = link, .fetch = link};
    Miss miss{0, 1};
    MissBacklog backlog = split_misses({&miss, 1}, kExpert, rates);
    EXPECT_EQ(miss.way, MissWay::kShared);
    const ops::DividedExpert divided = divide_miss(miss, kExpert, rates, backlog);
    return 1.0 * divided.columns / kExpert.inner_width() - 1.0 * divided.end_skipped / kExpert.hidden_width();
  };
  EXPECT_NEAR(part(96e9, 48e9), 0, 0.01);
  EXPECT_NEAR(part(72e9, 48e9), 0.1, 0.01);  // the link has 40% of the bytes, and the down matrix is a third
  EXPECT_LT(part(110e9, 48e9), 0);
}

TEST(MissSplit, DividingEndsBothSidesTogether) {
  for (const double link : {30e9, 70e9}) {
    const MissRates rates{.cpu = 100e9, .cpu_more_rows = 300e9, .link = link, .fetch = link};
    std::vector<Miss> misses{{.expert = 5, .rows = 1}};
    MissBacklog ends = split_misses(misses, kExpert, rates, {}, /*will_divide=*/true);
    ASSERT_EQ(misses[0].way, MissWay::kShared);
    const ops::DividedExpert divided = divide_miss(misses[0], kExpert, rates, ends);
    EXPECT_EQ(divided.expert, 5);
    EXPECT_EQ(divided.end_skipped > 0, link < rates.cpu / 2);
    EXPECT_EQ(divided.columns > 0, link > rates.cpu / 2);
    EXPECT_NEAR(ends.cpu, ends.link, 3e-6);
    EXPECT_NEAR(ends.cpu, kExpert.bytes() / (rates.cpu + link), 10e-6);
  }
}

TEST(RouterClock, ExpectsTheUsualTimeAfterEachKindOfLayer) {
  RouterClock clock;
  double now = 0;
  const auto usual = [](bool missed, bool last) { return (missed ? 1.0 : 2.0) + (last ? 8 : 0); };
  clock.layer_left_link(now, false, false);
  EXPECT_FALSE(clock.due(now)) << "it has timed no such layer";
  clock.router_picked(now += 3);
  for (int layer = 0; layer < 800; ++layer) {
    const bool missed = layer % 2 == 1;
    const bool last = layer % 4 >= 2;
    clock.layer_left_link(now, missed, last);
    if (layer > 700) {
      EXPECT_NEAR(clock.due(now).value() - now, usual(missed, last), usual(missed, last) / 25) << layer;
      EXPECT_FALSE(clock.due(now + 20)) << "the router is overdue";
    }
    const bool stalled = layer % 11 == 10;
    clock.router_picked(now += stalled ? 500 : usual(missed, last));
    EXPECT_FALSE(clock.due(now));
  }
}

TEST(Lending, TheColdestExpertsGiveWayWhicheverSlotsAreLent) {
  const ExpertLayout layout{.layers = {kExpert, kExpert}, .experts = 8, .picks_per_row = 4};
  Directory directory(layout, {.device_slots = 12, .fewest_device_slots = 8, .host_slots = 16});
  std::vector<float> heat(16);
  std::iota(heat.begin(), heat.end(), 1);
  directory.warm(heat);
  while (const std::optional<Move> move = directory.promote()) directory.finish(*move);
  const auto coldest_on_device = [&] {
    return *std::ranges::find_if(std::views::iota(0), [&](ExpertId id) { return directory[id].on_device(); });
  };
  ASSERT_EQ(coldest_on_device(), 4);

  std::vector<bool> lent(12);
  for (const ExpertId hottest : {13, 14, 15}) lent[directory[hottest].device] = true;
  std::vector<Move::Kind> moves;
  EXPECT_EQ(directory.lend({lent}, [&](const Move& move) { moves.push_back(move.kind); }), 3);
  EXPECT_EQ(moves, std::vector(3, Move::Kind::kShift));
  EXPECT_EQ(coldest_on_device(), 7);
  EXPECT_EQ(directory.device_slots(), 9);
}

// Three layers are wide. The host has the fewest slots that avoid the disk, so nearly every promotion needs a
// write-back.
TEST(SlotsOfSeveralSizes, HoldOnlyWhatFitsAndStillLearnTheRouting) {
  SLOW_UNDER_SANITIZERS();
  using enum WeightFormat;
  ExpertLayout layout{.experts = kRelease.experts, .picks_per_row = kRelease.picks};
  for (int layer = 0; layer < kRelease.layers; ++layer) {
    layout.layers.push_back(
        {{layer % 2 == 0 ? kIq1M : kIq2Xxs, 6144, 6144}, {layer < 54 ? kIq3Xxs : kIq4Xs, 6144, 3072}});
  }
  const auto miss_percent = [&](uint64_t usual) {
    const memory::ExpertTiers tiers{2000, 1800, memory::host_slots_without_disk(layout.count(), 128, 1800), usual};
    Directory directory(layout, tiers);
    int misses = 0;
    for (int token = 0; token < 400; ++token) {
      for (int layer = 0; layer < kRelease.layers; ++layer) {
        for (const int expert : trace().at(token, layer))
          misses += token >= 200 && !directory[layout.id(layer, expert)].on_device();
        directory.observe(layer,
                          std::vector<int32_t>(trace().at(token, layer).begin(), trace().at(token, layer).end()));
      }
      if (token % 100 == 50) {
        std::vector<bool> lent(token == 50 ? 1800 : 2000);
        lent.resize(2000, true);
        directory.lend({lent}, [](const Move&) {});
      }
      for (int round = 0; round < 60; ++round) {
        for (const auto& move : {directory.promote(), directory.write_back()}) {
          if (move) directory.finish(*move);
        }
      }
    }
    EXPECT_TRUE(std::ranges::all_of(std::views::iota(0, layout.id_count()), [&](ExpertId id) {
      const ExpertPlace place = directory[id];
      const uint64_t bytes = layout.layers[layout.layer_of(id)].bytes();
      if (!place.on_host()) return place.device >= (usual > 0 ? 128 : 0) && (usual == 0 || bytes <= usual);
      return directory.host_slot_bytes()[place.host] == bytes && (usual == 0 || place.device < 128 || bytes <= usual);
    }));
    return 100.0 * misses / (200 * 228);
  };
  const double with_one_size = miss_percent(0);
  EXPECT_LT(with_one_size, 30);
  EXPECT_LT(miss_percent(memory::usual_expert_bytes(layout.sizes())), with_one_size + 1);
}

}  // namespace
}  // namespace sluice::experts
