#pragma once

// The path that every generating API shares: submit the prompts, parse the replies, count the usage, and cancel. An API
// supplies only its jobs and a ReplyFormat.
//
// The engine's thread only queues token ids. Detokenizing, stop strings and JSON run when the server asks for the next
// part, so they take no time from a decode step. The engine may therefore run past a stop string; those tokens are
// dropped.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/endpoints.h"
#include "engine/generator.h"
#include "text/constraint/reply_check.h"
#include "text/json/json.h"
#include "text/parser/repetition.h"
#include "text/parser/reply_parser.h"

namespace sluice::api {

// Log-probabilities that are written all at once: those of a request's prompts, and those of its replies unless they
// are streamed. Each token has one, and one for each alternative.
inline constexpr int64_t kMaxScores = int64_t{1} << 21;

// One reply to generate.
struct Job {
  engine::GenerationRequest request;
  text::ReplyParser parser;
  text::ReplyCheck check;
  bool has_schemas = false;  // so `check` may be slow
  text::RepetitionDetector repetition;
  bool reports_progress = false;  // of its prefill, in a stream
  bool repeats_prompt = false;    // a further choice for the prompt of the job before, which usage counts once
  std::optional<NextTurn> next_turn;
};

struct Ending {
  bool out_of_tokens = false;
  bool out_of_window = false;  // that is why it ran out of tokens
  bool repeated = false;       // or it was stopped in a loop
  bool aborted = false;        // or by an admin route
  bool called_tools = false;
  bool compacted = false;  // a summary came in the reply's place
  std::optional<std::string> stop_string;
  std::optional<TokenId> stop_token;
};

// What a reply has gained. Unless it is streamed, that is all of it.
struct ReplyDelta {
  std::vector<engine::ScoredToken> prompt_scores;  // for prompt tokens 1, 2, ...; in the first delta only
  std::vector<engine::ScoredToken> tokens;         // a stop token is here, but has no text in the events
  std::vector<text::ReplyEvent> events;
  std::optional<Ending> ending;
  std::vector<uint16_t> routed_experts;  // as in GenerationUpdate
};

struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // of the prompt tokens; known from a job's first delta on
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;
};

// An API's way of writing replies.
class ReplyFormat {
 public:
  virtual ~ReplyFormat() = default;

  virtual std::string id() const { return {}; }  // by which the replies can be aborted
  virtual std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) = 0;

  virtual std::string_view stream_headers() const { return {}; }  // as in Answer

  // Puts a summary of the conversation before the reply, and returns a stream's events for it. `usage` is the
  // summary's own. The start of a stream is then asked for twice, and must be sent once.
  virtual std::string add_summary(const std::string& /*summary*/, const Usage& /*usage*/) { return {}; }

  // These return server-sent events. `usage` is that of all the jobs so far. The start is sent at once, while the jobs
  // may still be waiting, and a ping whenever the stream has been silent for a while.
  virtual std::string stream_start(const Usage& /*usage*/) { return {}; }
  virtual std::string stream_ping() { return ": ping\n\n"; }
  // An event that means nothing to a client, but for `fields`, which hold `prompt_progress`.
  virtual std::string stream_progress(const Json& fields, const Usage& usage) = 0;
  virtual std::string stream_delta(size_t job, const ReplyDelta& delta, const Usage& usage) = 0;
  virtual std::string stream_end(const Usage& usage) = 0;
  virtual std::string stream_error(const ApiError& error) = 0;
};

enum class Delivery { kWhole, kStreamed };

// Refuses jobs whose prompts together pass kMaxScores, naming `field`.
void check_prompt_scores(const std::vector<Job>& jobs, const std::string& field);

// Throws what Admission, the request's memory and Generator::submit() throw, and then leaves nothing running. If
// one job fails, the whole answer does.
std::unique_ptr<Answer> generate(const ApiRequest& request, std::vector<Job> jobs, std::shared_ptr<ReplyFormat> format,
                                 Delivery delivery);

}  // namespace sluice::api
