#pragma once

#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "engine/generator.h"
#include "engine/sampling/logits_processor.h"
#include "engine/speculative/depth_policy.h"
#include "memory/prefix_cache.h"
#include "model/forward_batch.h"
#include "ops/sample.h"

namespace sluice::engine {

// A request inside the engine: its tokens so far, its place in the KV cache, and its listener.
//
// A draw whose grammar mask is not ready in time is thrown away, so that the batch need not wait. The sequence then
// sits out until the mask comes, and its row is run again, which gives the same bits.
class Sequence {
 public:
  Sequence(RequestId id, GenerationRequest request, Generator::Listener listener);

  RequestId id() const { return id_; }
  int size() const { return prompt_size_ + static_cast<int>(reply_.size()); }
  // The range must lie wholly in the prompt, or wholly in the reply.
  std::span<const TokenId> tokens(int first, int count) const;
  int prompt_size() const { return prompt_size_; }
  int greatest_size() const { return prompt_size_ + request_.max_tokens; }
  int priority() const { return request_.priority; }
  std::span<const PlacedMedia> media() const { return request_.media; }
  int adapter_slot() const { return request_.adapter ? request_.adapter->slot : model::kNoAdapter; }
  bool finished() const { return finished_; }

  // The keys of the blocks that it shares through the prefix cache: none if every prompt token is to be scored.
  std::span<const Digest> keys() const { return keys_; }
  // The key of its first `end` tokens, if they are in its prompt, fill at least a block and may be cached.
  std::optional<Digest> key_until(int end) const;
  // Whether it can use the cached rows of the first `end` tokens of `other`.
  bool continues(const Sequence& other, int end) const;
  // Notes that these positions were prefilled for it. Returns true the first time that they end the prompt.
  bool note_prefilled(int first, int end);
  // Tells the request of the batch in progress, which has `rows` of its rows, up to position `end`.
  void report_prefill(int end, int rows, int rows_done) const;
  int cached_tokens() const { return prefilled_until_ - prefilled_rows_; }

  // Must come before the first draw. Does nothing the second time.
  void start_logits_processor(int candidates, TaskQueue& threads);
  bool mask_pending() const { return logits_processor_ && !logits_processor_->ready(); }  // the next token's
  bool awaits_mask() const { return missed_draw_ && mask_pending(); }
  bool any_mask_pending() const { return logits_processor_ && logits_processor_->busy(); }  // or a draft's
  // For the draws that are about to be made, in order: the next token's, and then one after each draft. Drafts whose
  // masks are late are dropped. Fails the request if its logits processor has failed.
  ops::LogitAdjustment take_adjustment(int place);

  std::optional<int> draft_depth() const { return request_.draft_depth; }
  bool is_greedy() const { return request_.sampling.temperature == 0; }
  bool adjusts_logits() const { return logits_processor_.has_value(); }
  // How many drafts the request has room for now, and how many of these `drafts` are worth a row.
  int most_drafts() const;
  int usable_drafts(std::span<const TokenId> drafts) const;
  // The drafts must be usable. They last until the next accept().
  void set_drafts(std::span<const TokenId> drafts);
  std::span<const TokenId> drafts() const { return drafts_; }

  bool wants_processed_logprobs() const { return request_.processed_logprobs && request_.logprobs; }
  bool wants_sampling_masks() const { return request_.sampling_masks; }
  bool wants_picks() const { return request_.routed_experts_start.has_value(); }
  // The routed experts of some positions that have just been run, before their results are accepted.
  void note_picks(int first, int rows, std::span<const int32_t> picks);

  // Whether the row at `position` is the one that draws the next token.
  bool draws_at(int position) const { return position + 1 == size(); }
  // Whether the prefill row at `position` has a result that has not been taken yet.
  bool wants_prefill_logits(int position) const;
  // How many of these prefill rows, from the first, it wants nothing of but their keys and values.
  int unread_rows(int first, int rows) const;
  // What to ask of the row at `position`: the score of the next prompt token, or a draw.
  ops::SampleRequest request_for(int position) const;
  // Takes the result for the row at `position`, and those for the rows of its first `verified` drafts. Returns how many
  // drafts it took before the reply ended. If the draw's mask was late, the sequence does not grow.
  int accept(int position, std::span<const ops::SampleResult> results, int verified = 0);
  // Ends a request that wanted no reply.
  void prefill_done();
  // Does nothing the second time.
  void finish(FinishReason reason, std::string error = {});

  // The sequence with the lower value goes first.
  auto queue_order() const { return std::tuple(is_preparation, priority(), id_); }
  bool runnable() const { return !finished_ && block_table.placed() && !awaits_mask(); }
  bool prefilling() const { return runnable() && computed < prompt_size_; }
  bool decoding() const { return runnable() && !prefilling() && !needs_block(); }
  bool needs_block() const { return block_table.size() * kBlockTokens < size(); }
  model::TokenRun run(int first, int rows) const {
    return {tokens(first, rows), first, slot, id_, media(), adapter_slot()};
  }

  // The first position from `position` on that has to be run, given the rows that `rows_of` says a block has. The last
  // position always has to be, since the next token comes from it.
  int next_missing(int position, const auto& rows_of) const {
    const int last = size() - 1;
    while (position < last) {
      const int index = position / kBlockTokens;
      const int end = index * kBlockTokens + rows_of(block_table[index]);
      if (end <= position) break;
      position = end;
    }
    return std::min(position, last);
  }
  void skip_computed() {
    computed = next_missing(computed, [](const memory::Block& block) { return block.rows(); });
  }

  // The scheduler's notes.
  memory::BlockTable block_table;
  bool is_preparation = false;  // from Generator::prepare(): no client waits for it
  int slot = 0;                 // while it runs, its row of the page table
  int computed = 0;             // while it runs, the leading positions that need not be run
  bool in_prefill = false;      // the prefill batch in progress writes to its pages
  DraftHistory draft_history;
  int drafted_at = 0;                                // its size at the last draft
  std::vector<std::vector<TokenId>> sampling_masks;  // of the draws that accept() is about to get, if it wants them

 private:
  // Returns how the token ends the reply, if it does.
  std::optional<FinishReason> append(const ops::SampleResult& result, int place);
  void deliver();

  RequestId id_;
  GenerationRequest request_;
  Generator::Listener listener_;
  int prompt_size_;
  std::vector<TokenId> reply_;
  std::vector<Digest> keys_;
  int prefilled_until_ = 0;
  int prefilled_rows_ = 0;
  int scored_rows_ = 0;
  std::optional<LogitsProcessor> logits_processor_;
  std::vector<TokenId> drafts_;
  bool missed_draw_ = false;
  std::vector<uint16_t> picks_;  // that are yet to be delivered
  int first_pick_position_;
  int picks_per_position_ = 1;
  GenerationUpdate pending_;
  bool finished_ = false;
};

}  // namespace sluice::engine
