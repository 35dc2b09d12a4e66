// A prompt that is cached, shared or preempted gives the bits of one that is computed alone.

#include <random>

#include "engine/scheduler_fixture.h"
#include "support/files.h"
#include "support/labels.h"

namespace sluice::engine {
namespace {

void overwrite_start(GenerationRequest& request, std::span<const TokenId> start) {
  std::vector<TokenId> prompt = request.prompt.copy();
  std::ranges::copy(start.first(std::min(start.size(), prompt.size())), prompt.begin());
  request.prompt = std::move(prompt);
}

// `base`, with other tokens after its first `kept`.
GenerationRequest branch(const GenerationRequest& base, int kept, int prompt_tokens, uint64_t seed) {
  GenerationRequest branched = request(prompt_tokens, base.max_tokens, seed);
  overwrite_start(branched, std::span(base.prompt).first(kept));
  return branched;
}

class Caching : public SchedulerFixture {
 protected:
  using SchedulerFixture::SchedulerFixture;

  // What each gives alone, with nothing cached.
  std::vector<Transcript> fresh(std::vector<GenerationRequest> requests, int window = 640) {
    start(window, 1, window / kBlockTokens, window);
    std::vector<Transcript> transcripts;
    for (GenerationRequest& request : requests) {
      request.cache_salt = "fresh " + std::to_string(transcripts.size());
      transcripts.push_back(alone(request));
      EXPECT_EQ(transcripts.back().cached_tokens, 0);
      EXPECT_EQ(transcripts.back().reply.size(), request.max_tokens);
    }
    return transcripts;
  }

  testing::AssertionResult gives(const GenerationRequest& request, const Transcript& expected, int cached_tokens) {
    const int64_t rows_before = counters().prefill_rows;
    const Transcript got = alone(request);
    const int64_t rows = counters().prefill_rows - rows_before;
    if (got != expected) return testing::AssertionFailure() << "other bits";
    if (got.cached_tokens == cached_tokens && rows + cached_tokens == std::ssize(request.prompt)) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << got.cached_tokens << " tokens were cached and " << rows << " computed";
  }

  void prepare(std::vector<TokenId> prompt) {
    scheduler_->prepare({RequestId{1} << 40, {.prompt = std::move(prompt)}, [](const GenerationUpdate&) {}});
  }
  const memory::DiskTier::Counters& disk() const { return scheduler_->cache().disk()->counters(); }

