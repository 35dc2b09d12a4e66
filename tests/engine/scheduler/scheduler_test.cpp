#include "engine/scheduler/scheduler.h"

#include <cmath>
#include <numeric>

#include "engine/scheduler_fixture.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

class Scheduling : public SchedulerFixture {};

using namespace std::chrono_literals;

TEST_P(Scheduling, AStreamKeepsAQuarterOfItsRateBesideALongPrompt) {
  SLOW_UNDER_SANITIZERS();
  for (const auto& [layer, step] : {std::pair{100ms, 10ms}, {20ms, 15ms}, {1ms, 4ms}, {60ms, 90ms}}) {
    layer_time_ = layer;
    step_time_ = step;
    start(64, 2, 10);
    const Transcript& stream = add(request(10, 600, 1));
    run_until([&] { return !stream.reply.empty(); });
    const Transcript& reader = add(request(600, 1, 2));
    const PrefillDecodeBalancer::Duration began = now();
    PrefillDecodeBalancer::Duration last_token = began;
    size_t tokens = 1;
    run_until([&] {
      if (stream.reply.size() > std::exchange(tokens, stream.reply.size())) {
        EXPECT_LT(now() - std::exchange(last_token, now()), 250ms);
      }
      return !reader.reply.empty();
    });
    const double fraction = static_cast<double>(tokens - 1) * step / (now() - began);
    EXPECT_GE(fraction, 0.25) << layer.count();
    EXPECT_LE(fraction, step < 50ms ? 0.4 : 0.7) << "the prompt is starved";
  }
}

TEST_P(Scheduling, SlowLayersMakeBatchesSmallerOnlyBesideStreams) {
  layer_time_ = 300ms;
  step_time_ = 100ms;
  start(200, 2, 12);
  alone(request(600, 1, 1));
  EXPECT_EQ(counters().prefill_batches, 3);
  const Transcript& stream = add(request(10, 600, 2));
  run_until([&] { return !stream.reply.empty(); });
  const Transcript& reader = add(request(600, 1, 3));
  run_until([&] { return !reader.reply.empty(); });
  EXPECT_EQ(counters().prefill_batches, 3 + 1 + 1 + 500 / 50);
}

TEST_P(Scheduling, APromptsProgressGrowsWithEachLayerFromWhatWasCached) {
  start(200, 2, 12);
  GenerationRequest longer = request(600, 3, 1);
  GenerationRequest start_of_it = longer;
  start_of_it.prompt = std::vector(longer.prompt.begin(), longer.prompt.begin() + 300);
  alone(start_of_it);
  const EngineStats before = scheduler_->stats();
  const int64_t layers_before = counters().prefill_layers;

  std::vector<int> processed;
  longer.on_prefill = [&](PrefillProgress progress) {
    EXPECT_EQ(progress.cached, 300);
    if (processed.empty() || progress.processed != processed.back()) processed.push_back(progress.processed);
  };
  EXPECT_EQ(alone(longer).cached_tokens, 300);
  EXPECT_TRUE(std::ranges::is_sorted(processed));
  EXPECT_EQ(std::tuple(processed.front(), processed.back(), std::ssize(processed)),
            std::tuple(300, 600, 1 + counters().prefill_layers - layers_before));

  // Batches of 200 and 100 rows, and two steps.
  const EngineStats after = scheduler_->stats();
  EXPECT_EQ(after.batch_rows - before.batch_rows, 302);
  EXPECT_EQ(after.batches_by_rows[8] - before.batches_by_rows[8], 1);
  EXPECT_EQ(after.batches_by_rows[7] - before.batches_by_rows[7], 1);
  EXPECT_EQ(after.batches_by_rows[0] - before.batches_by_rows[0], 2);
}

TEST(Balancer, GivesDecodeAThirdOfTheTimeOrHalfWithOffloadedExperts) {
  for (const bool offloaded : {false, true}) {
    PrefillDecodeBalancer balancer(offloaded);
    int steps = 0;
    for (int tick = 0; tick < 600; ++tick) {
      const bool due = balancer.step_is_due();
      due ? balancer.note_step(1ms) : balancer.note_prefill(1ms);
      steps += due ? 1 : 0;
    }
    EXPECT_NEAR(steps, offloaded ? 300 : 200, 1);
  }
}

TEST_P(Scheduling, WithOffloadedExpertsRequestsThatArriveTogetherShareABatch) {
  const checkpoint::SyntheticSpec spec{.layers = 8, .hidden_width = 128, .kv_heads = 1, .vocabulary = 500};
  const std::unique_ptr<checkpoint::Checkpoint> deep = checkpoint::make_synthetic_checkpoint(spec);
  const auto layers_for_two = [&](int head_start) {
    model::Model model(backend(), *deep,
                       {.prefill_rows = 64,
                        .decode_rows = 8,
                        .sequences = 2,
                        .window = 128,
                        .pages = 2,
                        .candidates = 499,
                        .tiers = memory::ExpertTiers{.device_slots = 8, .fewest_device_slots = 8, .host_slots = 56},
                        .offload = {.rates = experts::MissRates{.link = 1}}},
                       2, {});
    Scheduler scheduler(model);
    scheduler.add({0, request(10, 1, 1), [](const GenerationUpdate&) {}});
    while (scheduler.counters().prefill_layers < head_start) scheduler.run_iteration();
    scheduler.add({1, request(20, 1, 2), [](const GenerationUpdate&) {}});
    while (!scheduler.idle()) scheduler.run_iteration();
    return scheduler.counters().prefill_layers;
  };
  EXPECT_EQ(layers_for_two(2), 2 + 8);
  EXPECT_EQ(layers_for_two(3), 8 + 8) << "the first is too far along";
}

