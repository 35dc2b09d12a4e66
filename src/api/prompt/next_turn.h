#pragma once

// An agent's next request will be this conversation with the reply added. The pages that made the reply cannot be
// reused, so the engine is given that prompt's start to prefill while it has nothing else to do.

#include <span>
#include <string>

#include "api/prompt/media_prompt.h"
#include "api/request/memory.h"
#include "base/task_queue.h"
#include "engine/generator.h"
#include "text/parser/reply_event.h"
#include "text/template/chat_template.h"

namespace sluice::api {

// A conversation, gaining its reply as a client would send it back.
class NextTurn {
 public:
  // It holds its request's `memory`, and needs `peak_bytes` of it again to be encoded.
  NextTurn(text::Conversation conversation, std::vector<media::MediaItem> media, std::string cache_salt,
           std::shared_ptr<RequestMemory::Reservation> memory, uint64_t peak_bytes);

  void add(std::span<const text::ReplyEvent> events);
  // Up to the end of the reply. Throws ApiError if there is no memory for that.
  MediaPrompt encode(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer,
                     const VisionInput& vision) &&;
  const std::string& cache_salt() const { return cache_salt_; }

  std::shared_ptr<const engine::Adapter> adapter;  // or null

 private:
  std::shared_ptr<RequestMemory::Reservation> memory_;  // first, so that it is given back last
  uint64_t peak_bytes_;
  text::Conversation conversation_;
  std::vector<media::MediaItem> media_;  // decoded
  std::string cache_salt_;
  std::string called_tool_;
};

// Encodes finished turns on a thread of its own, since a long one would hold up other streams, and hands them over.
class TurnPreparer {
 public:
  TurnPreparer(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer, engine::Generator& generator);

  // Any thread may call this. If turns come faster than they are encoded, the oldest are dropped.
  void post(NextTurn turn);

 private:
  void prepare(NextTurn& turn);

  const text::ChatTemplate& chat_template_;
  const text::Tokenizer& tokenizer_;
  engine::Generator& generator_;
  TaskQueue queue_;  // last, so that its thread is joined first
};

}  // namespace sluice::api