  TempFolder folder_;
};

// The indexer chooses among 17 blocks here, so index keys that were left behind would show.
TEST_P(Caching, ALongPromptResumesFromEachTierAndAfterARestart) {
  SLOW_UNDER_SANITIZERS();
  GenerationRequest sampled = request(2200, 6, 1);
  GenerationRequest greedy = branch(sampled, 2180, 2290, 2);
  greedy.sampling.temperature = 0;
  const std::vector<Transcript> expected = fresh({sampled, greedy}, 2304);
  model::ModelLimits limits{.prefill_rows = 1000, .sequences = 2, .window = 2304, .pages = 18, .host_pages = 24};
  start(limits, folder_.path());
  EXPECT_TRUE(gives(sampled, expected[0], 0));
  EXPECT_TRUE(gives(greedy, expected[1], 2176));
  EXPECT_EQ(moves().moved_from_host + disk().pages_read, 0);

  alone(request(900, 1, 3));
  EXPECT_TRUE(gives(sampled, expected[0], 2176));
  EXPECT_EQ(moves().moved_from_host, 7);
  EXPECT_EQ(disk().pages_read, 0);
  EXPECT_EQ(disk().pages_written, 17 + 7);

  limits.host_pages = 0;
  start(limits, folder_.path());
  EXPECT_TRUE(gives(greedy, expected[1], 2176));
  EXPECT_EQ(disk().pages_read, 17);
  alone(request(900, 1, 3));
  EXPECT_TRUE(gives(sampled, expected[0], 2176));
  EXPECT_EQ(disk().pages_read, 17 + 7 + 7);
  EXPECT_EQ(disk().pages_written, 0);
}

TEST_P(Caching, OnlyWholeBlocksOfTheSamePrefixAndSaltAreShared) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest base = request(512, 4, 1);
  GenerationRequest shifted = base;
  shifted.prompt = std::vector(base.prompt.begin() + kBlockTokens, base.prompt.end());
  GenerationRequest scoring = base;
  scoring.prompt_logprobs = 1;
  const std::vector requests = {base, branch(base, 255, 400, 2), branch(base, 256, 400, 3), shifted, scoring};
  const std::vector<Transcript> expected = fresh(requests);
  start(200, 2, 20);
  EXPECT_TRUE(gives(base, expected[0], 0));
  EXPECT_TRUE(gives(base, expected[0], 511));
  EXPECT_TRUE(gives(requests[1], expected[1], 128));
  EXPECT_TRUE(gives(requests[2], expected[2], 256));
  EXPECT_TRUE(gives(shifted, expected[3], 0));
  EXPECT_TRUE(gives(scoring, expected[4], 0));
  GenerationRequest salted = base;
  salted.cache_salt = "other";
  EXPECT_TRUE(gives(salted, expected[0], 0));
  EXPECT_TRUE(gives(salted, expected[0], 511));
  EXPECT_EQ(scheduler_->stats().prefix_cache_hits, 511 + 128 + 256 + 511);
  EXPECT_EQ(scheduler_->stats().prefix_cache_queries, 5 * 512 + 2 * 400 + 384);
}

// Each turn's reply is decoded into the page that the next turn's prefill goes on with.
TEST_P(Caching, ATurnContinuesTheLastPromptsPartialBlockWhereverThatIs) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest last = request(450, 20, 1);
  const std::vector turns = {branch(last, 140, 140, 2), branch(last, 150, 150, 3), branch(last, 383, 383, 4)};
  const GenerationRequest astray = branch(last, 149, 200, 5);
  const GenerationRequest evicting = request(600, 2, 6);
  const std::vector<Transcript> expected = fresh({turns[0], turns[1], turns[2], last, astray, evicting});
  const model::ModelLimits usual{.prefill_rows = 300, .sequences = 2, .window = 640, .pages = 5, .host_pages = 16};
  model::ModelLimits low = usual;
  low.seldom_read_on_host = true;
  low.low_vram = {.cached_blocks = 5};
  for (const model::ModelLimits& limits : {usual, low}) {
    start(limits);
    EXPECT_TRUE(gives(turns[0], expected[0], 0));
    EXPECT_TRUE(gives(turns[1], expected[1], 140));
    EXPECT_TRUE(gives(astray, expected[4], 128));
    GenerationRequest salted = turns[2];
    salted.cache_salt = "other";
    EXPECT_TRUE(gives(salted, expected[2], 0));
    EXPECT_TRUE(gives(turns[2], expected[2], 150));
    EXPECT_TRUE(gives(evicting, expected[5], 0));
    const int64_t returned = moves().moved_from_host;
    EXPECT_TRUE(gives(last, expected[3], 383));
    EXPECT_EQ(moves().moved_from_host - returned, 3);
  }
}

TEST_P(Caching, ManyShortPromptsDoNotPushOutAConversation) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest conversation = request(256, 1, 1);
  const GenerationRequest preamble = request(kBlockTokens, 1, 2);
  const auto question = [&](int tokens, int seed) {
    return branch(preamble, kBlockTokens, kBlockTokens + tokens, seed);
  };
  start(640, 2, 2 + 1 + 64 + 1);
  alone(conversation);
  for (int seed = 100; seed < 170; ++seed) alone(question(3, seed));
  EXPECT_EQ(alone(conversation).cached_tokens, 255);
  EXPECT_EQ(alone(branch(question(3, 169), kBlockTokens + 3, 140, 3)).cached_tokens, kBlockTokens + 3);
  EXPECT_EQ(alone(branch(question(3, 100), kBlockTokens + 3, 140, 3)).cached_tokens, kBlockTokens);
}