// The last layer's heat counts the rows that reached its experts.
TEST_P(Scheduling, OnlyRowsWhoseLogitsAreWantedPassTheLastLayer) {
  const auto last_layer_rows = [&](const GenerationRequest& asked) {
    start({.prefill_rows = 4,
           .sequences = 1,
           .window = 128,
           .pages = 1,
           .tiers = memory::ExpertTiers{.device_slots = 8, .fewest_device_slots = 8, .host_slots = 16},
           .offload = {.rates = experts::MissRates{.link = 1}}});
    alone(asked);
    const std::vector<float> heat = model_->expert_heat();
    return std::lround(std::reduce(heat.end() - 8, heat.end()) / checkpoint_.config().experts_per_token);
  };
  GenerationRequest asked = request(7, 1, 1);
  EXPECT_EQ(last_layer_rows(asked), 1);
  asked.prompt_logprobs = 0;
  EXPECT_EQ(last_layer_rows(asked), 7);
}

TEST_P(Scheduling, ShorterPromptsPassALongOneButCannotStarveIt) {
  start(64, 3, 12);
  const Transcript& long_one = add(request(600, 1, 1));
  scheduler_->run_iteration();
  const Transcript& short_one = add(request(10, 1, 2));
  const Transcript& middling = add(request(150, 1, 3));
  run_until([&] { return !short_one.reply.empty(); });
  EXPECT_EQ(counters().prefill_rows, 64 + 10);
  run_until([&] { return !middling.reply.empty(); });
  EXPECT_LE(counters().prefill_batches, 6);

  int passers = 0;
  for (; long_one.reply.empty(); ++passers) {
    ASSERT_LT(passers, 20);
    const Transcript& passer = add(request(64, 1, 4));
    run_until([&] { return !passer.reply.empty(); });
  }
  EXPECT_GT(passers, 3);
}

TEST_P(Scheduling, ASmallRequestPassesOneThatWaitsForPagesButNeverDelaysIt) {
  start(640, 3, 5);
  const Transcript expected = alone(request(10, 60, 3));
  const Transcript& running = add(request(300, 20, 1));
  const Transcript& large = add(request(600, 5, 2));
  const Transcript& small = add(request(10, 60, 3));
  run_until([&] { return !running.endings.empty(); });
  EXPECT_TRUE(large.reply.empty());
  EXPECT_EQ(small.reply.size(), 20);
  run_until([&] { return !large.endings.empty(); });
  EXPECT_EQ(small.reply.size(), 20);
  drain();
  EXPECT_TRUE(small == expected);
}

TEST_P(Scheduling, RequestsRunByPriorityAndThenByArrival) {
  start(64, 1, 5);
  std::vector<RequestId> ended;
  RequestId id = 0;
  for (const int priority : {0, 5, -3, 0, -3}) {
    scheduler_->add(
        {id, {.prompt = {1, 2}, .max_tokens = 9, .priority = priority}, [&ended, id](const GenerationUpdate& update) {
           if (update.finish) ended.push_back(id);
         }});
    for (int iteration = 0; iteration < 2; ++iteration) scheduler_->run_iteration();
    ++id;
  }
  drain();
  EXPECT_EQ(ended, (std::vector<RequestId>{2, 4, 0, 3, 1}));
  EXPECT_EQ(preemptions(), 1);
}

TEST_P(Scheduling, ABatchDropsTheRowsOfAClientThatLeftIfThatIsQuicker) {
  start(256, 2, 8);
  const Transcript expected = alone(request(100, 5, 1));
  for (const int leaving_rows : {20, 156}) {
    const Transcript& leaving = add(request(leaving_rows, 5, 2));
    const Transcript& staying = add(request(100, 5, 1));
    const int64_t layers = counters().prefill_layers;
    scheduler_->run_iteration();
    scheduler_->cancel(transcripts_.size() - 2);
    EXPECT_EQ(leaving.endings, std::vector{FinishReason::kCancelled});
    drain();
    EXPECT_TRUE(staying == expected);
    EXPECT_EQ(leaving.endings.size(), 1);
    EXPECT_EQ(counters().prefill_layers - layers, leaving_rows == 20 ? 3 : 1 + 3);
  }
}

TEST_P(Scheduling, SanitizeNonFiniteLogitsFailThatRequestAlone) {
  constexpr TokenId kPoisoned = 499;  // never sampled
  std::vector<std::byte>& embedding = checkpoint_.copy(checkpoint_.edited.embedding);
  std::fill_n(embedding.end() - 2, 2, std::byte{0xFF});
  start(512, 2, 5);
  const Transcript expected = alone(request(20, 4, 3));

  GenerationRequest poisoned = request(400, 4, 2);
  std::vector<TokenId> tokens = poisoned.prompt.copy();
  tokens[2] = kPoisoned;
  poisoned.prompt = std::move(tokens);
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
  model::Fingerprint expected = alone(stopping).reply;
  stopping.stop_tokens = {expected[6].first};
  expected.erase(std::ranges::find(expected, stopping.stop_tokens[0], &model::Fingerprint::value_type::first) + 1,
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
  SLOW_UNDER_SANITIZERS();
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
  const model::Fingerprint opening = alone(scoring).prompt;
  scoring.prompt = model::random_tokens(12000, 99, 499);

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
  EXPECT_GT(scheduler_->counters().steps_inside_prefills, 16);
}

SLUICE_ON_EACH_BACKEND(Scheduling);

}  // namespace
}  // namespace sluice::engine
