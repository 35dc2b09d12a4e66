#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/markers.h"
#include "text/scan.h"

namespace sluice {
namespace {

// White space before the first marker is dropped, so it is held back; but a reply of nothing else must still stream.
constexpr size_t kMaxSpaceBeforeMarker = 64;

// Where the first block of calls starts, or may yet turn out to. An opener that no tag follows is only being quoted.
size_t start_of_calls(std::string_view text, bool at_end) {
  for (size_t at = text.find(marker::kCallsOpen); at != std::string_view::npos;
       at = text.find(marker::kCallsOpen, at + 1)) {
    const std::string_view next = without_leading_space(text.substr(at + marker::kCallsOpen.size()));
    if (marker::kNamespace.starts_with(next.substr(0, marker::kNamespace.size()))) return at;
  }
  return text.size() - (at_end ? 0 : unfinished_marker_size(text, marker::kCallsOpen));
}

}  // namespace

ReplyParser::ReplyParser(const Tokenizer& tokenizer, State state, std::vector<std::string> stop_strings,
                         TextOptions options)
    : tokenizer_(&tokenizer),
      end_of_turn_(tokenizer.find(marker::kEndOfTurn)),
      state_(state),
      options_(std::move(options)),
      stops_(std::move(stop_strings), options_.keep_stop) {}

ReplyParser ReplyParser::for_chat(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                                  std::vector<std::string> stop_strings, ToolUse tools, TextOptions options) {
  // Only the last token tells: the instructions in every prompt quote both markers.
  const std::string_view last = prompt.empty() ? std::string_view() : tokenizer.bytes(prompt.back());
  State state = State::kUndecided;
  if (last == marker::kThinkOpen) state = State::kAfterOpener;
  if (last == marker::kThinkClose) state = State::kAfterCloser;
  ReplyParser parser(tokenizer, state, std::move(stop_strings), std::move(options));
  parser.calls_.emplace(std::move(tools.schemas));
  parser.calls_allowed_ = tools.allowed;
  return parser;
}

ReplyParser ReplyParser::for_completion(const Tokenizer& tokenizer, std::vector<std::string> stop_strings,
                                        TextOptions options) {
  return {tokenizer, State::kContent, std::move(stop_strings), std::move(options)};
}

bool ReplyParser::is_skipped(TokenId token) const {
  if (token == end_of_turn_) return true;
  // In the reasoning, calls wait in `pending_`.
  return options_.skip_special && tokenizer_->is_special(token) &&
         !(calls_ && (calls_->in_markup() || pending_.starts_with(marker::kNamespace)));
}

// Markers are matched as text, since the model sometimes spells them in ordinary tokens.
void ReplyParser::push(TokenId token, std::vector<ReplyEvent>& events) {
  if (stop_string() || is_skipped(token)) return;
  pending_ += tokenizer_->bytes(token);
  pending_sources_.resize(pending_.size(), position_++);
  advance(/*at_end=*/false, events);
}

void ReplyParser::finish(std::vector<ReplyEvent>& events) { advance(/*at_end=*/true, events); }

void ReplyParser::advance(bool at_end, std::vector<ReplyEvent>& events) {
  if (state_ != State::kReasoning && state_ != State::kContent) read_opening(at_end);
  if (state_ == State::kReasoning) read_reasoning(at_end, events);
  if (state_ == State::kContent) read_content(at_end, events);
}

void ReplyParser::read_opening(bool at_end) {
  const size_t space = std::min(pending_.find_first_not_of(kSpace), pending_.size());
  const std::string_view start = std::string_view(pending_).substr(space);
  const bool may_open = space <= kMaxSpaceBeforeMarker && state_ != State::kAfterCloser;
  const bool may_close = space <= kMaxSpaceBeforeMarker && state_ != State::kAfterOpener;
  const bool could_become_marker =
      (may_open && marker::kThinkOpen.starts_with(start)) || (may_close && marker::kThinkClose.starts_with(start));

  if (may_open && start.starts_with(marker::kThinkOpen)) {
    drop_pending(space + marker::kThinkOpen.size());
    state_ = State::kReasoning;
  } else if (may_close && start.starts_with(marker::kThinkClose)) {
    drop_pending(space + marker::kThinkClose.size());
    state_ = State::kContent;
  } else if (at_end || !could_become_marker) {
    state_ = state_ == State::kAfterOpener ? State::kReasoning : State::kContent;
  }
}

// A block of calls in the reasoning is a draft if the reasoning is closed after it, and real if it never is. So it is
// held back until one or the other is known.
void ReplyParser::read_reasoning(bool at_end, std::vector<ReplyEvent>& events) {
  const size_t closer = pending_.find(marker::kThinkClose, searched_);
  const bool closed = closer != std::string::npos;
  const size_t searched = pending_.size() - (at_end ? 0 : unfinished_marker_size(pending_, marker::kThinkClose));
  const size_t size = closed ? closer : std::min(searched, start_of_calls(pending_, at_end));
  searched_ = searched - size;

  for (const int position : std::span(pending_sources_).first(size)) {
    if (std::exchange(last_reasoning_position_, position) != position) ++reasoning_tokens_;
  }
  std::string text = characters_.push(std::string_view(pending_).substr(0, size));
  if (closed || at_end) text += characters_.finish();
  emit(ReplyEvent::Kind::kReasoning, std::move(text), events);

  drop_pending(closed ? size + marker::kThinkClose.size() : size);
  if (closed || at_end) state_ = State::kContent;
}

void ReplyParser::read_content(bool at_end, std::vector<ReplyEvent>& events) {
  std::string text = characters_.push(pending_);
  if (at_end) text += characters_.finish();
  drop_pending(pending_.size());

  std::vector<ReplyEvent> parsed;
  if (calls_) {
    calls_->push(text, parsed);
    if (at_end) calls_->finish(parsed);
  } else {
    emit(ReplyEvent::Kind::kContent, std::move(text), parsed);
  }
  for (ReplyEvent& event : parsed) pass_on(std::move(event), events);
  if (at_end) release_content(events);
}

void ReplyParser::pass_on(ReplyEvent event, std::vector<ReplyEvent>& events) {
  using Kind = ReplyEvent::Kind;
  if (stop_string()) return;
  if (event.kind == Kind::kContent) {
    emit(Kind::kContent, stops_.push(options_.stop_patterns.push(event.text, options_.keep_stop)), events);
  } else if (calls_allowed_) {
    if (event.kind == Kind::kCallStart) release_content(events);
    if (stop_string()) return;
    if (event.kind == Kind::kCallEnd) called_tools_ = true;
    emit(event.kind, std::move(event.text), events);
  }
}

void ReplyParser::release_content(std::vector<ReplyEvent>& events) {
  emit(ReplyEvent::Kind::kContent, stops_.push(options_.stop_patterns.finish()), events);
  emit(ReplyEvent::Kind::kContent, stops_.finish(), events);
}

void ReplyParser::drop_pending(size_t count) {
  pending_.erase(0, count);
  pending_sources_.erase(pending_sources_.begin(), pending_sources_.begin() + static_cast<std::ptrdiff_t>(count));
}

}  // namespace sluice
