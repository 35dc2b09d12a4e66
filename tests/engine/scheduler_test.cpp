#include "engine/scheduler.h"

#include <random>

#include "engine/scheduler_fixture.h"

namespace sluice {
namespace {

class Scheduling : public SchedulerFixture {};

TEST_P(Scheduling, RandomArrivalsCancellationsAndEvictionsChangeNoBit) {
  std::mt19937 random(7);
  std::vector<GenerationRequest> requests;
  std::vector<Transcript> expected;
  start(640, 1, 5);
  for (uint64_t seed = 0; seed < 14; ++seed) {
    // Most replies cross into a new page.
    const int prompt_tokens = static_cast<int>((1 + random() % 4) * kBlockTokens - random() % 40);
    requests.push_back(request(seed % 5 == 4 ? 3 : prompt_tokens, 20 + static_cast<int>(random() % 50), seed));
    if (seed % 2 == 0) requests.back().prompt_logprobs = 1;
    expected.push_back(alone(requests.back()));
    ASSERT_EQ(expected.back().reply.size(), requests.back().max_tokens);
  }

  start(100, 4, 7);
  const size_t first_id = transcripts_.size();
  const auto is_cancelled = [](size_t index) { return index % 6 == 5; };
  for (size_t index = 0; index < requests.size(); ++index) {
    add(requests[index]);
    for (int turns = static_cast<int>(random() % 12); turns > 0; --turns) scheduler_->take_turn();
    if (is_cancelled(index)) scheduler_->cancel(first_id + index);
  }
  drain();

  for (size_t index = 0; index < requests.size(); ++index) {
    const Transcript& got = transcripts_[first_id + index];
    if (is_cancelled(index)) {
      EXPECT_EQ(got.endings, std::vector{FinishReason::kCancelled});
    } else {
      EXPECT_TRUE(got == expected[index]) << "request " << index;
    }
  }
  const Scheduler::Counters& counters = scheduler_->counters();
  EXPECT_GT(counters.evictions, 0);
  EXPECT_GT(counters.replayed_rows, 0);
  EXPECT_GT(counters.steps_inside_passes, 0);
  EXPECT_GT(counters.most_sequences_in_pass, 1);
  EXPECT_GT(counters.most_sequences_in_step, 1);
}

TEST_P(Scheduling, CancellingInsideAPassSparesTheOthersInIt) {
  start(256, 2, 8);
  const Transcript expected = alone(request(100, 5, 1));
  const Transcript& leaving = add(request(150, 5, 2));
  const Transcript& staying = add(request(100, 5, 1));
  scheduler_->take_turn();
  ASSERT_TRUE(staying.reply.empty());
  scheduler_->cancel(1);
  EXPECT_EQ(leaving.endings, std::vector{FinishReason::kCancelled});
  const Transcript& abandoned = add(request(600, 5, 3));
  while (staying.endings.empty() || scheduler_->counters().prompt_passes < 4) scheduler_->take_turn();
  scheduler_->cancel(3);
  drain();
  EXPECT_TRUE(staying == expected);
  EXPECT_EQ(leaving.endings.size(), 1);
  EXPECT_EQ(abandoned.endings, std::vector{FinishReason::kCancelled});
}

TEST_P(Scheduling, SanitizeNonFiniteLogitsFailThatRequestAlone) {
  constexpr TokenId kPoisoned = 499;  // never sampled
  std::vector<std::byte>& embedding = checkpoint_.copy(checkpoint_.edited.embedding);
  std::fill_n(embedding.end() - 2, 2, std::byte{0xFF});
  start(512, 2, 5);
  const Transcript expected = alone(request(20, 4, 3));

  GenerationRequest poisoned = request(400, 4, 2);
  poisoned.prompt[2] = kPoisoned;
  const Transcript& failed = add(poisoned);
  const Transcript& beside = add(request(20, 4, 3));
  drain();
  EXPECT_EQ(failed.endings, std::vector{FinishReason::kError});
  EXPECT_NE(failed.error.find("non-finite"), std::string::npos);
  EXPECT_TRUE(failed.reply.empty());
  EXPECT_TRUE(beside == expected);
  // These two get the pages that are now full of NaNs.
  const Transcript& after = add(request(20, 4, 3));
  EXPECT_TRUE(alone(request(20, 4, 3)) == expected);
  EXPECT_TRUE(after == expected);
}

TEST_P(Scheduling, AStopTokenEndsTheReplyAndIsDelivered) {
  start(64, 1, 5);
  GenerationRequest stopping = request(10, 12, 1);
  Fingerprint expected = alone(stopping).reply;
  stopping.stop_tokens = {expected[6].first};
  expected.erase(std::ranges::find(expected, stopping.stop_tokens[0], &Fingerprint::value_type::first) + 1,
                 expected.end());
  const Transcript got = alone(stopping);
  EXPECT_EQ(got.reply, expected);
  EXPECT_EQ(got.endings, std::vector{FinishReason::kStop});
}

TEST_P(Scheduling, APromptCanBeScoredWithNoReply) {
  start(64, 1, 5);
  GenerationRequest scoring = request(150, 0, 1);
  scoring.prompt_logprobs = 0;
  const Transcript got = alone(scoring);
  ASSERT_EQ(got.prompt.size(), 149);
  for (size_t index = 0; index < got.prompt.size(); ++index)
    EXPECT_EQ(got.prompt[index].first, scoring.prompt[index + 1]);
  EXPECT_TRUE(got.reply.empty());
  EXPECT_EQ(got.endings, std::vector{FinishReason::kLength});
}

TEST_P(Scheduling, TwelveThousandTokensAreScoredBesideSixteenStreams) {
  start(512, 17, 128, 12032);
  std::vector<GenerationRequest> streams;
  std::vector<Transcript> expected;
  for (uint64_t seed = 0; seed < 16; ++seed) {
    streams.push_back(request(5, 48, seed));
    streams.back().logprobs = kMaxTopLogprobs;
    expected.push_back(alone(streams.back()));
  }
  GenerationRequest scoring = request(600, 1, 99);
  scoring.prompt_logprobs = kMaxTopLogprobs;
  const Fingerprint opening = alone(scoring).prompt;
  scoring.prompt = random_tokens(12000, 99, 499);

  const size_t first_id = transcripts_.size();
  for (const GenerationRequest& stream : streams) add(stream);
  const Transcript& scored = add(scoring);
  drain();
  for (size_t index = 0; index < streams.size(); ++index)
    EXPECT_TRUE(transcripts_[first_id + index] == expected[index]);
  EXPECT_EQ(scored.endings, std::vector{FinishReason::kLength});
  ASSERT_EQ(scored.prompt.size(), 11999);
  EXPECT_TRUE(std::equal(opening.begin(), opening.end(), scored.prompt.begin()));
  EXPECT_EQ(scored.top_scores, 11999 * kMaxTopLogprobs + 2);
  EXPECT_GE(scheduler_->counters().most_sequences_in_step, 16);
  EXPECT_GT(scheduler_->counters().steps_inside_passes, 16);
}

SLUICE_ON_EACH_BACKEND(Scheduling);

}  // namespace
}  // namespace sluice
