#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/generator.h"
#include "ops/sample.h"

namespace sluice {

// A request's tokens so far, and its side of the conversation with its listener.
class Sequence {
 public:
  Sequence(RequestId id, GenerationRequest request, Generator::Listener listener);

  RequestId id() const { return id_; }
  std::span<const TokenId> tokens() const { return request_.prompt; }  // the prompt, then the reply
  int size() const { return static_cast<int>(request_.prompt.size()); }
  int prompt_size() const { return prompt_size_; }
  bool finished() const { return finished_; }

  // Whether the prompt row at `position` has a result that has not been taken yet.
  bool wants_prompt_row(int position) const;
  // What to ask of the row at `position`: the score of the next prompt token, or a draw.
  SampleRequest request_for(int position) const;
  // Takes the result of that request.
  void accept(int position, const SampleResult& result);
  // Ends a request that wanted no reply.
  void prompt_done();
  // Does nothing the second time.
  void finish(FinishReason reason, std::string error = {});

 private:
  RequestId id_;
  GenerationRequest request_;  // its prompt grows by the reply
  Generator::Listener listener_;
  int prompt_size_;
  int scored_rows_ = 0;
  GenerationUpdate pending_;
  bool finished_ = false;
};

}  // namespace sluice
