#include "api/prompt/truncation.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace sluice::api {
namespace {

constexpr int64_t kTokensPerMessage = 4;
constexpr int64_t kTokensPerMedium = 1024;

bool starts_turn(const text::Message& message) {
  return message.role == text::Role::kUser || message.role == text::Role::kAssistant;
}

// The first turn after each step, and the last turn.
std::vector<size_t> places_to_cut(const std::vector<text::Message>& messages, int64_t step,
                                  const text::Tokenizer& tokenizer) {
  std::vector<size_t> cuts;
  size_t last_turn = 0;
  int64_t tokens = 0;
  for (size_t index = 0; index < messages.size(); ++index) {
    if (starts_turn(messages[index])) {
      last_turn = index;
      if (tokens >= step) cuts.push_back(index);
      if (tokens >= step) tokens = 0;
    }
    if (starts_turn(messages[index]) || messages[index].role == text::Role::kTool)
      tokens += rough_tokens(messages[index], tokenizer);
  }
  if (cuts.empty() || cuts.back() != last_turn) cuts.push_back(last_turn);
  return cuts;
}

std::vector<text::Message> cut_at(const std::vector<text::Message>& messages, size_t cut) {
  const auto latest_user =
      std::ranges::find(messages.rbegin(), messages.rend(), text::Role::kUser, &text::Message::role);
  std::vector<text::Message> kept;
  bool noted = false;
  for (size_t index = 0; index < messages.size(); ++index) {
    const text::Message& message = messages[index];
    const bool instructs = !starts_turn(message) && message.role != text::Role::kTool;
    if (index >= cut || instructs || (latest_user != messages.rend() && &message == &*latest_user)) {
      kept.push_back(message);
    } else if (!std::exchange(noted, true)) {
      kept.push_back({.role = text::Role::kUser, .content = {{"[Earlier turns were left out to fit the context.]"}}});
    }
  }
  return kept;
}

}  // namespace

int64_t rough_tokens(const text::Message& message, const text::Tokenizer& tokenizer) {
  std::string words = message.text() + message.reasoning.value_or("");
  for (const text::ToolCall& call : message.tool_calls) words += call.arguments_json;
  const auto media = std::ranges::count_if(message.content, [](const auto& part) { return part.media != nullptr; });
  return kTokensPerMessage + std::ssize(tokenizer.encode(words)) + kTokensPerMedium * media;
}

int64_t rough_tokens(const text::Conversation& conversation, const text::Tokenizer& tokenizer) {
  int64_t tokens = 0;
  for (const text::Message& message : conversation.messages) tokens += rough_tokens(message, tokenizer);
  for (const text::Tool& tool : conversation.tools)
    tokens += tool.deferred ? 0 : std::ssize(tokenizer.encode(tool.function_json));
  return tokens;
}

void drop_oldest_turns(text::Conversation& conversation, int64_t most_tokens, int window,
                       const text::Tokenizer& tokenizer,
                       const std::function<int64_t(const text::Conversation&)>& size_of) {
  const std::vector<text::Message> all = std::move(conversation.messages);
  const std::vector<size_t> cuts = places_to_cut(all, window / 4, tokenizer);
  const auto is_too_early = [&](size_t cut) {
    conversation.messages = cut_at(all, cut);
    return size_of(conversation) > most_tokens;
  };
  conversation.messages = cut_at(all, *std::partition_point(cuts.begin(), cuts.end() - 1, is_too_early));
}

}  // namespace sluice::api
