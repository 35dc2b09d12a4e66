// Drafts change no bit of a reply. Random weights agree with their drafter only by luck, so these tests make their
// luck: a greedy reply is held to two tokens, and a sampled one is so hot that the noise, which the two share, mostly
// decides.

#include <numeric>
#include <thread>

#include "checkpoint/synthetic/drafter.h"
#include "engine/media_requests.h"
#include "engine/scheduler_fixture.h"
#include "engine/sum_constraint.h"
#include "support/files.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

constexpr std::array kKinds{checkpoint::DrafterKind::kDspark, checkpoint::DrafterKind::kDflash2};

GenerationRequest hot(int prompt_tokens, int max_tokens, uint64_t seed, std::optional<int> depth = kMaxDrafts) {
  GenerationRequest made = request(prompt_tokens, max_tokens, seed);
  made.sampling = {.temperature = 3, .top_p = 0.99F, .seed = seed};
  made.draft_depth = depth;
  return made;
}

GenerationRequest plain(GenerationRequest request) {
  request.draft_depth = 0;
  return request;
}

// Allows everything, but throws when it is taken off one path.
class OnlyAlong final : public TokenConstraint {
 public:
  OnlyAlong(model::Fingerprint path, std::shared_ptr<std::atomic<int>> failures)
      : path_(std::move(path)), failures_(std::move(failures)) {}

  bool fill(std::span<uint32_t> /*allowed*/) override { return false; }
  void advance(TokenId token) override {
    if (path_.at(tokens_++).first == token) return;
    ++*failures_;
    throw Error("off the path");
  }
  void rewind(int count) override { tokens_ -= count; }

 private:
  model::Fingerprint path_;
  std::shared_ptr<std::atomic<int>> failures_;
  size_t tokens_ = 0;
};

class Drafts : public SchedulerFixture {
 protected:
  // DFlash2 drafts among its best 32 tokens only.
  Drafts() { candidates_ = 30; }

  void start_with(checkpoint::DrafterKind kind, model::ModelLimits limits = {},
                  const std::optional<std::filesystem::path>& cache_dir = {}) {
    drafter_ = checkpoint::make_synthetic_drafter(kind, checkpoint_.config());
    if (limits.pages == 0) limits = {.prefill_rows = 256, .sequences = 3, .window = 640, .pages = 15};
    limits.drafter = drafter_.get();
    limits.decode_rows = 24;
    start(limits, cache_dir);
  }

  DraftCounters drafts() const { return scheduler_->stats().drafts; }
  // A drafter is deterministic too, so these show whether it saw the same context.
  auto accepted_in(const std::function<void()>& work) {
    const auto before = drafts().accepted;
    work();
    auto accepted = drafts().accepted;
    std::ranges::transform(accepted, before, accepted.begin(), std::minus());
    return accepted;
  }

  testing::AssertionResult rounds_ended_in_every_way() const {
    const auto [passes, seconds, verified, accepted] = drafts();
    if (verified[0] > accepted[0] && accepted[0] > accepted[2] && accepted[2] > 0) return testing::AssertionSuccess();
    return testing::AssertionFailure() << testing::PrintToString(accepted) << " of "
                                       << testing::PrintToString(verified);
  }

  std::unique_ptr<checkpoint::DrafterCheckpoint> drafter_;
};

