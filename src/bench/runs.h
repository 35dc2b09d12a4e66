#pragma once

// Timed requests, through the same Generator that the server uses. Prompts are random tokens, and every run has its
// own, so that none finds another's in the prefix cache.

#include <memory>
#include <string_view>
#include <vector>

#include "base/thread_pool.h"
#include "bench/simulation.h"

namespace sluice::bench {

// Enough for the expert cache to settle on a new conversation.
inline constexpr int kWarmUpTokens = 128;

// How a timed reply uses the drafter.
struct DraftMode {
  std::string_view name = "plain";
  bool drafts = false;
  std::optional<std::array<float, kMaxDrafts>> simulated_chances;
};

// Plain decoding first. Random weights get the rates that were published for DSpark on code and on prose.
std::vector<DraftMode> draft_modes(bool simulated);

// What the engine did in a timed span.
struct Timing {
  double seconds = 0;
  int64_t tokens = 0;
  engine::EngineStats before;
  engine::EngineStats after;
  double distinct_picks = 0;  // experts that a layer uses in a step, if that is known

  double rate() const { return static_cast<double>(tokens) / seconds; }
};

struct SharedTiming {
  Timing prompt;
  double stream_rate = 0;  // while the prompt was read
  double stream_rate_alone = 0;
  double longest_gap = 0;  // in seconds
};

struct AgentTurn {
  int agent = 0;  // 0 is the main one
  int prompt_tokens = 0;
  int cached_tokens = 0;
  double first_token_seconds = 0;
};

// Agents that each add `new_tokens` to a long history and get a short reply, again and again, with no wait between.
struct AgentWork {
  int agents = 1;
  int history_tokens = 32768;
  int new_tokens = 256;
  int reply_tokens = 100;
  int turns = 4;  // that are timed, for each agent

  // One turn warms the expert cache, and an agent that is ahead takes more, so that the others keep their load.
  int most_turns() const { return 2 * turns + 1; }
  int prompt_tokens(int turn) const { return history_tokens + turn * (new_tokens + reply_tokens) + new_tokens; }
  int window() const { return prompt_tokens(most_turns() - 1) + reply_tokens; }
};

// Means over the timed turns.
struct TurnTiming {
  double turns_per_minute = 0;  // of all the agents
  double first_token_seconds = 0;
  double decode_rate = 0;  // of one reply, after its first token
  Timing whole;
};

class BenchRuns {
 public:
  // `simulation` is the one that the engine was started with, or null.
  BenchRuns(engine::Generator& generator, const checkpoint::Checkpoint& checkpoint, Simulation* simulation,
            int threads);

  // From submitting a prompt to getting the first token of its reply.
  Timing prefill(int prompt_tokens);
  // The same for a prompt that is one image.
  Timing see(const std::shared_ptr<const MediaSegment>& image);
  // The same for new tokens after cached ones, the last of which were a reply.
  Timing turn(int cached_tokens, int new_tokens);
  // Over all the streams, from when each has had kWarmUpTokens.
  Timing decode(int streams, int context_tokens, int timed_tokens, const DraftMode& mode);
  // Runs that start from one value route alike, so that they can be compared closely.
  uint64_t routings() const { return routings_; }
  void set_routings(uint64_t routings) { routings_ = routings; }
  // For the runs that follow; null for the base model.
  void use_adapter(std::shared_ptr<const engine::Adapter> adapter) { adapter_ = std::move(adapter); }
  // A prompt that arrives while one stream is running.
  SharedTiming prefill_beside_stream(int prompt_tokens, int context_tokens, int timed_tokens);
  // An agent with a long history takes a turn, waits for three sub-agents that share a preamble, and takes two more.
  std::vector<AgentTurn> agents(int history_tokens);
  static int agent_window(int history_tokens);
  // The topic changes with each turn.
  TurnTiming conversations(const AgentWork& work);

 private:
  struct Conversation;
  class Arrivals;

  // No position before `first_decoded` may be in a reply.
  Conversation converse(int positions, int first_decoded, const DraftMode& mode = {},
                        const std::vector<int>& topic_changes = {});
  void submit(const Conversation& conversation, int prompt_tokens, int max_tokens, Arrivals& arrivals, int stream);
  Timing read(const Conversation& conversation, int prompt_tokens, int max_tokens);

  engine::Generator& generator_;
  const checkpoint::Checkpoint& checkpoint_;
  Simulation* simulation_;
  std::shared_ptr<const engine::Adapter> adapter_;
  ThreadPool pool_;
  uint64_t conversations_ = 0;
  uint64_t routings_ = 0;
};

// The benchmark of the vision tower: an image of noise, as nearly square as its number of tokens allows.

// The timing's seconds are the encoding's alone, from the pixels in host memory to the rows there.
struct VisionTiming {
  Timing encoding;
  double first_token_seconds = 0;
  double flops = 0;
};

// Throws unless the checkpoint has a tower that takes such an image.
void require_image_of(const checkpoint::Checkpoint& checkpoint, int tokens);
VisionTiming time_image(BenchRuns& runs, const checkpoint::Checkpoint& checkpoint, int tokens, uint64_t seed);

}  // namespace sluice::bench
