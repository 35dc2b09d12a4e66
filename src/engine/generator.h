#pragma once

// The whole boundary between the APIs and the engine: tokens in, tokens out.

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/digest.h"
#include "base/numeric.h"
#include "base/shared_list.h"
#include "types/media_segment.h"
#include "types/placement.h"
#include "types/tokens.h"

namespace sluice::engine {

class Control;  // in engine/rollout/control.h

// A LoRA adapter that is loaded. Its slot is free again once nothing holds this.
struct Adapter {
  int slot = 0;
  Digest digest{};  // of its content
};

struct SamplingParams {
  float temperature = 1;  // 0 takes the likeliest token
  int top_k = 0;          // 0 keeps every token
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
};

struct TokenBias {
  TokenId token = 0;
  float bias = 0;
};

// What changes the logits before temperature and filters, with vLLM's meanings and in its order. The defaults change
// nothing and cost nothing.
struct LogitsParams {
  ConstraintMaker constraint;
  SharedList<TokenId> allowed_tokens;          // empty allows all
  SharedList<std::vector<TokenId>> bad_words;  // the last token of each is barred where the reply ends in the others
  int min_tokens = 0;                // stop tokens are barred until the reply has this many, if anything else is left
  SharedList<TokenBias> logit_bias;  // added; at most kMaxBiasedTokens
  float repetition_penalty = 1;  // divides the positive logits of tokens in the prompt or reply; multiplies the others
  // Taken from the logits of the reply's first kMaxPenalizedTokens different tokens:
  float frequency_penalty = 0;  // for each time that the token has come
  float presence_penalty = 0;   // once
};

// How much of a prompt has been read, in tokens. A batch in progress counts for the share of its layers that have run.
struct PrefillProgress {
  int cached = 0;
  int processed = 0;  // the cached ones included
};

// Its copies share their lists, so each further choice for one prompt costs next to nothing.
struct GenerationRequest {
  SharedList<TokenId> prompt;
  SamplingParams sampling;
  int max_tokens = 0;               // 0 only prefills; cut down to what the window leaves
  SharedList<TokenId> stop_tokens;  // the one that ends a reply is delivered as its last token
  // Set to get log-probabilities and ranks, with this many of the likeliest tokens (at most kMaxTopLogprobs).
  std::optional<int> logprobs;
  std::optional<int> prompt_logprobs;
  LogitsParams logits_params;
  int priority = 0;                // the lower runs first, and may preempt the higher
  std::string cache_salt;          // only requests with the same one share cached pages
  std::vector<PlacedMedia> media;  // in the prompt's order; needs Generator::vision()
  std::optional<int> draft_depth;  // drafts in a round, up to kMaxDrafts; unset leaves it to the engine
  // Told before each prefill batch that has a part of the prompt, and after each of its layers. It runs as a
  // Generator::Listener does.
  std::function<void(PrefillProgress)> on_prefill;
  std::shared_ptr<const Adapter> adapter;  // or null, for the base model

  // For trainers.
  std::string label;                // by which Control::abort() knows it
  bool processed_logprobs = false;  // the reply's come after LogitsParams, temperature and filters
  bool sampling_masks = false;
  // Asks for the routed experts from this position on, whose rows the prefix cache then cannot supply. The engine must
  // have been started to keep them.
  std::optional<int> routed_experts_start;
};

// Log-probabilities are by default the model's own, before LogitsParams, temperature and filters. The likeliest token
// has rank 1.
struct TokenScore {
  TokenId id = 0;
  float logprob = 0;
  int rank = 0;
};

struct ScoredToken {
  TokenScore token;                    // only `id` is set unless log-probabilities were asked for
  std::vector<TokenScore> top;         // likeliest first
  std::vector<TokenId> sampling_mask;  // if asked for: the tokens that it was drawn from, in order
};

// A request that is aborted keeps its tokens, unlike one that is cancelled.
enum class FinishReason { kStop, kLength, kCancelled, kError, kAborted };

// What a request has gained since its last update.
struct GenerationUpdate {
  int cached_tokens = 0;                   // of the prompt, which were not computed again; in the first update
  std::vector<ScoredToken> prompt_scores;  // for prompt tokens 1, 2, ...; all of them come in the first update
  std::vector<ScoredToken> tokens;
  std::optional<FinishReason> finish;  // set in the last update, which every accepted request gets
  std::string error;                   // with kError
  // If asked for: [position][layer][pick], up to the position before the newest token.
  std::vector<uint16_t> routed_experts;
};

// How the engine stood after its last iteration, with every ended request counted. The 64-bit counts only grow.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;  // the fraction of the KV pages that requests hold
  int64_t preemptions = 0;
  int64_t prefix_cache_queries = 0;  // prompt tokens
  int64_t prefix_cache_hits = 0;     // those of them that were not computed for their request
  int64_t prefill_rows = 0;          // that were computed, those of preparations included
  int64_t media_rows = 0;            // that the vision tower computed
  double media_seconds = 0;
  int64_t pages_from_host = 0;
  int64_t pages_from_disk = 0;
  int64_t pages_to_disk = 0;
  int64_t disk_failures = 0;
  int64_t steps = 0;
  double step_seconds = 0;
  // Prefill batches and decode steps by their rows: entry i counts those that fit 2^i and no smaller power of two.
  std::array<int64_t, 32> batches_by_rows{};
  int64_t batch_rows = 0;
  ExpertCounters experts;
  DraftCounters drafts;
};

// Every method may be called from any thread.
class Generator {
 public:
  // Runs on one of the engine's threads, so it must return at once and must not throw. It may call cancel().
  using Listener = std::function<void(GenerationUpdate)>;

  virtual ~Generator() = default;

  // Throws InvalidInput for an empty prompt, an id outside the vocabulary, or a prompt that leaves no room to reply.
  virtual RequestId submit(GenerationRequest request, Listener listener) = 0;
  // Does nothing if the request has ended.
  virtual void cancel(RequestId id) = 0;
  // Prefills the start of a likely prompt into the prefix cache, if there is ever time when no request is running.
  // The request has only its prompt, salt, media and adapter.
  virtual void prepare(GenerationRequest request) = 0;

  virtual int window() const = 0;  // the most tokens in a prompt and its reply together
  // How many requests of `tokens` tokens, reply included, can run at once with none made to wait.
  virtual int concurrency(int tokens) const = 0;
  virtual int vocabulary() const = 0;
  // Empty if the checkpoint has no vision tower, or it was not loaded.
  virtual std::optional<VisionInput> vision() const = 0;
  virtual std::string device() const = 0;             // for people
  virtual std::string drafter() const { return {}; }  // its kind, if there is one
  virtual EngineStats stats() const = 0;
  virtual Placement placement() const { return {}; }
  // Set once the device has failed; from then on every request ends with this error.
  virtual std::optional<std::string> fault() const = 0;
  virtual Control* control() { return nullptr; }  // if it was started with adapters, or to be controlled
};

}  // namespace sluice::engine