TEST_P(Drafts, AreTheSameInAnyNumberOfLanes) {
  SLOW_UNDER_SANITIZERS();
  model::ModelLimits limits{.prefill_rows = 256, .sequences = 4, .window = 256, .pages = 8};
  std::vector<int64_t> extra_lanes;
  const auto converse = [&](int lanes) {
    limits.tiers = {.device_slots = 8, .fewest_device_slots = 8, .host_slots = 16};
    limits.borrows_scratch = true;
    limits.offload = {.rates = experts::MissRates{.cpu = 2, .cpu_more_rows = 8, .link = 1, .fetch = 1}, .lanes = lanes};
    start_with(checkpoint::DrafterKind::kDspark, limits);
    const Transcript& first = add(hot(30, 40, 1, 3));
    const Transcript& second = add(hot(20, 40, 2, 2));
    const Transcript& third = add(hot(25, 30, 3, 1));
    const Transcript& fourth = add(hot(10, 20, 4, 2));
    drain();
    extra_lanes.push_back(model_->expert_counters().extra_lanes);
    return std::tuple(first, second, third, fourth, drafts().accepted);
  };
  const auto in_one_lane = converse(1);
  EXPECT_TRUE(converse(2) == in_one_lane);
  EXPECT_TRUE(converse(4) == in_one_lane);
  EXPECT_EQ(extra_lanes[0], 0);
  EXPECT_EQ(extra_lanes[1] > 0 && extra_lanes[2] > extra_lanes[1], backend().capabilities().host_polling);
  EXPECT_GT(drafts().accepted[0], 0);
}

TEST_P(Drafts, EqualDecodingWithNoDrafterInEveryCacheFormatAcrossPages) {
  SLOW_UNDER_SANITIZERS();
  for (const ops::CacheFormat format : ops::kCacheFormats) {
    const model::ModelLimits limits{
        .prefill_rows = 256, .sequences = 1, .window = 256, .pages = 2, .cache_format = format};
    start(limits);
    const Transcript expected = alone(hot(100, 70, 1));
    for (const checkpoint::DrafterKind kind : kKinds) {
      start_with(kind, limits);
      EXPECT_EQ(alone(hot(100, 70, 1)), expected) << name_of(kind) << ", " << name_of(format);
      EXPECT_TRUE(rounds_ended_in_every_way());
      const auto accepted = drafts().accepted;
      EXPECT_EQ(counters().steps + std::reduce(accepted.begin(), accepted.end()), 69);
    }
  }
}

TEST_P(Drafts, StopShortOfTheWindowsEnd) {
  SLOW_UNDER_SANITIZERS();
  start_with(checkpoint::DrafterKind::kDflash2, {.prefill_rows = 128, .sequences = 1, .window = 128, .pages = 1});
  EXPECT_EQ(alone(hot(108, 20, 1)), alone(plain(hot(108, 20, 1))));
  EXPECT_GT(drafts().verified[0], 0);
}

TEST_P(Drafts, EqualPlainDecodingWhenGreedy) {
  SLOW_UNDER_SANITIZERS();
  candidates_ = 2;
  for (const checkpoint::DrafterKind kind : kKinds) {
    start_with(kind);
    for (const uint64_t seed : {1, 2}) {
      GenerationRequest greedy = hot(110, 60, seed, 3);
      greedy.sampling.temperature = 0;
      greedy.logits_params.frequency_penalty = 1;
      EXPECT_EQ(alone(greedy), alone(plain(greedy))) << name_of(kind);
    }
    EXPECT_TRUE(rounds_ended_in_every_way());
  }
}

TEST_P(Drafts, EqualPlainDecodingPastTheWindowHoweverThePromptWasCut) {
  SLOW_UNDER_SANITIZERS();
  std::vector<std::array<int64_t, kMaxDrafts>> accepted;
  for (const int prefill_rows : {2200, 700}) {
    start_with(checkpoint::DrafterKind::kDflash2,
               {.prefill_rows = prefill_rows, .sequences = 1, .window = 2304, .pages = 18});
    const Transcript drafted = alone(hot(2150, 60, 1));
    EXPECT_TRUE(rounds_ended_in_every_way());
    EXPECT_EQ(alone(plain(hot(2150, 60, 1))), drafted);
    accepted.push_back(drafts().accepted);
  }
  EXPECT_EQ(accepted[0], accepted[1]);
}

