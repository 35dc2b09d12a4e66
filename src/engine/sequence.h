#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/digest.h"
#include "engine/generator.h"
#include "engine/guide.h"
#include "ops/sample.h"

namespace sluice {

// A request's tokens so far, and its side of the conversation with its listener.
//
// A draw whose mask is not ready in time is thrown away, so that the batch need not wait. The sequence is then held up
// until the mask comes, and its row is run again, which gives the same bits.
class Sequence {
 public:
  Sequence(RequestId id, GenerationRequest request, Generator::Listener listener);

  RequestId id() const { return id_; }
  std::span<const TokenId> tokens() const { return request_.prompt; }  // the prompt, then the reply
  int size() const { return static_cast<int>(request_.prompt.size()); }
  int prompt_size() const { return prompt_size_; }
  int greatest_size() const { return prompt_size_ + request_.max_tokens; }
  int priority() const { return request_.priority; }
  const ForcedPicks* forced_picks() const { return request_.forced_picks.get(); }
  std::span<const PlacedMedia> media() const { return request_.media; }
  bool finished() const { return finished_; }

  // Of the blocks that it shares through the prefix cache. It shares none if every prompt row is to be scored.
  std::span<const Digest> keys() const { return keys_; }
  // Notes that these prompt rows were run for it. Returns true the first time that they end the prompt.
  bool note_read(int first, int end);
  int cached_tokens() const { return read_until_ - read_rows_; }

  // Must come before the first draw. Does nothing the second time.
  void start_steering(int candidates, MaskThreads& threads);
  bool mask_pending() const { return guide_ && !guide_->ready(); }
  bool held_up() const { return missed_draw_ && mask_pending(); }
  bool steering_busy() const { return guide_ && guide_->busy(); }
  // For the draws that are about to be made, in order: the next token's, and then one after each draft. Drafts whose
  // masks are late are dropped. Fails the request if its steering has failed.
  LogitAdjustment take_adjustment(int place);

  std::optional<int> draft_depth() const { return request_.draft_depth; }
  const SimulatedAcceptance* simulation() const { return request_.simulated_acceptance.get(); }
  bool is_greedy() const { return request_.sampling.temperature == 0; }
  bool is_steered() const { return guide_.has_value(); }
  // That could be of any use now, and that are among these.
  int most_drafts() const;
  int usable_drafts(std::span<const TokenId> drafts) const;
  // They must be usable, and last until the next accept().
  void set_drafts(std::span<const TokenId> drafts);
  std::span<const TokenId> drafts() const { return drafts_; }
  const ForcedPicks* forced_picks_of_draft(int place) const;

  // Whether the row at `position` is the one that draws the next token.
  bool draws_at(int position) const { return position + 1 == size(); }
  // Whether the prompt row at `position` has a result that has not been taken yet.
  bool wants_prompt_row(int position) const;
  // What to ask of the row at `position`: the score of the next prompt token, or a draw.
  SampleRequest request_for(int position) const;
  // Takes the result of that request, and those of the rows of its drafts for as long as each draft was the draw.
  // Returns how many were. If the draw was missed, the sequence does not grow.
  int accept(int position, std::span<const SampleResult> results);
  // Ends a request that wanted no reply.
  void prompt_done();
  // Does nothing the second time.
  void finish(FinishReason reason, std::string error = {});

 private:
  int simulated_accepts() const;
  // Returns how the token ends the reply, if it does.
  std::optional<FinishReason> append(const SampleResult& result);

  RequestId id_;
  GenerationRequest request_;  // its prompt grows by the reply
  Generator::Listener listener_;
  int prompt_size_;
  std::vector<Digest> keys_;
  int read_until_ = 0;
  int read_rows_ = 0;
  int scored_rows_ = 0;
  std::optional<Guide> guide_;
  std::vector<TokenId> drafts_;
  uint64_t drafted_rounds_ = 0;
  bool missed_draw_ = false;
  GenerationUpdate pending_;
  bool finished_ = false;
};

}  // namespace sluice
