#include "bench/runs.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

#include "base/fail.h"
#include "base/progress.h"
#include "bench/synthetic_routing.h"
#include "checkpoint/schema/tower.h"
#include "platform/events.h"

namespace sluice::bench {
namespace {

constexpr int kSubAgents = 3;
constexpr int kSubAgentTurns = 2;
constexpr int kPreambleTokens = 4096;  // the sub-agents' system prompt and tools
constexpr int kTurnTokens = 512;       // a reply and the tool result that follows it
constexpr int kAgentReplyTokens = 64;
// How far a stream may run beyond its timed tokens, while others start, before its picks repeat.
constexpr int kSparePositions = 2048;

// The chance that a round gets so far. On code, SemiAnalysis measured 1.82, 2.44, 2.88, 3.19, 3.46, 3.81 and 4.04
// tokens a round for 1 to 7 drafts; the sixth step cannot really exceed the fifth, and is lowered to it.
constexpr std::array<float, kMaxDrafts> kCodingSurvivals{0.82F, 0.62F, 0.44F, 0.31F, 0.27F, 0.27F, 0.23F};
// For each draft. It gives 2.11 tokens a round with 3, the low end of what was reported.
constexpr float kProseChance = 0.58F;

}  // namespace

std::vector<DraftMode> draft_modes(bool simulated) {
  if (!simulated) return {{}, {"drafted", true}};
  std::array<float, kMaxDrafts> coding{};
  std::adjacent_difference(kCodingSurvivals.begin(), kCodingSurvivals.end(), coding.begin(), std::divides());
  std::array<float, kMaxDrafts> prose{};
  prose.fill(kProseChance);
  return {{}, {"coding", true, coding}, {"prose", true, prose}};
}

struct BenchRuns::Conversation {
  uint64_t seed = 0;
  std::vector<TokenId> tokens;
  std::shared_ptr<const Script> script;  // with a simulation
  std::vector<PlacedMedia> media;
  bool drafts = false;
};

// When each stream's tokens came. Destroying it cancels them.
class BenchRuns::Arrivals {
 public:
  struct Stream {
    std::vector<double> times;  // in seconds since this was made
    int cached_tokens = 0;
    bool ended = false;
  };
  using Streams = std::vector<Stream>;
  struct Moment {
    Streams streams;
    double time = 0;
    engine::EngineStats stats;
  };

  Arrivals(engine::Generator& generator, int streams) : generator_(generator), state_(std::make_shared<State>()) {
    state_->streams.resize(streams);
  }
  ~Arrivals() {
    {
      const std::lock_guard lock(state_->mutex);
      state_->awaited = nullptr;
    }
    for (const RequestId id : requests_) generator_.cancel(id);
  }
  Arrivals(const Arrivals&) = delete;
  Arrivals& operator=(const Arrivals&) = delete;

  void submit(engine::GenerationRequest request, int index, Simulation* simulation,
              const std::shared_ptr<const Script>& script) {
    const auto listener = [state = state_, index](const engine::GenerationUpdate& update) {
      const std::lock_guard lock(state->mutex);
      Stream& stream = state->streams[index];
      stream.times.insert(stream.times.end(), update.tokens.size(), state->watch.seconds());
      stream.cached_tokens += update.cached_tokens;
      stream.ended = update.finish.has_value();
      if (!update.error.empty()) state->failure = update.error;
      if (state->failure || stream.ended || (state->awaited && state->awaited(state->streams)))
        state->wake.notify_one();
    };
    requests_.push_back(simulation != nullptr ? simulation->submit(generator_, std::move(request), listener, script)
                                              : generator_.submit(std::move(request), listener));
  }

  double now() const { return state_->watch.seconds(); }

