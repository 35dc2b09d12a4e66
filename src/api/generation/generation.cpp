#include "api/generation/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "api/generation/admission.h"
#include "api/generation/prefill_watch.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

// Bounds the JSON that is made at a time when a client has fallen behind.
constexpr size_t kUpdatesPerTake = 64;

// Charged to the request's memory. A score is held as text, in the answer and again in the response.
constexpr uint64_t kBytesPerScore = 256;
constexpr uint64_t kBytesPerMaskedToken = 32;
constexpr uint64_t kBytesPerPick = 8;
constexpr uint64_t kBytesPerReply = 4096;
constexpr uint64_t kBytesPerSegment = 128;
constexpr uint64_t kPromptTokensPerReplyByte = 4;  // the engine names each prompt block again for each reply

int64_t prompt_scores_of(const engine::GenerationRequest& request) {
  return request.prompt_logprobs ? std::ssize(request.prompt) * (*request.prompt_logprobs + 1) : 0;
}

uint64_t bytes_held_for(const Job& job) {
  const uint64_t tokens = job.request.prompt.size();
  return kBytesPerReply + tokens / kPromptTokensPerReplyByte + (job.repeats_prompt ? 0 : tokens * sizeof(TokenId)) +
         job.request.media.size() * kBytesPerSegment + prompt_scores_of(job.request) * kBytesPerScore;
}

struct QueuedUpdate {
  size_t job = 0;
  engine::GenerationUpdate update;
  Metrics::Clock::time_point posted = Metrics::Clock::now();
};

// Carries updates from the engine's thread. Listeners share it, because they outlive a cancelled answer.
class UpdateQueue {
 public:
  explicit UpdateQueue(Wake wake) : wake_(std::move(wake)) {}

  void post(QueuedUpdate queued) {
    const std::lock_guard lock(mutex_);
    if (!wake_) return;
    queue_.push_back(std::move(queued));
    if (queue_.size() == 1) wake_();
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    if (wake_) wake_();
  }

  std::deque<QueuedUpdate> take() {
    const std::lock_guard lock(mutex_);
    std::deque<QueuedUpdate> taken;
    while (!queue_.empty() && taken.size() < kUpdatesPerTake) {
      taken.push_back(std::move(queue_.front()));
      queue_.pop_front();
    }
    if (!queue_.empty()) wake_();
    return taken;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    wake_ = nullptr;
    queue_.clear();
  }

 private:
  std::mutex mutex_;
  Wake wake_;
  std::deque<QueuedUpdate> queue_;
};

// One job in flight.
struct Reply {
  RequestId id = 0;
  text::ReplyParser parser;
  text::ReplyCheck check;
  bool has_schemas = false;
  text::RepetitionDetector repetition;
  bool may_fill_window = false;
  SharedList<TokenId> stop_tokens;
  bool repeats_prompt = false;
  Metrics::Timeline timeline;
  std::optional<NextTurn> next_turn;
  std::optional<TokenId> stop_token;  // the one that ended the reply
  bool finished = false;              // its last token has been parsed
  bool aborted = false;
  bool ended = false;

  // By what it has written, of which the engine knows nothing.
  bool is_stopped() const { return parser.stop_string() || repetition.found(); }
};

Json progress_fields(const PromptProgress& progress) {
  return {{"prompt_progress",
           {{"total", progress.total},
            {"cache", progress.cache},
            {"processed", progress.processed},
            {"time_ms", progress.time_ms},
            {"remaining_ms", progress.remaining_ms ? Json(*progress.remaining_ms) : Json()}}}};
}

std::shared_ptr<PrefillWatch> watch_prefill(const std::vector<Job>& jobs) {
  std::vector<int> counted_tokens;
  counted_tokens.reserve(jobs.size());
  for (const Job& job : jobs) counted_tokens.push_back(job.repeats_prompt ? 0 : std::ssize(job.request.prompt));
  return std::make_shared<PrefillWatch>(counted_tokens);
}

