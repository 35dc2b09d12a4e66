#pragma once

#include <deque>

#include "engine/scheduler.h"
#include "model/model_fixture.h"

namespace sluice {

// All that a listener was told.
struct Transcript {
  Fingerprint prompt;
  Fingerprint reply;
  size_t top_scores = 0;
  std::vector<FinishReason> endings;
  std::string error;

  bool operator==(const Transcript&) const = default;
};

inline GenerationRequest request(int prompt_tokens, int max_tokens, uint64_t seed) {
  return {.prompt = random_tokens(prompt_tokens, seed, 499),
          .sampling = {.top_k = seed % 3 == 0 ? 40 : 0, .top_p = 0.9F, .seed = seed},
          .max_tokens = max_tokens,
          .logprobs = 2};
}

class SchedulerFixture : public BackendTest {
 protected:
  void start(int prompt_rows, int sequences, int pages, int window = 640) {
    scheduler_.reset();
    model_.reset();
    const ModelLimits limits{prompt_rows, std::max(sequences, 8), sequences, window, pages, 499};
    model_ = std::make_unique<Model>(backend(), checkpoint_, limits, 2, Progress{});
    scheduler_ = std::make_unique<Scheduler>(*model_);
  }

  // The request's id is the number of those before it.
  const Transcript& add(GenerationRequest request) {
    Transcript& transcript = transcripts_.emplace_back();
    scheduler_->add({transcripts_.size() - 1, std::move(request), [&transcript](const GenerationUpdate& update) {
                       for (const ScoredToken& scored : update.prompt_scores) {
                         transcript.top_scores += scored.top.size();
                         transcript.prompt.emplace_back(scored.token.id, float_bits(scored.token.logprob));
                       }
                       for (const ScoredToken& scored : update.tokens) {
                         transcript.top_scores += scored.top.size();
                         transcript.reply.emplace_back(scored.token.id, float_bits(scored.token.logprob));
                       }
                       if (update.finish) transcript.endings.push_back(*update.finish);
                       transcript.error += update.error;
                     }});
    return transcript;
  }

  void drain() {
    for (int turn = 0; !scheduler_->idle(); ++turn) {
      ASSERT_LT(turn, 20000) << "no progress";
      scheduler_->take_turn();
    }
    EXPECT_EQ(model_->cache().free_pages(), model_->limits().pages);
  }

  Transcript alone(const GenerationRequest& request) {
    const Transcript& transcript = add(request);
    drain();
    return transcript;
  }

  EditedCheckpoint checkpoint_{small_spec()};
  std::unique_ptr<Model> model_;
  std::unique_ptr<Scheduler> scheduler_;
  std::deque<Transcript> transcripts_;
};

}  // namespace sluice