TEST_P(Caching, APreparationIsDroppedOnceItsConversationHasGoneOn) {
  const GenerationRequest next = request(300, 4, 1);
  start(640, 2, 10);
  add(next);
  scheduler_->run_iteration();
  prepare({next.prompt.begin(), next.prompt.begin() + 200});
  drain();
  EXPECT_EQ(counters().prefill_rows, 300);
}

// The indexer has a choice from position 384 on, so index keys that were left behind would show.
TEST_P(Caching, PagesAreTheSameWithKeysAndValuesOnTheHost) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest first = request(630, 6, 1);
  const GenerationRequest second = request(630, 6, 2);
  const std::vector<Transcript> expected = fresh({first, second});
  const model::ModelLimits usual{.prefill_rows = 300, .sequences = 2, .window = 640, .pages = 5, .host_pages = 8};
  model::ModelLimits low = usual;
  low.seldom_read_on_host = true;
  low.low_vram = {.cached_blocks = 5};
  start(usual, folder_.path());
  EXPECT_TRUE(gives(first, expected[0], 0));

  start(low, folder_.path());
  EXPECT_TRUE(gives(first, expected[0], 512));
  EXPECT_EQ(disk().pages_read, 4);
  EXPECT_TRUE(gives(second, expected[1], 0));
  EXPECT_TRUE(gives(first, expected[0], 512));
  EXPECT_EQ(moves().moved_from_host, 4);
  EXPECT_GT(model_->cache().host()->counters().hits, 0);

  start(usual, folder_.path());
  EXPECT_TRUE(gives(second, expected[1], 512));
}

TEST_P(Caching, AReplyIsCachedOnlyOnceItHasBeenPreparedAndThatYields) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest first = request(250, 140, 1);
  GenerationRequest second = request(420, 4, 2);
  const Transcript reply = fresh({first})[0];
  std::vector<TokenId> history = first.prompt.copy();
  for (const auto& scored : reply.reply) history.push_back(scored.first);
  overwrite_start(second, history);
  const GenerationRequest other = request(20, 3, 3);
  const std::vector<Transcript> expected = fresh({second, other});
  start(640, 2, 10);
  alone(first);
  EXPECT_TRUE(gives(second, expected[0], 250));

  start(640, 2, 10);
  alone(first);
  prepare(history);
  scheduler_->run_iteration();
  EXPECT_EQ(scheduler_->stats().running, 0);
  const Transcript& arrival = add(other);
  run_until([&] { return !arrival.endings.empty(); });
  EXPECT_TRUE(arrival == expected[1]);
  EXPECT_EQ(counters().abandoned_prefills, 1);
  EXPECT_EQ(counters().prefill_rows, 250 + 20);
  drain();
  EXPECT_TRUE(gives(second, expected[0], 390));
  EXPECT_EQ(preemptions(), 0);

  const int64_t batches = counters().prefill_batches;
  prepare(second.prompt.copy());
  drain();
  EXPECT_EQ(counters().prefill_batches, batches);
}

TEST_P(Caching, ARequestThatNeedsAPreparationLetsItFinishIfThatIsQuicker) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest next = request(420, 4, 2);
  const Transcript expected = fresh({next})[0];
  struct Case {
    bool offloaded;
    int prepared;
    int layers_run;  // of three
    bool finishes;
  };
  for (const Case& one :
       {Case{false, 128, 1, true}, {true, 390, 1, true}, {true, 256, 1, false}, {true, 256, 2, true}}) {
    SCOPED_TRACE(testing::Message() << one.offloaded << " " << one.prepared << " " << one.layers_run);
    model::ModelLimits limits{.prefill_rows = 640, .sequences = 2, .window = 640, .pages = 10};
    if (one.offloaded) limits.tiers = {.device_slots = 8, .fewest_device_slots = 8, .host_slots = 16};
    start(limits);
    prepare({next.prompt.begin(), next.prompt.begin() + one.prepared});
    run_until([&] { return counters().prefill_layers == one.layers_run; });
    const Transcript got = alone(next);
    EXPECT_TRUE(got == expected);
    EXPECT_EQ(got.cached_tokens, one.finishes ? one.prepared : 0);
    EXPECT_EQ(counters().abandoned_prefills, one.finishes ? 0 : 1);
    EXPECT_EQ(counters().prefill_rows, 420);
  }
}

