#include "text/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/markers.h"

namespace sluice {
namespace {

// White space before the first marker is dropped, so it is held back; but a reply of nothing else must still stream.
constexpr size_t kMaxSpaceBeforeMarker = 64;

void emit(ReplyEvent::Kind kind, std::string text, std::vector<ReplyEvent>& events) {
  if (text.empty()) return;
  if (!events.empty() && events.back().kind == kind) {
    events.back().text += text;
  } else {
    events.push_back({kind, std::move(text)});
  }
}

// The length of the longest end of `text` that more bytes could turn into `marker`.
size_t unfinished_marker_size(std::string_view text, std::string_view marker) {
  size_t size = std::min(text.size(), marker.size() - 1);
  while (!text.ends_with(marker.substr(0, size))) --size;
  return size;
}

}  // namespace

ReplyParser::ReplyParser(const Tokenizer& tokenizer, State state, std::vector<std::string> stop_strings)
    : tokenizer_(&tokenizer),
      end_of_turn_(tokenizer.find(marker::kEndOfTurn)),
      state_(state),
      stops_(std::move(stop_strings)) {}

ReplyParser ReplyParser::for_chat(const Tokenizer& tokenizer, std::span<const TokenId> prompt,
                                  std::vector<std::string> stop_strings) {
  // Only the last token tells: the instructions in every prompt quote both markers.
  const std::string_view last = prompt.empty() ? std::string_view() : tokenizer.bytes(prompt.back());
  State state = State::kUndecided;
  if (last == marker::kThinkOpen) state = State::kAfterOpener;
  if (last == marker::kThinkClose) state = State::kAfterCloser;
  return {tokenizer, state, std::move(stop_strings)};
}

ReplyParser ReplyParser::for_completion(const Tokenizer& tokenizer, std::vector<std::string> stop_strings) {
  return {tokenizer, State::kContent, std::move(stop_strings)};
}

// Markers are matched as text, since the model sometimes spells them in ordinary tokens.
void ReplyParser::push(TokenId token, std::vector<ReplyEvent>& events) {
  if (stop_string() || token == end_of_turn_) return;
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
  const size_t space = std::min(pending_.find_first_not_of(" \t\r\n"), pending_.size());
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

void ReplyParser::read_reasoning(bool at_end, std::vector<ReplyEvent>& events) {
  const size_t closer = pending_.find(marker::kThinkClose);
  const bool closed = closer != std::string::npos;
  size_t size = closed ? closer : pending_.size();
  if (!closed && !at_end) size -= unfinished_marker_size(pending_, marker::kThinkClose);

  for (const int position : std::span(pending_sources_).first(size)) {
    if (std::exchange(last_reasoning_position_, position) != position) ++reasoning_tokens_;
  }
  std::string text = characters_.push(std::string_view(pending_).substr(0, size));
  if (closed || at_end) text += characters_.finish();
  emit(ReplyEvent::Kind::kReasoning, std::move(text), events);

  drop_pending(closed ? size + marker::kThinkClose.size() : size);
  if (closed) state_ = State::kContent;
}

void ReplyParser::read_content(bool at_end, std::vector<ReplyEvent>& events) {
  std::string text = stops_.push(characters_.push(pending_));
  if (at_end) {
    text += stops_.push(characters_.finish());
    text += stops_.finish();
  }
  emit(ReplyEvent::Kind::kContent, std::move(text), events);
  drop_pending(pending_.size());
}

void ReplyParser::drop_pending(size_t count) {
  pending_.erase(0, count);
  pending_sources_.erase(pending_sources_.begin(), pending_sources_.begin() + static_cast<std::ptrdiff_t>(count));
}

}  // namespace sluice