TEST_P(Drafts, EqualPlainDecodingSideBySideWhenRowsAndPagesRunOut) {
  SLOW_UNDER_SANITIZERS();
  for (const checkpoint::DrafterKind kind : kKinds) {
    start_with(kind, {.prefill_rows = 64, .sequences = 5, .window = 640, .pages = 6});
    const std::vector requests{hot(120, 50, 1), hot(100, 60, 2, std::nullopt), hot(90, 70, 3, 2), hot(110, 40, 4, 0),
                               hot(60, 90, 5)};
    std::vector<const Transcript*> together;
    together.reserve(requests.size());
    for (const GenerationRequest& request : requests) together.push_back(&add(request));
    drain();
    EXPECT_TRUE(rounds_ended_in_every_way());
    EXPECT_GT(preemptions(), 0);
    EXPECT_GT(counters().recomputed_rows, 0);
    for (size_t index = 0; index < requests.size(); ++index) {
      EXPECT_EQ(*together[index], alone(plain(requests[index]))) << name_of(kind) << ", request " << index;
    }
  }
}

TEST_P(Drafts, ObeyStopsPenaltiesAndBadWords) {
  SLOW_UNDER_SANITIZERS();
  start_with(checkpoint::DrafterKind::kDspark);
  for (uint64_t seed = 0; seed < 6; ++seed) {
    GenerationRequest adjusted = hot(20, 60, seed);
    adjusted.stop_tokens = {4, 5};
    adjusted.logits_params = {.bad_words = {{1, 2}, {3}},
                              .min_tokens = 25,
                              .logit_bias = {{7, 2}},
                              .repetition_penalty = 1.5F,
                              .frequency_penalty = 0.5F,
                              .presence_penalty = -1};
    EXPECT_EQ(alone(adjusted), alone(plain(adjusted))) << seed;
  }
  EXPECT_TRUE(rounds_ended_in_every_way());
  EXPECT_EQ(transcripts_.back().endings, std::vector{FinishReason::kStop});
}

TEST_P(Drafts, ObeyAConstraintThatIsSlowOrFailsWhereTheReplyNeverGoes) {
  SLOW_UNDER_SANITIZERS();
  start_with(checkpoint::DrafterKind::kDspark);
  GenerationRequest held = hot(20, 110, 1);
  held.logits_params.constraint = SumConstraint::maker([](size_t) {}, 2);
  const Transcript expected = alone(plain(held));
  EXPECT_EQ(alone(held), expected);
  EXPECT_TRUE(rounds_ended_in_every_way());

  held.logits_params.constraint = SumConstraint::maker(
      [](size_t tokens) {
        if (tokens % 40 == 39) std::this_thread::sleep_for(std::chrono::milliseconds(60));
      },
      2);
  const Transcript& slow = add(held);
  alone(hot(20, 40, 2));
  EXPECT_EQ(slow, expected);

  held.logits_params.constraint = {};
  const Transcript free = alone(plain(held));
  const auto failures = std::make_shared<std::atomic<int>>(0);
  held.logits_params.constraint = [&] { return std::make_unique<OnlyAlong>(free.reply, failures); };
  EXPECT_EQ(alone(held), free);
  EXPECT_GT(*failures, 0);
}

TEST_P(Drafts, FindTheirContextInEveryTierOfThePrefixCache) {
  SLOW_UNDER_SANITIZERS();
  const TempFolder folder;
  const model::ModelLimits limits{.prefill_rows = 512, .sequences = 1, .window = 512, .pages = 4, .host_pages = 8};
  const auto run = [&](int cached_tokens) {
    return accepted_in([&] { EXPECT_EQ(alone(hot(400, 50, 1)).cached_tokens, cached_tokens); });
  };
  start_with(checkpoint::DrafterKind::kDspark, limits, folder.path());
  const auto fresh = run(0);
  EXPECT_EQ(run(384), fresh);
  alone(hot(500, 1, 2));
  EXPECT_EQ(run(384), fresh);
  EXPECT_EQ(moves().moved_from_host, 3);

  start_with(checkpoint::DrafterKind::kDspark, limits, folder.path());
  alone(hot(500, 1, 3));
  EXPECT_EQ(run(384), fresh);
  EXPECT_EQ(scheduler_->stats().pages_from_disk, 3);
}