TEST_P(Caching, OnlyTheNewestPreparationsWaitThoughOneHasYielded) {
  SLOW_UNDER_SANITIZERS();
  constexpr int kKept = 32;
  int prepared = 0;
  const auto prepare_more = [&](int count) {
    while (count-- > 0) prepare(model::random_tokens(kBlockTokens, ++prepared));
  };
  start(640, 2, 10);
  prepare_more(1);
  scheduler_->run_iteration();
  prepare_more(kKept);
  const Transcript& arrival = add(request(20, 3, 0));
  run_until([&] { return !arrival.reply.empty(); });
  ASSERT_EQ(counters().abandoned_prefills, 1);
  prepare_more(4);
  drain();
  EXPECT_EQ(counters().prefill_rows, 20 + kKept * kBlockTokens);
}

TEST_P(Caching, ManyChoicesComputeTheirPromptOnceInOneBatch) {
  std::vector<GenerationRequest> choices(40, request(515, 3, 1));
  for (size_t index = 0; index < choices.size(); ++index) choices[index].sampling.seed = index;
  const std::vector<Transcript> expected = fresh({choices[0], choices[17], choices[39]});
  start(640, 32, 4 + 32);
  const size_t first = transcripts_.size();
  for (const GenerationRequest& choice : choices) add(choice);
  drain();
  EXPECT_TRUE(transcripts_[first] == expected[0]);
  EXPECT_TRUE(transcripts_[first + 17] == expected[1]);
  EXPECT_TRUE(transcripts_[first + 39] == expected[2]);
  EXPECT_EQ(transcripts_[first + 17].cached_tokens, 512);
  EXPECT_EQ(counters().prefill_rows, 512 + 40 * 3);
  EXPECT_EQ(counters().most_sequences_in_prefill, 32);
  EXPECT_EQ(counters().prefill_batches, 2);
}

// Each runs the last row for its logits, and so they all write one place in a page that they share.
TEST_P(Caching, ManyChoicesOfAPromptThatFillsItsPage) {
  std::vector<GenerationRequest> choices(24, request(kBlockTokens, 2, 1));
  for (size_t index = 0; index < choices.size(); ++index) choices[index].sampling.seed = index;
  const std::vector<Transcript> expected = fresh({choices.back()});
  start(256, 24, 1 + 24);
  for (const GenerationRequest& choice : choices) add(choice);
  drain();
  EXPECT_TRUE(transcripts_.back() == expected[0]);
  EXPECT_EQ(counters().prefill_rows, kBlockTokens + 23);
  EXPECT_EQ(counters().prefill_batches, 1);
}

TEST_P(Caching, WorkOfAClientThatLeftServesAFollowerAndARetry) {
  const GenerationRequest leader = request(560, 3, 1);
  const GenerationRequest follower = branch(leader, 400, 600, 2);
  const std::vector<Transcript> expected = fresh({leader, follower});
  start(100, 2, 10);
  const size_t id = transcripts_.size();
  add(leader);
  const Transcript& following = add(follower);
  run_until([&] { return counters().prefill_batches == 3; });
  scheduler_->cancel(id);
  drain();
  EXPECT_EQ(counters().abandoned_prefills, 1);
  EXPECT_TRUE(following == expected[1]);
  EXPECT_EQ(following.cached_tokens, 200);

  start(100, 2, 10);
  add(leader);
  run_until([&] { return counters().prefill_batches == 4; });
  scheduler_->cancel(transcripts_.size() - 1);
  const int64_t layers = counters().prefill_layers;
  scheduler_->run_iteration();
  EXPECT_TRUE(scheduler_->idle());
  EXPECT_EQ(counters().prefill_layers, layers);
  EXPECT_TRUE(gives(leader, expected[0], 300));
}