class GeneratedAnswer final : public Answer {
 public:
  GeneratedAnswer(const ApiRequest& request, const std::vector<Job>& jobs, std::shared_ptr<ReplyFormat> format,
                  Delivery delivery)
      : model_(request.model),
        admission_(request, static_cast<int>(jobs.size())),
        memory_(request.memory),
        arrived_(request.arrived),
        format_(std::move(format)),
        delivery_(delivery),
        updates_(std::make_shared<UpdateQueue>(request.wake)),
        prefill_(watch_prefill(jobs)) {}
  ~GeneratedAnswer() override { cancel(Metrics::Outcome::kAbort); }
  GeneratedAnswer(const GeneratedAnswer&) = delete;
  GeneratedAnswer& operator=(const GeneratedAnswer&) = delete;

  void start(std::vector<Job> jobs) {
    for (const Job& job : jobs) memory_->keep(bytes_held_for(job));
    if (const std::optional<int> top = jobs.front().request.logprobs; top && !streamed()) scores_per_token_ = *top + 1;
    reports_progress_ = streamed() && jobs.front().reports_progress;
    deltas_.resize(jobs.size());
    replies_.reserve(jobs.size());
    for (Job& job : jobs) submit(std::move(job));
  }

  bool streamed() const override { return delivery_ == Delivery::kStreamed; }
  std::string_view stream_headers() const override { return format_->stream_headers(); }

  AnswerPart take() override {
    std::string events;
    try {
      if (streamed() && !std::exchange(started_, true)) events = format_->stream_start(usage_);
      if (const std::optional<size_t> job = std::exchange(unchecked_job_, {})) {
        events += release(*job);
      } else {
        taken_ = updates_->take();
        if (const std::optional<PromptProgress> progress = reports_progress_ ? prefill_->take() : std::nullopt) {
          events += format_->stream_progress(progress_fields(*progress), usage_);
        }
      }
      while (!taken_.empty()) {
        QueuedUpdate queued = std::move(taken_.front());
        taken_.pop_front();
        Reply& reply = replies_[queued.job];
        if (reply.ended) continue;  // the engine ran on past a stop string
        absorb(std::move(queued.update), queued.posted, reply, deltas_[queued.job]);
        if (completes_checked_value(reply, deltas_[queued.job])) {
          unchecked_job_ = queued.job;
          return {.bytes = std::move(events), .slow_part_follows = true};
        }
        events += release(queued.job);
      }
      if (admission_.places() > 0) return {.bytes = std::move(events)};
      return {.bytes = streamed() ? events + format_->stream_end(usage_) : format_->body(deltas_, usage_),
              .last = true};
    } catch (const std::exception& error) {
      AnswerPart part = fail(to_api_error(error));
      part.bytes.insert(0, events);
      return part;
    }
  }

  std::string ping() override { return format_->stream_ping(); }

  AnswerPart fail(const ApiError& error) override {
    cancel(error.status() == 503 ? Metrics::Outcome::kAbort : Metrics::Outcome::kError);
    failure_ = error_summary(error);
    if (streamed()) return {.bytes = format_->stream_error(error), .last = true};
    return {.last = true, .error = error};
  }

  std::string summary() const override {
    std::string text = fmt::format("{} prompt and {} reply tokens", usage_.prompt_tokens, usage_.completion_tokens);
    if (usage_.cached_tokens > 0) text += fmt::format(", {} cached", usage_.cached_tokens);
    if (const std::optional<double> first = first_token_seconds())
      text += fmt::format(", first after {:.3f} s", *first);
    return failure_ ? text + ", failed: " + *failure_ : text;
  }

  LogFields log_fields() const override {
    LogFields fields = {{"prompt_tokens", usage_.prompt_tokens},
                        {"cached_tokens", usage_.cached_tokens},
                        {"completion_tokens", usage_.completion_tokens}};
    if (const std::optional<double> first = first_token_seconds()) fields.push_back({"first_token_seconds", *first});
    if (failure_) fields.push_back({"error", *failure_});
    return fields;
  }

 private:
  std::optional<double> first_token_seconds() const {
    const auto& first = replies_.front().timeline.first_update;
    return first ? std::optional(std::chrono::duration<double>(*first - arrived_).count()) : std::nullopt;
  }