TEST_P(Drafts, KeepTheirContextThroughPreemptions) {
  SLOW_UNDER_SANITIZERS();
  start_with(checkpoint::DrafterKind::kDspark, {.prefill_rows = 64, .sequences = 1, .window = 640, .pages = 8});
  const auto unpaused = accepted_in([&] { alone(hot(3, 100, 1)); });
  start_with(checkpoint::DrafterKind::kDspark, {.prefill_rows = 64, .sequences = 1, .window = 640, .pages = 8});
  const Transcript& preempted = add(hot(3, 100, 1));
  for (uint64_t seed = 2; preempted.endings.empty(); ++seed) {
    run_until([&, size = preempted.reply.size()] { return preempted.reply.size() > size; });
    GenerationRequest urgent = hot(5, 2, seed, 0);
    urgent.priority = -1;
    const Transcript& passing = add(urgent);
    run_until([&] { return !passing.endings.empty(); });
  }
  EXPECT_GT(preemptions(), 10);
  EXPECT_EQ(drafts().accepted, unpaused);
}

TEST_P(Drafts, EqualPlainDecodingAfterAnImage) {
  SLOW_UNDER_SANITIZERS();
  start_with(checkpoint::DrafterKind::kDspark,
             {.prefill_rows = 64, .sequences = 1, .window = 256, .pages = 4, .media_rows = 64});
  const GenerationRequest seeing =
      with_media(hot(100, 60, 1), checkpoint_.edited.tower->settings.input, noise(4, 6, 1), 50);
  EXPECT_EQ(alone(seeing), alone(plain(seeing)));
  EXPECT_EQ(scheduler_->stats().media_rows, 24);
  EXPECT_TRUE(rounds_ended_in_every_way());
}

TEST_P(Drafts, SanitizeAreTheSameAfterAnImageInLongChunks) {
  const GenerationRequest seeing =
      with_media(hot(100, 12, 1), checkpoint_.edited.tower->settings.input, noise(4, 6, 1), 50);
  const auto converse = [&](int long_chunk_rows) {
    start_with(checkpoint::DrafterKind::kDspark,
               {.prefill_rows = 128,
                .sequences = 1,
                .window = 256,
                .pages = 40,
                .chunk_rows = 32,
                .long_chunk_rows = long_chunk_rows,
                .tiers = memory::ExpertTiers{8, 8, 16},
                .offload = experts::OffloadOptions{.rates = experts::MissRates{.link = 1}},
                .media_rows = 64,
                .borrows_scratch = true});
    const uint64_t pulse = model_->pulse();
    const Transcript drafted = alone(seeing);
    return std::pair(std::pair(drafted, drafts().accepted), model_->pulse() - pulse);
  };
  const auto [usual, usual_pulses] = converse(128);
  const auto [in_long_chunks, pulses] = converse(64);
  EXPECT_TRUE(in_long_chunks == usual);
  EXPECT_EQ(usual_pulses - pulses, (4 - 2) * checkpoint_.config().layers.size()) << "one for each chunk of each layer";
}

TEST_P(Drafts, SanitizeBothDrafters) {
  for (const checkpoint::DrafterKind kind : kKinds) {
    const ops::CacheFormat format =
        kind == checkpoint::DrafterKind::kDspark ? ops::CacheFormat::kBf16 : ops::CacheFormat::kFp8;
    start_with(kind, {.prefill_rows = 128, .sequences = 2, .window = 256, .pages = 4, .cache_format = format});
    const Transcript& first = add(hot(122, 8, 1));
    alone(hot(5, 8, 2));
    EXPECT_EQ(first.reply.size(), 8);
    EXPECT_GT(drafts().verified[0], 0);
  }
}

SLUICE_ON_EACH_BACKEND(Drafts);

}  // namespace
}  // namespace sluice::engine