TEST_P(Caching, APreemptedSequenceKeepsItsPagesOnTheHostOrComputesThemAgain) {
  SLOW_UNDER_SANITIZERS();
  const GenerationRequest patient = request(2100, 90, 1);
  GenerationRequest urgent = request(700, 4, 2);
  urgent.priority = -1;
  const std::vector<Transcript> expected = fresh({patient, urgent}, 2304);
  for (const int host_pages : {12, 0}) {
    start({.prefill_rows = 1024, .sequences = 2, .window = 2304, .pages = 18, .host_pages = host_pages});
    const Transcript& preempted = add(patient);
    run_until([&] { return preempted.reply.size() == 80; });
    const Transcript& passing = add(urgent);
    run_until([&] { return !passing.endings.empty(); });
    EXPECT_EQ(preempted.reply.size(), 80);
    drain();
    EXPECT_TRUE(preempted == expected[0]);
    EXPECT_TRUE(passing == expected[1]);
    EXPECT_EQ(preempted.cached_tokens, 0);
    EXPECT_EQ(preemptions(), 1);
    EXPECT_EQ(moves().moved_from_host, host_pages > 0 ? 6 : 0);
    EXPECT_EQ(counters().recomputed_rows > 0, host_pages == 0);
    EXPECT_EQ(counters().prefill_rows, 2100 + 700 + (host_pages > 0 ? 0 : 2100 - 12 * kBlockTokens));
  }
}

TEST_P(Caching, IdlePagesAreLimitedAndPackedAtTheBottom) {
  SLOW_UNDER_SANITIZERS();
  const std::vector requests = {request(400, 3, 1), request(520, 3, 2), request(300, 3, 3)};
  const std::vector<Transcript> expected = fresh(requests);
  start({.prefill_rows = 640, .sequences = 3, .window = 640, .pages = 16, .host_pages = 4, .idle_pages = 3});
  for (const GenerationRequest& request : requests) add(request);
  drain();
  EXPECT_EQ(model_->cache().pages_spanned(), 3);
  EXPECT_GT(moves().compacted, 0);
  EXPECT_EQ(moves().moved_to_host, 9);
  EXPECT_EQ(moves().dropped, 5);
  for (const size_t index : {2, 1, 0}) EXPECT_TRUE(alone(requests[index]) == expected[index]) << index;
  EXPECT_GT(moves().moved_from_host, 0);
}

TEST_P(Caching, DamagedFilesCostOnlyTheirOwnBlocks) {
  const GenerationRequest long_one = request(600, 4, 1);
  const Transcript expected = fresh({long_one})[0];
  const model::ModelLimits limits{.prefill_rows = 640, .sequences = 1, .window = 640, .pages = 5};
  start(limits, folder_.path());
  alone(long_one);
  std::vector<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder_.path() / "records")) files.push_back(entry);
  ASSERT_EQ(files.size(), 4);
  for (const std::filesystem::path& file : files) {
    std::string bytes = read_bytes(file);
    bytes[bytes.size() / 2] ^= 1;
    write_bytes(file, bytes);
    start(limits, folder_.path());
    EXPECT_TRUE(gives(long_one, expected, 384));
    EXPECT_EQ(counters().prefill_batches, 1);
    EXPECT_EQ(disk().failures, 1);
    EXPECT_EQ(disk().pages_written, 1);
  }
}