  // `ready` is looked at on the engine's thread, so that this one takes no core until it holds.
  Moment await(const std::function<bool(const Streams&)>& ready) {
    std::unique_lock lock(state_->mutex);
    state_->awaited = ready;
    const auto over = [&] {
      return state_->failure || ready(state_->streams) || std::ranges::all_of(state_->streams, &Stream::ended);
    };
    while (!state_->wake.wait_for(lock, std::chrono::milliseconds(100), over)) platform::throw_if_stopped();
    state_->awaited = nullptr;
    if (state_->failure) fail("the benchmark failed: {}", *state_->failure);
    if (!ready(state_->streams)) fail("a stream filled the window while others began; raise --max-model-len");
    Moment moment{state_->streams};
    for (const Stream& stream : moment.streams) {
      if (!stream.times.empty()) moment.time = std::max(moment.time, stream.times.back());
    }
    lock.unlock();
    moment.stats = generator_.stats();
    return moment;
  }

  Moment await_tokens(size_t each) {
    return await([each](const Streams& streams) {
      return std::ranges::all_of(streams, [each](const Stream& stream) { return stream.times.size() >= each; });
    });
  }

  static int64_t count(const Streams& streams) {
    return std::accumulate(streams.begin(), streams.end(), int64_t{0},
                           [](int64_t sum, const Stream& stream) { return sum + std::ssize(stream.times); });
  }

 private:
  struct State {
    Stopwatch watch;
    std::mutex mutex;
    std::condition_variable wake;
    Streams streams;
    std::function<bool(const Streams&)> awaited;
    std::optional<std::string> failure;
  };