  void submit(Job job) {
    Reply reply{.parser = std::move(job.parser),
                .check = std::move(job.check),
                .has_schemas = job.has_schemas,
                .repetition = std::move(job.repetition),
                .may_fill_window = std::ssize(job.request.prompt) + job.request.max_tokens >= model_.generator.window(),
                .stop_tokens = job.request.stop_tokens,
                .repeats_prompt = job.repeats_prompt,
                .timeline = {.arrived = arrived_,
                             .submitted = Metrics::Clock::now(),
                             .prompt_tokens = std::ssize(job.request.prompt)},
                .next_turn = std::move(job.next_turn)};
    if (!reply.repeats_prompt) usage_.prompt_tokens += reply.timeline.prompt_tokens;
    job.request.label = format_->id();
    job.request.priority = admission_.priority_for(job.request.priority);
    job.request.on_prefill = [prefill = prefill_, updates = reports_progress_ ? updates_ : nullptr,
                              index = replies_.size()](engine::PrefillProgress progress) {
      if (prefill->note(index, progress, PrefillWatch::Clock::now()) && updates) updates->wake();
    };
    reply.id = model_.generator.submit(std::move(job.request),
                                       [updates = updates_, index = replies_.size()](engine::GenerationUpdate update) {
                                         updates->post({index, std::move(update)});
                                       });
    replies_.push_back(std::move(reply));
  }

  void absorb(engine::GenerationUpdate update, Metrics::Clock::time_point when, Reply& reply, ReplyDelta& delta) {
    if (!reply.repeats_prompt) usage_.cached_tokens += update.cached_tokens;
    const bool counts_prompt = !reply.timeline.first_update && !reply.repeats_prompt;
    if (!reply.timeline.first_update) reply.timeline.scheduled = prefill_->job(&reply - replies_.data()).began;
    const int64_t tokens_before = usage_.completion_tokens;
    if (!update.prompt_scores.empty()) delta.prompt_scores = std::move(update.prompt_scores);
    if (!update.routed_experts.empty()) memory_->keep(update.routed_experts.size() * kBytesPerPick);
    std::ranges::copy(update.routed_experts, std::back_inserter(delta.routed_experts));
    const int reasoning_before = reply.parser.reasoning_tokens();

    // Tokens past a stop string are dropped, so a reply does not depend on how soon the engine heard of the stop.
    for (engine::ScoredToken& scored : update.tokens) {
      if (reply.is_stopped()) break;
      const TokenId token = scored.token.id;
      if (std::ranges::find(reply.stop_tokens, token) != reply.stop_tokens.end()) {
        reply.stop_token = token;
      } else {
        reply.parser.push(token, delta.events);
        reply.repetition.push(token);
      }
      if (!scored.sampling_mask.empty() && !streamed())
        memory_->keep(scored.sampling_mask.size() * kBytesPerMaskedToken);
      delta.tokens.push_back(std::move(scored));
      ++usage_.completion_tokens;
    }
    hold_scores(usage_.completion_tokens - tokens_before);

    if (!reply.is_stopped()) {
      if (update.finish == engine::FinishReason::kError) throw ApiError(500, update.error, "generation_failed");
      if (update.finish == engine::FinishReason::kCancelled)
        throw ApiError(503, "the engine has stopped", "shutting_down");
    }
    model_.metrics.count_update(reply.timeline, when, usage_.completion_tokens - tokens_before);
    admission_.count_tokens(counts_prompt ? reply.timeline.prompt_tokens : 0, counts_prompt ? update.cached_tokens : 0,
                            usage_.completion_tokens - tokens_before);
    reply.aborted = update.finish == engine::FinishReason::kAborted && !reply.is_stopped();
    reply.finished = update.finish || reply.is_stopped();
    if (reply.finished) reply.parser.finish(delta.events);
    if (reply.is_stopped()) model_.generator.cancel(reply.id);
    usage_.reasoning_tokens += reply.parser.reasoning_tokens() - reasoning_before;
  }

  bool completes_checked_value(const Reply& reply, const ReplyDelta& delta) const {
    if (!reply.has_schemas) return false;
    return reply.finished || (streamed() && std::ranges::count(delta.events, text::ReplyEvent::Kind::kCallEnd,
                                                               &text::ReplyEvent::kind) > 0);
  }

  // Checks what a reply has gained, and gives a stream's events for it. Otherwise the delta grows until the end.
  std::string release(size_t job) {
    Reply& reply = replies_[job];
    ReplyDelta& delta = deltas_[job];
    if (!streamed() && !reply.finished) return {};
    reply.check.add(delta.events);
    if (reply.finished) end(reply, delta);
    if (reply.next_turn) reply.next_turn->add(delta.events);
    if (reply.next_turn && reply.ended) model_.turn_preparer.post(std::move(*reply.next_turn));
    return streamed() ? format_->stream_delta(job, std::exchange(delta, {}), usage_) : "";
  }