TEST_P(Caching, RandomArrivalsCancellationsAndEvictionsChangeNoBitAndLeakNoPage) {
  SLOW_UNDER_SANITIZERS();
  std::mt19937 random(7);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::vector<GenerationRequest> requests;
  for (uint64_t seed = 0; seed < 12; ++seed) {
    // Most replies cross into a new page, and most prompts begin as an earlier one does.
    const int size = seed == 4 ? 3 : (1 + below(4)) * kBlockTokens - (seed % 4 == 3 ? 0 : below(20));
    GenerationRequest next = request(size, 20 + below(20), seed);
    if (seed % 3 > 0) overwrite_start(next, requests[below(static_cast<int>(seed))].prompt);
    if (seed % 5 == 0) next.prompt_logprobs = 1;
    if (seed % 2 == 0) next.sampling.temperature = 0;
    requests.push_back(std::move(next));
  }
  const std::vector<Transcript> expected = fresh(requests);

  // The second run has every tier, and its highest page takes the place of experts. The third has its keys and values
  // on the host, and finds the pages that the second left on the disk.
  for (const int run : {0, 1, 2}) {
    const bool tiered = run > 0;
    model::ModelLimits limits{.prefill_rows = 100, .sequences = 4, .window = 640, .pages = 7, .idle_pages = 4};
    if (tiered) {
      limits.host_pages = 3;
      limits.tiers = {.device_slots = 16, .fewest_device_slots = 8, .host_slots = 16};
    }
    if (run == 2) limits.low_vram = {.cached_blocks = 3};
    start(limits, tiered ? std::optional(folder_.path()) : std::nullopt);
    const size_t first = transcripts_.size();
    std::vector<int> sent;
    while (sent.size() < 36) {
      GenerationRequest next = requests[sent.emplace_back(below(12))];
      next.priority = below(4) == 0 ? -1 : 0;
      if (below(6) == 0) prepare(model::random_tokens(kBlockTokens, sent.size()));
      add(next);
      for (int iterations = below(40); iterations > 0; --iterations) {
        scheduler_->run_iteration();
        scheduler_->cache().await_disk(std::chrono::seconds(10));  // or the schedule would depend on the disk's speed
      }
      if (below(4) == 0) scheduler_->cancel(transcripts_.size() - 1 - below(std::min<int>(sent.size(), 4)));
    }
    drain();

    int cancelled = 0;
    int cached_tokens = 0;
    for (size_t index = 0; index < sent.size(); ++index) {
      const Transcript& got = transcripts_[first + index];
      const Transcript& whole = expected[sent[index]];
      cached_tokens += got.cached_tokens;
      if (got.endings == std::vector{FinishReason::kCancelled}) {
        ++cancelled;
        EXPECT_TRUE(std::ranges::mismatch(got.reply, whole.reply).in1 == got.reply.end()) << "request " << index;
      } else {
        EXPECT_TRUE(got == whole) << "request " << index;
      }
    }
    EXPECT_GT(cancelled, 0);
    EXPECT_GT(preemptions(), 0);
    EXPECT_GT(moves().dropped, 0);
    EXPECT_GT(cached_tokens, 0);
    EXPECT_GT(counters().steps_inside_prefills, 0);
    EXPECT_GT(counters().most_sequences_in_prefill, 1);
    EXPECT_GT(counters().most_sequences_in_step, 1);
    if (tiered) {
      for (const int64_t count : {moves().moved_from_host, disk().pages_read, model_->expert_counters().displaced}) {
        EXPECT_GT(count, 0);
      }
    } else {
      EXPECT_GT(counters().recomputed_rows, 0);
    }
  }
}

SLUICE_ON_EACH_BACKEND(Caching);

// The host has only the slots that keep experts off the disk beside ten pages and a prefill, and no memory
// for pages.
class StalePages : public Caching {
 protected:
  StalePages() : Caching({.layers = 4, .experts = 128, .expert_width = 256, .vocabulary = 500, .kept_blocks = 3}) {}

  void start_offloaded(int sequences, int window, int host_pages = 0) {
    model::ModelLimits limits{.prefill_rows = 200,
                              .decode_rows = 8,
                              .sequences = sequences,
                              .window = window,
                              .pages = kPages,
                              .host_pages = host_pages,
                              .stale_rows = 10,
                              .chunk_rows = 64,
                              .long_chunk_rows = 128,
                              .tiers = memory::ExpertTiers{140, 140, memory::host_slots_without_disk(384, 128, 140)},
                              .offload = {.rates = experts::MissRates{.link = 1}},
                              .borrows_scratch = true};
    const memory::ArenaLayout arena = model::arena_layout(backend(), checkpoint_, limits);
    limits.tiers->device_slots = static_cast<int>(arena.bytes() / arena.slot_bytes);
    start(limits);
  }

