#include "engine/engine.h"

#include <future>

#include "engine/startup/start.h"
#include "model/model_fixture.h"
#include "support/errors.h"

namespace sluice::engine {
namespace {

// The last update, with every token of the reply.
std::future<GenerationUpdate> submit(Generator& generator, GenerationRequest request, RequestId* id = nullptr) {
  const auto promise = std::make_shared<std::promise<GenerationUpdate>>();
  const RequestId given = generator.submit(
      std::move(request), [promise, tokens = std::vector<ScoredToken>()](GenerationUpdate update) mutable {
        tokens.insert(tokens.end(), update.tokens.begin(), update.tokens.end());
        if (!update.finish) return;
        update.tokens = tokens;
        promise->set_value(std::move(update));
      });
  if (id != nullptr) *id = given;
  return promise->get_future();
}

class EngineTest : public testing::Test {
 protected:
  std::unique_ptr<Generator> start(int window) {
    return start_engine(*checkpoint_, {.device = "cpu", .max_model_len = window, .tokens_with_text = 3}, {});
  }
  std::unique_ptr<checkpoint::Checkpoint> checkpoint_ = checkpoint::make_synthetic_checkpoint(model::small_spec());
};

TEST_F(EngineTest, AReplyEndsWithTheWindowAndHoldsOnlyTokensWithText) {
  const std::unique_ptr<Generator> engine = start(130);
  const GenerationUpdate full = submit(*engine, {.prompt = model::random_tokens(100, 1), .max_tokens = 1000}).get();
  EXPECT_EQ(full.finish, FinishReason::kLength);
  ASSERT_EQ(full.tokens.size(), 30);
  for (const ScoredToken& scored : full.tokens) EXPECT_LT(scored.token.id, 3);
}

TEST_F(EngineTest, RefusesWhatItCannotRun) {
  const std::unique_ptr<Generator> engine = start(130);
  const auto refused = [&](const GenerationRequest& request, const std::vector<std::string>& words) {
    return fails_with([&] { submit(*engine, request); }, words);
  };
  EXPECT_TRUE(refused({}, {"prompt", "empty"}));
  EXPECT_TRUE(refused({.prompt = {1, 500}}, {"prompt", "500"}));
  EXPECT_TRUE(refused({.prompt = {-7, 1}}, {"prompt", "-7"}));
  EXPECT_TRUE(refused({.prompt = model::random_tokens(130, 1), .max_tokens = 1}, {"maximum context length is 130"}));
  EXPECT_TRUE(refused({.prompt = {1}, .sampling = {.temperature = NAN}}, {"temperature"}));
  EXPECT_TRUE(refused({.prompt = {1}, .prompt_logprobs = 21}, {"prompt_logprobs"}));
  EXPECT_TRUE(refused({.prompt = {1}, .logits_params = {.allowed_tokens = {500}}}, {"allowed_token_ids", "500"}));
  EXPECT_TRUE(refused({.prompt = {1}, .logits_params = {.bad_words = {{1}, {}}}}, {"bad_words", "empty"}));
  EXPECT_TRUE(refused({.prompt = {1}, .logits_params = {.logit_bias = {{-1, 2}}}}, {"logit_bias", "-1"}));
  EXPECT_TRUE(refused({.prompt = {1}, .logits_params = {.repetition_penalty = 0}}, {"repetition_penalty"}));
  EXPECT_TRUE(refused({.prompt = {1}, .logits_params = {.presence_penalty = NAN}}, {"presence_penalty"}));
}

TEST_F(EngineTest, CancellingAndStoppingEndEveryRequest) {
  std::unique_ptr<Generator> engine = start(100000);
  RequestId id = 0;
  auto cancelled = submit(*engine, {.prompt = {1}, .max_tokens = 99999}, &id);
  auto left = submit(*engine, {.prompt = {2}, .max_tokens = 99999});
  engine->cancel(id);
  EXPECT_EQ(cancelled.get().finish, FinishReason::kCancelled);
  engine.reset();
  EXPECT_EQ(left.get().finish, FinishReason::kCancelled);
}

TEST_F(EngineTest, StatsCountARequestBeforeItsLastUpdate) {
  const std::unique_ptr<Generator> engine = start(100000);
  const auto stats_at_end = [&](int prompt_tokens, int max_tokens, bool cancel) {
    const auto seen = std::make_shared<std::promise<EngineStats>>();
    const RequestId id = engine->submit({.prompt = model::random_tokens(prompt_tokens, 1), .max_tokens = max_tokens},
                                        [&engine, seen](const GenerationUpdate& update) {
                                          if (update.finish) seen->set_value(engine->stats());
                                        });
    if (cancel) engine->cancel(id);
    return seen->get_future().get();
  };
  const EngineStats prefilled = stats_at_end(10, 1, false);
  EXPECT_EQ(prefilled.prefill_rows, 10);
  EXPECT_EQ(prefilled.prefix_cache_queries, 10);
  const EngineStats decoded = stats_at_end(20, 5, false);
  EXPECT_EQ(decoded.steps, 4);
  EXPECT_EQ(decoded.batch_rows, 34);
  for (const EngineStats& stats : {prefilled, decoded, stats_at_end(1, 99999, true)}) {
    EXPECT_EQ(stats.running, 0);
    EXPECT_EQ(stats.waiting, 0);
  }
}

TEST_F(EngineTest, PromptsOneTokenEitherSideOfTheWindow) {
  constexpr int kWindow = 3 * kBlockTokens;
  const std::unique_ptr<Generator> engine =
      start_engine(*checkpoint_, {.device = "cpu", .max_model_len = kWindow, .max_num_seqs = 1}, {});
  const auto send = [&](int tokens, int max_tokens) {
    return submit(*engine, {.prompt = model::random_tokens(tokens, 1), .max_tokens = max_tokens}).get();
  };
  EXPECT_EQ(send(kWindow - 1, 9).tokens.size(), 1);
  EXPECT_EQ(send(kWindow, 0).cached_tokens, kWindow - 1) << "it continues the first";
  EXPECT_EQ(send(kWindow, 0).cached_tokens, kWindow - 1) << "its last token is always computed";
  EXPECT_TRUE(fails_with([&] { send(kWindow, 1); }, {"384 tokens"}));
  EXPECT_TRUE(fails_with([&] { send(kWindow + 1, 0); }, {"385 tokens"}));
}

TEST(RecentPrompts, ReportsOnlyADivergenceThatCostsABlock) {
  RecentPrompts recent;
  const auto diverges_at = [&](int size, int changed, const std::string& salt = "") {
    std::vector<TokenId> prompt = model::random_tokens(size, 1);
    if (changed >= 0) prompt[changed] = 777;
    const auto divergence = recent.note(prompt, salt);
    return divergence ? divergence->at : -1;
  };
  EXPECT_EQ(diverges_at(300, 299), -1);
  EXPECT_EQ(diverges_at(600, -1), -1);
  EXPECT_EQ(diverges_at(400, -1), -1);
  EXPECT_EQ(diverges_at(700, 511), 511);
  EXPECT_EQ(diverges_at(900, 511), -1);
  EXPECT_EQ(diverges_at(700, 20), 20);
  EXPECT_EQ(diverges_at(700, 0), -1) << "it has nothing in common";
  EXPECT_EQ(diverges_at(700, 30, "other"), -1);
}

TEST(RecentPrompts, KeepsFewOfTheLongest) {
  RecentPrompts recent;
  std::vector<TokenId> prompt(1'000'000, 1);
  for (const char* salt : {"a", "b", "c"}) recent.note(prompt, salt);
  prompt[5] = 2;
  EXPECT_TRUE(recent.note(prompt, "b").has_value());
  EXPECT_FALSE(recent.note(prompt, "a").has_value());
}

TEST_F(EngineTest, ConcurrencyIsBoundedBySlotsPagesAndTheWindow) {
  model::ModelLimits limits = model::kTestLimits;
  limits.sequences = 4;
  limits.window = 500;
  limits.pages = 6;
  std::unique_ptr<ops::Backend> backend = ops::open_cpu_backend(1);
  auto model = std::make_unique<model::Model>(*backend, *checkpoint_, limits, 1, Progress{});
  const Engine engine(std::move(backend), std::move(model));
  EXPECT_EQ(engine.concurrency(128), 4);
  EXPECT_EQ(engine.concurrency(129), 3);
  EXPECT_EQ(engine.concurrency(500), 1);
  EXPECT_EQ(engine.concurrency(501), 0);
}

TEST_F(EngineTest, AFailureOfTheModelEndsRequestsAndIsRemembered) {
  std::unique_ptr<ops::Backend> backend = ops::open_cpu_backend(1);
  auto model = std::make_unique<model::Model>(*backend, *checkpoint_, model::kTestLimits, 1, Progress{});
  backend->reserve({1, 1, 128, 128, 128, 1, 1, 1, 1, 128});  // too little scratch, so that an operation throws
  Engine engine(std::move(backend), std::move(model));
  EXPECT_FALSE(engine.fault());
  EXPECT_EQ(submit(engine, {.prompt = model::random_tokens(2000, 1), .max_tokens = 1}).get().finish,
            FinishReason::kError);
  ASSERT_TRUE(engine.fault());
  EXPECT_EQ(submit(engine, {.prompt = {3}, .max_tokens = 1}).get().error, *engine.fault());
}

}  // namespace
}  // namespace sluice::engine
