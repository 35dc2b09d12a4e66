#include "api/generation/compaction.h"

#include <algorithm>
#include <utility>

#include "api/errors.h"
#include "base/strings.h"

namespace sluice::api {
namespace {

constexpr std::string_view kSummaryRequest =
    "The conversation so far is about to be removed to save room, and you will go on from a summary alone. Write that "
    "summary now, and nothing else. Give the user's goals and constraints, what has been done and learned, the exact "
    "names of the files, commands and values that still matter, and what remains to do next. Quote any request that "
    "you have not answered yet.";

// The reply is sure of only an eighth of the window, and reasoning must leave room for the summary.
constexpr int kWindowsPerThinkingBudget = 32;

// Gives the bare summary as its body.
class SummaryFormat final : public ReplyFormat {
 public:
  std::string body(const std::vector<ReplyDelta>& replies, const Usage& usage) override {
    ReplyBlocks blocks;
    blocks.push(replies.front().events, true);
    used = usage;
    return summary_in(blocks.closed(), replies.front().ending.value_or(Ending()).out_of_tokens);
  }
  std::string stream_progress(const Json& /*fields*/, const Usage& /*usage*/) override { return {}; }
  std::string stream_delta(size_t /*job*/, const ReplyDelta& /*delta*/, const Usage& /*usage*/) override { return {}; }
  std::string stream_end(const Usage& /*usage*/) override { return {}; }
  std::string stream_error(const ApiError& /*error*/) override { return {}; }

  Usage used;
};

// A request that outlives its parsing.
struct KeptRequest {
  KeptRequest(const ApiRequest& original, Compaction rule)
      : body(original.body), request(original), compaction(std::move(rule)) {
    request.body = body;
  }

  std::string body;
  ApiRequest request;
  Compaction compaction;
};

class CompactingAnswer final : public Answer {
 public:
  CompactingAnswer(std::shared_ptr<const KeptRequest> kept, std::shared_ptr<ReplyFormat> format, Delivery delivery)
      : kept_(std::move(kept)), format_(std::move(format)), delivery_(delivery) {
    std::vector<Job> jobs = kept_->compaction.read_again(kept_->request, std::nullopt).prepare();
    jobs.front().next_turn.reset();  // no client will send it
    summarizing_ = generate(kept_->request, std::move(jobs), summary_format_, Delivery::kWhole);
  }

  bool streamed() const override { return delivery_ == Delivery::kStreamed; }
  std::string_view stream_headers() const override { return format_->stream_headers(); }
  std::string ping() override { return format_->stream_ping(); }

  AnswerPart take() override {
    if (replying_) return replying_->take();
    std::string events = streamed() && !std::exchange(started_, true) ? format_->stream_start({}) : "";
    AnswerPart part = summary_ ? go_on(*summary_, events) : take_summary();
    part.bytes.insert(0, events);
    return part;
  }

  AnswerPart fail(const ApiError& error) override {
    if (replying_) return replying_->fail(error);
    AnswerPart part = summarizing_->fail(error);
    return streamed() ? AnswerPart{.bytes = format_->stream_error(error), .last = true} : part;
  }

  std::string summary() const override {
    return "a summary with " + summarizing_->summary() + (replying_ ? "; then " + replying_->summary() : "");
  }
  LogFields log_fields() const override { return (replying_ ? replying_ : summarizing_)->log_fields(); }

 private:
  AnswerPart take_summary() {
    AnswerPart part = summarizing_->take();
    if (part.error) return fail(*part.error);
    if (!part.last) return part;
    summary_ = std::move(part.bytes);
    return {.slow_part_follows = true};  // reading the request again takes time that follows its size
  }

  AnswerPart go_on(const std::string& summary, std::string& events) try {
    const std::string added = format_->add_summary(summary, summary_format_->used);
    if (streamed()) events += added;
    if (kept_->compaction.pauses) {
      const ReplyDelta end{.ending = Ending{.compacted = true}};
      if (!streamed()) return {.bytes = format_->body({end}, {}), .last = true};
      events += format_->stream_delta(0, end, {});
      return {.bytes = format_->stream_end({}), .last = true};
    }
    const ApiRequest& request = kept_->request;
    replying_ = generate(request, kept_->compaction.read_again(request, summary).prepare(), format_, delivery_);
    request.memory->settle();
    return {};
  } catch (const std::exception& error) {
    return fail(to_api_error(error));
  }

  std::shared_ptr<const KeptRequest> kept_;
  std::shared_ptr<ReplyFormat> format_;
  Delivery delivery_;
  std::shared_ptr<SummaryFormat> summary_format_ = std::make_shared<SummaryFormat>();
  std::unique_ptr<Answer> summarizing_;
  std::optional<std::string> summary_;
  std::unique_ptr<Answer> replying_;
  bool started_ = false;
};

// Nothing if the prompt has over `most_tokens`.
std::optional<std::vector<Job>> jobs_within(const ParsedJobs& parsed, int64_t most_tokens) try {
  std::vector<Job> jobs = parsed.prepare();
  return std::ssize(jobs.front().request.prompt) > most_tokens ? std::nullopt : std::optional(std::move(jobs));
} catch (const ContextOverflow&) {
  return std::nullopt;
}

}  // namespace

void ask_for_summary(text::Conversation& conversation, ReplyOptions& options, int window,
                     std::string_view instructions) {
  conversation.messages.push_back(
      {.role = text::Role::kUser, .content = {{std::string(is_blank(instructions) ? kSummaryRequest : instructions)}}});
  conversation.continue_final_message = false;
  conversation.add_generation_prompt = true;
  options.rules = {.tool_choice = text::ToolChoice::kNone, .thinking_budget = window / kWindowsPerThinkingBudget};
  options.stop_strings.clear();
}

std::string summary_in(std::span<const ReplyBlock> blocks, bool cut_off) {
  std::string summary;
  for (const ReplyBlock& block : blocks) {
    if (block.kind == ReplyBlock::Kind::kText) summary += block.text;
  }
  if (cut_off || is_blank(summary)) {
    throw ApiError(500, "the model did not finish its summary of the conversation; try again", "compaction_failed");
  }
  return summary;
}

ParsedRequest generate_compacting(const ApiRequest& request, ParsedJobs parsed, Compaction compaction,
                                  std::shared_ptr<ReplyFormat> format, Delivery delivery) {
  request.memory->keep(request.body.size());
  const int window = request.model.generator.window();
  const int64_t most_tokens = std::min<int64_t>(compaction.trigger_tokens, window - window / kWindowsPerReplyRoom);
  const Preparation needs = parsed.needs;
  return {needs,
          [kept = std::make_shared<const KeptRequest>(request, std::move(compaction)), parsed = std::move(parsed),
           most_tokens, format = std::move(format), delivery]() -> std::unique_ptr<Answer> {
            std::optional<std::vector<Job>> jobs = jobs_within(parsed, most_tokens);
            if (jobs) return generate(kept->request, std::move(*jobs), format, delivery);
            return std::make_unique<CompactingAnswer>(kept, format, delivery);
          }};
}

}  // namespace sluice::api
