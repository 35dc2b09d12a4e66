#include <gmock/gmock.h>

#include "checkpoint/schema/tower.h"
#include "engine/media_requests.h"
#include "engine/scheduler_fixture.h"
#include "engine/startup/start.h"
#include "memory/prefix_cache.h"
#include "support/errors.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

using testing::ElementsAre;

class Media : public SchedulerFixture {
 protected:
  void start_seeing(int prefill_rows, int pages = 12, int media_rows = 512, int chunk_rows = 512) {
    start({.prefill_rows = prefill_rows,
           .sequences = 3,
           .window = 640,
           .pages = pages,
           .chunk_rows = chunk_rows,
           .media_rows = media_rows});
  }
  GenerationRequest with(const GenerationRequest& request, const std::shared_ptr<const MediaSegment>& segment,
                         int start) {
    return with_media(request, checkpoint_.edited.tower->settings.input, segment, start);
  }
  int64_t encoded() const { return scheduler_->stats().media_rows; }
  int64_t tower_parts() const { return model_->media()->counters().advances; }
};

TEST_P(Media, BitsAreTheSameHoweverThePromptAndThePatchesAreCut) {
  SLOW_UNDER_SANITIZERS();
  GenerationRequest both = with(with(request(200, 4, 1), noise(7, 10, 1), 20), noise(3, 5, 2, 5), 110);
  both.prompt_logprobs = 1;
  start_seeing(512);
  const Transcript whole = alone(both);
  EXPECT_THAT(whole.endings, ElementsAre(FinishReason::kLength));
  for (const auto& [prefill_rows, chunk_rows] : {std::pair{37, 37}, {200, 64}}) {
    start_seeing(prefill_rows, 12, 512, chunk_rows);
    EXPECT_EQ(alone(both), whole) << prefill_rows;
    EXPECT_EQ(counters().prefill_batches, ceil_div(200, prefill_rows));
    EXPECT_EQ(encoded(), 70 + 3 * 15);
  }
}

TEST_P(Media, BitsAreTheSameWithTheTowerOnTheHost) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest seeing = with(request(100, 4, 1), noise(7, 10, 1), 20);
  start_seeing(512);
  const Transcript usual = alone(seeing);
  model::ModelLimits limits = model_->limits();
  limits.seldom_read_on_host = true;
  limits.low_vram.emplace();
  start(limits);
  EXPECT_EQ(alone(seeing), usual);
  EXPECT_EQ(encoded(), 70);
}

TEST_P(Media, TwoImagesOfOneSizeShareOnlyThePagesBeforeThem) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest first = with(request(400, 4, 1), noise(4, 6, 1), 250);
  const GenerationRequest turned = with(first, noise(6, 4, 1), 250);  // the same bytes
  start_seeing(512);
  const Transcript seen = alone(first);
  for (GenerationRequest other : {with(first, noise(4, 6, 2), 250), turned}) {
    other.media.erase(other.media.begin());
    const Transcript differing = alone(other);
    EXPECT_EQ(differing.cached_tokens, 128);
    EXPECT_NE(differing, seen);
  }
  GenerationRequest blind = first;
  blind.media.clear();
  EXPECT_EQ(alone(blind).cached_tokens, 128);
}

TEST_P(Media, APartialBlockIsContinuedOnlyWithTheSameImage) {
  SLOW_UNDER_SANITIZERS();
  const auto seeing = [this](uint64_t image, int tokens) {
    GenerationRequest whole = with(request(200, 4, 1), noise(4, 6, image), 140);
    whole.prompt = std::vector(whole.prompt.begin(), whole.prompt.begin() + tokens);
    return whole;
  };
  start_seeing(512);
  const Transcript expected = alone(seeing(1, 200));
  start_seeing(512);
  alone(seeing(1, 180));
  EXPECT_EQ(alone(seeing(2, 200)).cached_tokens, 128);
  const Transcript continued = alone(seeing(1, 200));
  EXPECT_EQ(continued, expected);
  EXPECT_EQ(continued.cached_tokens, 180);
}

TEST_P(Media, IsEncodedAgainOnlyIfNeitherCacheHasIt) {
  SLOW_UNDER_SANITIZERS();
  const auto image = noise(5, 8, 1);
  const GenerationRequest first = with(request(140, 3, 1), image, 10);
  start_seeing(512, 12, /*media_rows=*/128);
  const Transcript seen = alone(first);
  const GenerationRequest twice = with(with(request(100, 3, 2), noise(5, 8, 1), 3), image, 50);
  const Transcript from_cache = alone(twice);
  EXPECT_EQ(encoded(), 40);

  alone(with(request(100, 1, 3), noise(7, 10, 2), 5));  // leaves no room for the first
  const Transcript from_pages = alone(first);
  EXPECT_EQ(from_pages, seen);
  EXPECT_EQ(from_pages.cached_tokens, 128);
  EXPECT_EQ(encoded(), 40 + 70);
  EXPECT_EQ(alone(twice), from_cache);
  EXPECT_EQ(encoded(), 40 + 70 + 40);
}

TEST_P(Media, ABatchMayHaveMoreThanTheCacheHolds) {
  SLOW_UNDER_SANITIZERS();
  std::vector<GenerationRequest> requests;
  std::vector<Transcript> expected;
  start_seeing(512);
  for (int index = 0; index < 3; ++index) {
    requests.push_back(with(request(90, 3, index), noise(5 + index, 7, index), 9));
    expected.push_back(alone(requests.back()));
  }
  start_seeing(512, 12, /*media_rows=*/96);
  transcripts_.clear();
  for (const GenerationRequest& each : requests) add(each);
  drain();
  EXPECT_EQ(counters().most_sequences_in_prefill, 3);
  EXPECT_THAT(transcripts_, testing::ElementsAreArray(expected));
}