  // Reserves memory for scores as they come, since most requests allow far more tokens than they get.
  void hold_scores(int64_t new_tokens) {
    if (usage_.completion_tokens * scores_per_token_ > kMaxScores) {
      throw InvalidInput("logprobs",
                         fmt::format("logprobs gives over {} scores, the most for an answer that is not "
                                     "streamed; use stream, or ask for fewer alternatives, choices or tokens",
                                     kMaxScores));
    }
    if (scores_per_token_ > 0) memory_->keep(new_tokens * scores_per_token_ * kBytesPerScore);
  }

  void end(Reply& reply, ReplyDelta& delta) {
    const std::optional<std::string>& stop_string = reply.parser.stop_string();
    const bool out_of_tokens = !stop_string && !reply.stop_token;
    if (!out_of_tokens) reply.check.finish();
    delta.ending = {
        .out_of_tokens = out_of_tokens,
        .out_of_window = out_of_tokens && reply.may_fill_window && !reply.repetition.found() && !reply.aborted,
        .repeated = out_of_tokens && reply.repetition.found(),
        .aborted = reply.aborted,
        .called_tools = reply.parser.called_tools(),
        .stop_string = stop_string,
        .stop_token = reply.stop_token};
    const Metrics::Outcome outcome = out_of_tokens ? Metrics::Outcome::kLength : Metrics::Outcome::kStop;
    model_.metrics.count_end(reply.timeline, reply.aborted ? Metrics::Outcome::kAbort : outcome);
    reply.ended = true;
    admission_.give_back(1);
    longest_reply_ = std::max(longest_reply_, reply.timeline.reply_tokens);
    if (admission_.places() == 0) model_.metrics.count_longest_reply(longest_reply_);
  }

  void cancel(Metrics::Outcome outcome) {
    updates_->close();
    admission_.give_back(admission_.places());
    for (Reply& reply : replies_) {
      if (std::exchange(reply.ended, true)) continue;
      model_.metrics.count_end(reply.timeline, outcome);
      if (!reply.timeline.first_update) {
        const engine::PrefillProgress read = prefill_->job(&reply - replies_.data()).progress;
        admission_.count_tokens(read.processed, read.cached, 0);
      }
      model_.generator.cancel(reply.id);
    }
  }

  const ServedModel& model_;
  Admission admission_;  // has a place for each reply that has not ended
  std::shared_ptr<RequestMemory::Reservation> memory_;
  Metrics::Clock::time_point arrived_;
  std::shared_ptr<ReplyFormat> format_;
  Delivery delivery_;
  std::shared_ptr<UpdateQueue> updates_;
  std::shared_ptr<PrefillWatch> prefill_;
  std::deque<QueuedUpdate> taken_;       // from `updates_`, and not yet absorbed
  std::optional<size_t> unchecked_job_;  // its delta waits for the slow part
  std::vector<Reply> replies_;
  std::vector<ReplyDelta> deltas_;  // what has not been written, for each reply
  int scores_per_token_ = 0;        // held until the end, in an answer that is not streamed
  int64_t longest_reply_ = 0;
  bool reports_progress_ = false;
  bool started_ = false;
  Usage usage_;
  std::optional<std::string> failure_;
};

}  // namespace

void check_prompt_scores(const std::vector<Job>& jobs, const std::string& field) {
  int64_t scores = 0;
  for (const Job& job : jobs) scores += prompt_scores_of(job.request);
  if (scores > kMaxScores) {
    throw InvalidInput(
        field, fmt::format("{} asks for {} scores of prompt tokens, and the limit is {}", field, scores, kMaxScores));
  }
}

std::unique_ptr<Answer> generate(const ApiRequest& request, std::vector<Job> jobs, std::shared_ptr<ReplyFormat> format,
                                 Delivery delivery) {
  auto answer = std::make_unique<GeneratedAnswer>(request, jobs, std::move(format), delivery);
  answer->start(std::move(jobs));
  return answer;
}

}  // namespace sluice::api
