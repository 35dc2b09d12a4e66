#include "api/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

namespace sluice {
namespace {

// Bounds the JSON that is made at a time when a client has fallen behind.
constexpr size_t kUpdatesPerTake = 64;

struct Letter {
  size_t job = 0;
  GenerationUpdate update;
};

// Carries updates from the engine's thread. Listeners share it, because they outlive a cancelled answer.
class Mailbox {
 public:
  explicit Mailbox(Wake wake) : wake_(std::move(wake)) {}

  void post(Letter letter) {
    const std::lock_guard lock(mutex_);
    if (!wake_) return;
    letters_.push_back(std::move(letter));
    if (letters_.size() == 1) wake_();
  }

  std::vector<Letter> take() {
    const std::lock_guard lock(mutex_);
    std::vector<Letter> taken;
    while (!letters_.empty() && taken.size() < kUpdatesPerTake) {
      taken.push_back(std::move(letters_.front()));
      letters_.pop_front();
    }
    if (!letters_.empty()) wake_();
    return taken;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    wake_ = nullptr;
    letters_.clear();
  }

 private:
  std::mutex mutex_;
  Wake wake_;
  std::deque<Letter> letters_;
};

// One job in flight.
struct Reply {
  RequestId id = 0;
  ReplyParser parser;
  std::vector<TokenId> stop_tokens;
  std::optional<TokenId> stop_token;  // the one that came
  bool ended = false;
};

class GeneratedAnswer final : public Answer {
 public:
  GeneratedAnswer(Generator& generator, std::unique_ptr<ReplyFormat> format, Delivery delivery, Wake wake)
      : generator_(generator),
        format_(std::move(format)),
        delivery_(delivery),
        mailbox_(std::make_shared<Mailbox>(std::move(wake))) {}
  ~GeneratedAnswer() override { cancel(); }
  GeneratedAnswer(const GeneratedAnswer&) = delete;
  GeneratedAnswer& operator=(const GeneratedAnswer&) = delete;

  void submit(Job job) {
    usage_.prompt_tokens += std::ssize(job.request.prompt);
    Reply reply{.parser = std::move(job.parser), .stop_tokens = job.request.stop_tokens};
    reply.id = generator_.submit(std::move(job.request),
                                 [mailbox = mailbox_, index = replies_.size()](GenerationUpdate update) {
                                   mailbox->post({index, std::move(update)});
                                 });
    replies_.push_back(std::move(reply));
    deltas_.emplace_back();
    ++running_;
  }

  bool streamed() const override { return delivery_ == Delivery::kStreamed; }

  AnswerPart take() override {
    std::string events;
    try {
      for (Letter& letter : mailbox_->take()) {
        if (replies_[letter.job].ended) continue;  // the engine ran on past a stop string
        absorb(std::move(letter.update), replies_[letter.job], deltas_[letter.job]);
        if (streamed()) events += format_->stream_delta(letter.job, std::exchange(deltas_[letter.job], {}), usage_);
      }
      if (running_ > 0) return {.bytes = std::move(events)};
      return {.bytes = streamed() ? events + format_->stream_end(usage_) : format_->body(deltas_, usage_),
              .last = true};
    } catch (const std::exception& error) {
      AnswerPart part = fail(to_api_error(error));
      part.bytes.insert(0, events);
      return part;
    }
  }

  AnswerPart fail(const ApiError& error) override {
    cancel();
    failure_ = ", failed: " + error_summary(error);
    return {
        .bytes = streamed() ? format_->stream_error(error) : error_body(error), .last = true, .status = error.status()};
  }

  std::string summary() const override {
    return fmt::format("{} prompt and {} reply tokens{}", usage_.prompt_tokens, usage_.completion_tokens, failure_);
  }

 private:
  void absorb(GenerationUpdate update, Reply& reply, ReplyDelta& delta) {
    if (!update.prompt_scores.empty()) delta.prompt_scores = std::move(update.prompt_scores);
    const int reasoning_before = reply.parser.reasoning_tokens();

    // Tokens past a stop string are dropped, so a reply does not depend on how soon the engine heard of the stop.
    for (ScoredToken& scored : update.tokens) {
      if (reply.parser.stop_string()) break;
      const TokenId token = scored.token.id;
      if (std::ranges::find(reply.stop_tokens, token) != reply.stop_tokens.end()) {
        reply.stop_token = token;
      } else {
        reply.parser.push(token, delta.events);
      }
      delta.tokens.push_back(std::move(scored));
      ++usage_.completion_tokens;
    }

    if (!reply.parser.stop_string()) {
      if (update.finish == FinishReason::kError) throw ApiError(500, update.error, "generation_failed");
      if (update.finish == FinishReason::kCancelled) throw ApiError(503, "the engine has stopped", "shutting_down");
    }
    if (update.finish || reply.parser.stop_string()) end(reply, delta);
    usage_.reasoning_tokens += reply.parser.reasoning_tokens() - reasoning_before;
  }

  void end(Reply& reply, ReplyDelta& delta) {
    reply.parser.finish(delta.events);
    const std::optional<std::string>& stop_string = reply.parser.stop_string();
    if (stop_string) generator_.cancel(reply.id);
    delta.ending = {.out_of_tokens = !stop_string && !reply.stop_token,
                    .called_tools = reply.parser.called_tools(),
                    .stop_string = stop_string,
                    .stop_token = reply.stop_token};
    reply.ended = true;
    --running_;
  }

  void cancel() {
    mailbox_->close();
    for (Reply& reply : replies_) {
      if (!std::exchange(reply.ended, true)) generator_.cancel(reply.id);
    }
  }

  Generator& generator_;
  std::unique_ptr<ReplyFormat> format_;
  Delivery delivery_;
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<Reply> replies_;
  std::vector<ReplyDelta> deltas_;  // what has not been written, for each reply
  size_t running_ = 0;
  Usage usage_;
  std::string failure_;
};

}  // namespace

std::unique_ptr<Answer> generate(Generator& generator, std::vector<Job> jobs, std::unique_ptr<ReplyFormat> format,
                                 Delivery delivery, Wake wake) {
  auto answer = std::make_unique<GeneratedAnswer>(generator, std::move(format), delivery, std::move(wake));
  for (Job& job : jobs) answer->submit(std::move(job));
  return answer;
}

}  // namespace sluice