TEST_P(Media, StreamsRunBetweenTheTowersLayersAndNeitherChanges) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest stream = request(20, 60, 1);
  const GenerationRequest seeing = with(request(80, 3, 2), noise(6, 8, 1), 9);
  start_seeing(512);
  const std::array expected{alone(stream), alone(seeing)};

  start_seeing(512);
  const Transcript& streamed = add(stream);
  run_until([&] { return !streamed.reply.empty(); });
  const Transcript& seen = add(seeing);
  run_until([&] { return tower_parts() > 0; });
  const size_t before = streamed.reply.size();
  run_until([&] { return encoded() > 0; });
  EXPECT_GE(streamed.reply.size(), before + 2);
  drain();
  EXPECT_THAT(expected, ElementsAre(streamed, seen));
}

TEST_P(Media, EncodingEndsWhenItsClientLeaves) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest seeing = with(request(80, 3, 2), noise(6, 8, 1), 9);
  start_seeing(512);
  const Transcript expected = alone(seeing);

  start_seeing(512, 12, /*media_rows=*/64);
  const Transcript& left = add(seeing);
  run_until([&] { return tower_parts() > 0; });
  scheduler_->cancel(transcripts_.size() - 1);
  drain();
  EXPECT_THAT(left.endings, ElementsAre(FinishReason::kCancelled));
  EXPECT_EQ(tower_parts(), 1);
  EXPECT_EQ(alone(seeing), expected);
}

TEST_P(Media, APreemptedSequenceThatLostItsPagesGetsTheSameBits) {
  SLOW_UNDER_SANITIZERS();
  GenerationRequest low = with(request(150, 12, 1), noise(5, 8, 1), 100);
  low.priority = 1;
  start_seeing(512);
  const Transcript expected = alone(low);

  start_seeing(512, /*pages=*/5, /*media_rows=*/64);
  const Transcript& preempted = add(low);
  run_until([&] { return preempted.reply.size() == 4; });
  add(with(request(600, 2, 2), noise(5, 8, 2), 0));
  drain();
  EXPECT_EQ(preemptions(), 1);
  EXPECT_EQ(encoded(), 3 * 40);
  EXPECT_EQ(preempted, expected);
}

// Small enough for compute-sanitizer, yet its patches fill more blocks than attention's ring has stages.
TEST_P(Media, SanitizeAnImageAndAVideo) {
  start_seeing(128, 12, 512, 128);
  const Transcript seen = alone(with(with(request(180, 2, 1), noise(11, 13, 1), 2), noise(2, 3, 2, 3), 150));
  EXPECT_THAT(seen.endings, ElementsAre(FinishReason::kLength));
  EXPECT_EQ(encoded(), 143 + 12);
}

SLUICE_ON_EACH_BACKEND(Media);

TEST(MediaKeys, OfBlocksBeforeAnyMediaAreThoseOfText) {
  const GenerationRequest seeing = with_media(request(400, 1, 1), {}, noise(1, 2, 1), 255);
  const std::vector<Digest> keys = memory::block_keys(seeing.prompt, "", seeing.media);
  const std::vector<Digest> text_keys = memory::block_keys(seeing.prompt, "");
  const Digest salt = Digester().text("").finish();
  EXPECT_EQ(keys[0], Digester().value(salt).bytes(std::as_bytes(std::span(seeing.prompt).first(128))).finish());
  EXPECT_NE(keys[1], text_keys[1]);
  EXPECT_NE(keys[2], text_keys[2]);
}

TEST(MediaChecks, NameWhatIsWrong) {
  const auto checkpoint = checkpoint::make_synthetic_checkpoint(model::small_spec());
  EngineOptions options{.device = "cpu", .max_model_len = 256, .threads = 1};
  std::unique_ptr<Generator> engine = start_engine(*checkpoint, options, {});
  const VisionInput vision = engine->vision().value_or(VisionInput{});
  const GenerationRequest good = with_media(request(40, 1, 1), vision, noise(2, 3, 1), 4);
  const auto is_refused = [&](std::vector<PlacedMedia> media, const std::string& cause) {
    GenerationRequest bad = good;
    bad.media = std::move(media);
    return fails_with([&] { engine->submit(bad, [](const GenerationUpdate&) {}); }, {cause});
  };
  const auto image = good.media[0].segment;
  for (const int start : {-1, 3, 5, 39}) EXPECT_TRUE(is_refused({{image, {start}}}, "6 placeholders"));
  EXPECT_TRUE(is_refused({{image, {4}}, {image, {4}}}, "of its own"));
  EXPECT_TRUE(is_refused({{image, {4, 20}}}, "1 groups has 2 places"));
  EXPECT_TRUE(is_refused({{noise(1, 1, 1, 9), {4}}}, "more frames than 8"));
  EXPECT_TRUE(is_refused({{noise(16, 17, 1), {4}}}, "more tokens than 256"));
  EXPECT_TRUE(is_refused({{std::make_shared<MediaSegment>(1, 14, 28, std::vector<uint8_t>(size_t{3} * 14 * 28)), {4}}},
                         "not a multiple of 28"));

  options.vision = false;
  engine = start_engine(*checkpoint, options, {});
  EXPECT_EQ(engine->vision(), std::nullopt);
  EXPECT_TRUE(is_refused(good.media, "needs a vision tower"));
}

}  // namespace
}  // namespace sluice::engine