  engine::Generator& generator_;
  std::shared_ptr<State> state_;
  std::vector<RequestId> requests_;
};

BenchRuns::BenchRuns(engine::Generator& generator, const checkpoint::Checkpoint& checkpoint, Simulation* simulation,
                     int threads)
    : generator_(generator), checkpoint_(checkpoint), simulation_(simulation), pool_(threads) {}

BenchRuns::Conversation BenchRuns::converse(int positions, int first_decoded, const DraftMode& mode,
                                            const std::vector<int>& topic_changes) {
  Conversation conversation{.seed = ++conversations_, .tokens = std::vector<TokenId>(positions), .drafts = mode.drafts};
  uint64_t key = mix64(conversation.seed);
  for (TokenId& token : conversation.tokens) token = static_cast<TokenId>(mix64(++key) % generator_.vocabulary());
  const RoutingScript routing{positions, ++routings_, topic_changes, first_decoded};
  if (simulation_ == nullptr) return conversation;
  const checkpoint::ModelConfig& config = checkpoint_.config();
  const RoutingShape shape{static_cast<int>(config.layers.size()), config.experts, config.experts_per_token};
  Script script{synthetic_routing(shape, routing, pool_)};
  for (int place = 0; mode.simulated_chances && place < kMaxDrafts; ++place) {
    script.chances[place] = (*mode.simulated_chances)[place];
    script.rejected_picks.push_back(synthetic_routing(shape, routing, pool_, place + 1));
  }
  conversation.script = std::make_shared<Script>(std::move(script));
  return conversation;
}

void BenchRuns::submit(const Conversation& conversation, int prompt_tokens, int max_tokens, Arrivals& arrivals,
                       int stream) {
  const checkpoint::GenerationDefaults& defaults = checkpoint_.generation_defaults();
  arrivals.submit(
      {.prompt = std::vector(conversation.tokens.begin(), conversation.tokens.begin() + prompt_tokens),
       .sampling = {defaults.temperature, defaults.top_k, defaults.top_p, defaults.min_p, conversation.seed},
       .max_tokens = max_tokens,
       .media = conversation.media,
       .draft_depth = conversation.drafts ? std::nullopt : std::optional(0),
       .adapter = adapter_},
      stream, simulation_, conversation.script);
}

Timing BenchRuns::read(const Conversation& conversation, int prompt_tokens, int max_tokens) {
  const engine::EngineStats before = generator_.stats();
  Arrivals arrivals(generator_, 1);
  submit(conversation, prompt_tokens, max_tokens, arrivals, 0);
  const Arrivals::Moment end = arrivals.await_tokens(max_tokens);
  return {end.streams[0].times[0], prompt_tokens - end.streams[0].cached_tokens, before, end.stats};
}

Timing BenchRuns::prefill(int prompt_tokens) { return read(converse(prompt_tokens, prompt_tokens), prompt_tokens, 1); }

Timing BenchRuns::see(const std::shared_ptr<const MediaSegment>& image) {
  const VisionInput vision = generator_.vision().value_or(VisionInput{});
  Conversation conversation = converse(image->rows(vision), image->rows(vision));
  std::ranges::fill(conversation.tokens, vision.image_token);
  conversation.media = {{image, {0}}};
  return read(conversation, image->rows(vision), 1);
}

Timing BenchRuns::turn(int cached_tokens, int new_tokens) {
  const int reply_tokens = std::min(kWarmUpTokens, cached_tokens - 1);
  const Conversation conversation = converse(cached_tokens + new_tokens, cached_tokens - reply_tokens);
  if (reply_tokens > 0) read(conversation, cached_tokens - reply_tokens, reply_tokens);
  read(conversation, cached_tokens, 1);  // as the server does with a reply, while it is idle
  return read(conversation, cached_tokens + new_tokens, 1);
}

Timing BenchRuns::decode(int streams, int context_tokens, int timed_tokens, const DraftMode& mode) {
  std::vector<Conversation> conversations(streams);
  for (Conversation& conversation : conversations) {
    conversation = converse(context_tokens + kWarmUpTokens + timed_tokens + (streams > 1 ? kSparePositions : 0),
                            context_tokens, mode);
  }
  Arrivals arrivals(generator_, streams);
  for (int stream = 0; stream < streams; ++stream) {
    submit(conversations[stream], context_tokens, generator_.window(), arrivals, stream);
  }
  const Arrivals::Moment start = arrivals.await_tokens(kWarmUpTokens);
  const int64_t first = Arrivals::count(start.streams);
  const Arrivals::Moment end = arrivals.await([&](const Arrivals::Streams& now) {
    const bool ended = std::ranges::any_of(now, &Arrivals::Stream::ended);
    return Arrivals::count(now) >= first + (ended ? 1 : int64_t{streams} * timed_tokens);
  });
  Timing timing{end.time - start.time, Arrivals::count(end.streams) - first, start.stats, end.stats};
  if (simulation_ == nullptr) return timing;

  const int layers = static_cast<int>(checkpoint_.config().layers.size());
  for (int layer = 0; layer < layers; ++layer) {
    std::set<uint16_t> experts;
    for (const Conversation& conversation : conversations) {
      for (const uint16_t expert : conversation.script->picks.at(context_tokens, layer)) experts.insert(expert);
    }
    timing.distinct_picks += static_cast<double>(experts.size()) / layers;
  }
  return timing;
}

SharedTiming BenchRuns::prefill_beside_stream(int prompt_tokens, int context_tokens, int timed_tokens) {
  const Conversation running =
      converse(context_tokens + kWarmUpTokens + timed_tokens + kSparePositions, context_tokens);
  const Conversation arriving = converse(prompt_tokens, prompt_tokens);
  Arrivals arrivals(generator_, 2);
  submit(running, context_tokens, generator_.window(), arrivals, 0);
  const size_t tokens_alone = kWarmUpTokens + timed_tokens;
  const Arrivals::Moment start =
      arrivals.await([&](const Arrivals::Streams& streams) { return streams[0].times.size() >= tokens_alone; });
  const double submitted = arrivals.now();
  submit(arriving, prompt_tokens, 1, arrivals, 1);
  const Arrivals::Moment end = arrivals.await([](const Arrivals::Streams& streams) { return streams[1].ended; });
  if (end.streams[0].ended) fail("the stream filled the window while the prompt was read; raise --max-model-len");

  const std::vector<double>& times = end.streams[0].times;
  const double answered = end.streams[1].times.front();
  SharedTiming timing{.prompt = {answered - submitted, prompt_tokens, start.stats, end.stats},
                      .stream_rate_alone = timed_tokens / (times[tokens_alone - 1] - times[kWarmUpTokens - 1]),
                      .longest_gap = answered - times.back()};
  for (size_t index = tokens_alone; index < times.size(); ++index) {
    if (times[index] < submitted || times[index - 1] > answered) continue;
    timing.stream_rate += 1 / timing.prompt.seconds;
    timing.longest_gap = std::max(timing.longest_gap, times[index] - times[index - 1]);
  }
  return timing;
}

int BenchRuns::agent_window(int history_tokens) {
  return std::max(history_tokens, kPreambleTokens) + 3 * kTurnTokens + kAgentReplyTokens;
}

std::vector<AgentTurn> BenchRuns::agents(int history_tokens) {
  const Conversation main = converse(agent_window(history_tokens), history_tokens);
  std::array<Conversation, kSubAgents> sub_agents;
  for (Conversation& agent : sub_agents) agent = converse(agent_window(0), kPreambleTokens);
  for (Conversation& agent : std::span(sub_agents).subspan(1)) {
    std::copy_n(sub_agents[0].tokens.begin(), kPreambleTokens, agent.tokens.begin());
  }

  std::vector<AgentTurn> turns;
  const auto take_turns = [&](std::span<const Conversation> speakers, int first_agent, int prompt_tokens) {
    const int count = static_cast<int>(speakers.size());
    Arrivals arrivals(generator_, count);
    for (int index = 0; index < count; ++index)
      submit(speakers[index], prompt_tokens, kAgentReplyTokens, arrivals, index);
    for (const Arrivals::Stream& stream : arrivals.await_tokens(kAgentReplyTokens).streams) {
      turns.push_back({first_agent++, prompt_tokens, stream.cached_tokens, stream.times.front()});
    }
  };
  take_turns({&main, 1}, 0, history_tokens);
  take_turns({&main, 1}, 0, history_tokens + kTurnTokens);
  for (int turn = 1; turn <= kSubAgentTurns; ++turn) take_turns(sub_agents, 1, kPreambleTokens + turn * kTurnTokens);
  take_turns({&main, 1}, 0, history_tokens + 2 * kTurnTokens);
  take_turns({&main, 1}, 0, history_tokens + 3 * kTurnTokens);
  return turns;
}

TurnTiming BenchRuns::conversations(const AgentWork& work) {
  struct Agent {
    Conversation conversation;
    std::vector<double> submitted;  // for each turn
  };
  const int most = work.most_turns();
  std::vector<int> topic_changes(most);
  for (int turn = 0; turn < most; ++turn) topic_changes[turn] = work.prompt_tokens(turn) - work.new_tokens;
  std::vector<Agent> agents(work.agents);
  for (Agent& agent : agents) {
    agent.conversation = converse(work.window(), work.history_tokens, {}, topic_changes);
    read(agent.conversation, work.history_tokens, 1);
  }

  // Turn t of agent a is stream a * most + t.
  Arrivals arrivals(generator_, work.agents * most);
  const auto is_due = [&](const Arrivals::Streams& streams, int agent) {
    const int turn = static_cast<int>(agents[agent].submitted.size());
    return turn == 0 || (turn < most && streams[agent * most + turn - 1].ended);
  };
  const auto all_ended = [&](const Arrivals::Streams& streams, int turn) {
    return std::ranges::all_of(std::views::iota(0, work.agents),
                               [&](int agent) { return streams[agent * most + turn].ended; });
  };
  std::optional<Arrivals::Moment> start;
  Arrivals::Moment now;
  do {
    now = arrivals.await([&](const Arrivals::Streams& streams) {
      return all_ended(streams, work.turns) ||
             std::ranges::any_of(std::views::iota(0, work.agents), [&](int agent) { return is_due(streams, agent); });
    });
    if (!start && all_ended(now.streams, 0)) start = now;
    for (int index = 0; index < work.agents && !all_ended(now.streams, work.turns); ++index) {
      if (!is_due(now.streams, index)) continue;
      auto& [conversation, submitted] = agents[index];
      const int turn = static_cast<int>(submitted.size());
      submitted.push_back(arrivals.now());
      submit(conversation, work.prompt_tokens(turn), work.reply_tokens, arrivals, index * most + turn);
    }
  } while (!all_ended(now.streams, work.turns));

  TurnTiming timing{.whole = {now.time - start->time, Arrivals::count(now.streams) - Arrivals::count(start->streams),
                              start->stats, now.stats}};
  double decode_seconds = 0;
  for (int index = 0; index < work.agents; ++index) {
    const std::vector<double>& submitted = agents[index].submitted;
    const Arrivals::Stream* turns = &now.streams[static_cast<size_t>(index) * most];
    timing.turns_per_minute += 60 * work.turns / (turns[work.turns].times.back() - submitted[1]);
    for (int turn = 1; turn <= work.turns; ++turn) {
      timing.first_token_seconds += (turns[turn].times.front() - submitted[turn]) / (work.agents * work.turns);
      decode_seconds += turns[turn].times.back() - turns[turn].times.front();
    }
  }
  timing.decode_rate = work.agents * work.turns * (work.reply_tokens - 1) / decode_seconds;
  return timing;
}

namespace {

std::shared_ptr<const MediaSegment> noise(const VisionInput& input, int tokens, uint64_t seed) {
  auto rows = static_cast<int>(std::sqrt(tokens));
  while (tokens % rows != 0) --rows;
  const int height = rows * input.row_side();
  const int width = tokens / rows * input.row_side();
  std::vector<uint8_t> pixels(size_t{3} * height * width);
  uint64_t state = mix64(seed);
  for (uint8_t& pixel : pixels) pixel = static_cast<uint8_t>(mix64(++state));
  return std::make_shared<MediaSegment>(1, height, width, std::move(pixels));
}

// Two for each weight and row, and four for each pair of patches and value of a layer's heads.
double tower_flops(const checkpoint::VisionConfig& sizes, double text_width, double tokens) {
  const double patches = tokens * sizes.merge_side * sizes.merge_side;
  const double width = sizes.hidden_width;
  const double pixels = sizes.channels * sizes.patch_frames * sizes.patch_side * sizes.patch_side;
  const double layer = width * (4 * width + 2.0 * sizes.mlp_width + 2 * patches);
  const double projector = sizes.projector_width * (width + 2 * text_width);
  return 2 *
         (patches * (pixels * width + sizes.layers * layer + projector) + tokens * sizes.projector_width * text_width);
}

}  // namespace

void require_image_of(const checkpoint::Checkpoint& checkpoint, int tokens) {
  const checkpoint::StoredModel& weights = checkpoint.weights();
  if (!weights.tower) fail("{} has no vision tower that can be used. {}", checkpoint.name(), weights.tower_fault);
  const int most = kMaxSegmentPatches / (weights.tower->sizes.merge_side * weights.tower->sizes.merge_side);
  if (tokens > most) fail("--image-tokens {} is above the {} that an image may have", tokens, most);
}

VisionTiming time_image(BenchRuns& runs, const checkpoint::Checkpoint& checkpoint, int tokens, uint64_t seed) {
  const checkpoint::StoredTower& tower = *checkpoint.weights().tower;
  Timing timing = runs.see(noise(tower.settings.input, tokens, seed));
  const double whole = std::exchange(timing.seconds, timing.after.media_seconds - timing.before.media_seconds);
  if (timing.after.media_rows - timing.before.media_rows != tokens) fail("the benchmark's image was not encoded");
  return {timing, whole, tower_flops(tower.sizes, checkpoint.config().hidden_width, tokens)};
}

}  // namespace sluice::bench