  static constexpr int kPages = 10;
};

TEST_P(StalePages, SanitizeTheyGiveTheirRoomToExpertsAndComeBackWithTheSameBits) {
  const std::vector requests = {request(520, 3, 1), request(20, 9, 2), request(20, 4, 3)};
  const std::vector<Transcript> expected = fresh(requests);
  start_offloaded(1, 640);
  EXPECT_TRUE(gives(requests[0], expected[0], 0));
  EXPECT_TRUE(gives(requests[1], expected[1], 0));
  EXPECT_EQ(model_->cache().pages_spanned(), 5) << "eight steps are too few";
  EXPECT_TRUE(gives(requests[2], expected[2], 0));
  EXPECT_EQ(model_->cache().pages_spanned(), 0);
  EXPECT_EQ(model_->borrowed_pages()->pages_taken(), 5);

  EXPECT_TRUE(gives(requests[0], expected[0], 512));
  EXPECT_EQ(moves().moved_from_host, 4);
  EXPECT_EQ(model_->borrowed_pages()->pages_taken(), 1) << "the partial page waits for a turn that continues it";
  EXPECT_EQ(moves().dropped, 0);
  EXPECT_EQ(model_->expert_counters().disk_reads, 0);
}

// Its nine whole pages are all on the host when it comes back, and it needs the tenth too.
TEST_P(StalePages, APromptThatFillsTheWindowComesBack) {
  SLOW_UNDER_SANITIZERS();
  const std::vector requests = {request(1270, 3, 1), request(20, 12, 2)};
  const std::vector<Transcript> expected = fresh(requests, 1280);
  start_offloaded(1, 1280);
  for (const size_t index : {0, 1}) EXPECT_TRUE(gives(requests[index], expected[index], 0));
  EXPECT_EQ(model_->cache().pages_spanned(), 0);
  const Transcript again = alone(requests[0]);
  EXPECT_TRUE(again == expected[0]);
  EXPECT_GE(again.cached_tokens, 7 * kBlockTokens);
}

TEST_P(StalePages, AFullCacheAndRandomArrivalsChangeNoBitAndLeakNoPage) {
  SLOW_UNDER_SANITIZERS();
  std::mt19937 random(3);
  std::vector<GenerationRequest> requests;
  for (const uint64_t seed : {0, 1, 2, 3, 4, 5}) {
    requests.push_back(request(static_cast<int>((2 + seed % 3) * kBlockTokens - random() % 12), 16, seed));
  }
  const std::vector<Transcript> expected = fresh(requests);
  for (const int host_pages : {0, 2}) {
    start_offloaded(3, 640, host_pages);
    std::vector<std::pair<size_t, const Transcript*>> sent;
    while (sent.size() < 16) {
      const size_t index = random() % requests.size();
      GenerationRequest next = requests[index];
      next.priority = -static_cast<int>(random() % 3);
      sent.emplace_back(index, &add(next));
      for (auto iterations = random() % 8; iterations > 0; --iterations) scheduler_->run_iteration();
      if (sent.size() % 8 < 5) drain();
    }
    drain();
    for (const auto& [index, got] : sent) EXPECT_TRUE(*got == expected[index]) << "request " << index;
    EXPECT_GT(moves().moved_from_host, 0);
    EXPECT_GT(moves().dropped, 0);
    EXPECT_GT(moves().compacted, 0);
    EXPECT_GT(preemptions(), 0);
    EXPECT_GT(model_->borrowed_pages()->changes(), 0);
    EXPECT_EQ(model_->expert_counters().disk_reads, 0);
  }
}

SLUICE_ON_EACH_BACKEND(StalePages);

}  // namespace
}  // namespace sluice::engine
