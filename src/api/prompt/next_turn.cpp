#include "api/prompt/next_turn.h"

#include <algorithm>
#include <utility>

#include "api/errors.h"
#include "api/prompt/history.h"
#include "base/log.h"
#include "text/markers.h"

namespace sluice::api {
namespace {

constexpr size_t kMostWaitingTurns = 8;

}  // namespace

NextTurn::NextTurn(text::Conversation conversation, std::vector<media::MediaItem> media, std::string cache_salt,
                   std::shared_ptr<RequestMemory::Reservation> memory, uint64_t peak_bytes)
    : memory_(std::move(memory)),
      peak_bytes_(peak_bytes),
      conversation_(std::move(conversation)),
      media_(std::move(media)),
      cache_salt_(std::move(cache_salt)) {
  conversation_.messages.push_back({.role = text::Role::kAssistant, .content = {{}}, .reasoning = ""});
}

void NextTurn::add(std::span<const text::ReplyEvent> events) {
  text::Message& reply = conversation_.messages.back();
  for (const auto& [kind, text] : events) {
    if (kind == text::ReplyEvent::Kind::kReasoning) *reply.reasoning += text;
    if (kind == text::ReplyEvent::Kind::kContent) reply.content.back().text += text;
    if (kind == text::ReplyEvent::Kind::kCallStart) called_tool_ = text;
    if (kind == text::ReplyEvent::Kind::kCallEnd)
      reply.tool_calls.push_back({.name = called_tool_, .arguments_json = text});
  }
}

// A template may render a reply differently once something follows it. So something does, and is then cut off.
MediaPrompt NextTurn::encode(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer,
                             const VisionInput& vision) && {
  memory_->reserve(peak_bytes_);
  const bool called = !conversation_.messages.back().tool_calls.empty();
  conversation_.messages.push_back({.role = called ? text::Role::kTool : text::Role::kUser, .content = {{"."}}});
  conversation_.add_generation_prompt = false;
  settle_history(conversation_);
  text::ChatPrompt prompt = chat_template.encode(conversation_, tokenizer);
  std::vector<TokenId>& tokens = prompt.tokens;
  const std::optional<TokenId> end_of_turn = tokenizer.find(text::marker::kEndOfTurn);
  auto end = std::find(tokens.rbegin(), tokens.rend(), end_of_turn);
  if (end != tokens.rend()) end = std::find(std::next(end), tokens.rend(), end_of_turn);
  tokens.erase(end.base(), tokens.end());
  std::erase_if(prompt.media, [&tokens](const text::ChatPrompt::Slot& slot) { return slot.at >= tokens.size(); });
  return {std::move(prompt), media_, vision, tokenizer};
}

TurnPreparer::TurnPreparer(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer,
                           engine::Generator& generator)
    : chat_template_(chat_template), tokenizer_(tokenizer), generator_(generator), queue_(1, kMostWaitingTurns) {}

void TurnPreparer::post(NextTurn turn) {
  queue_.post([this, owned = std::make_shared<NextTurn>(std::move(turn))] { prepare(*owned); });
}

void TurnPreparer::prepare(NextTurn& turn) try {
  engine::GenerationRequest request;
  request.cache_salt = turn.cache_salt();
  request.adapter = std::move(turn.adapter);
  MediaPrompt prompt = std::move(turn).encode(chat_template_, tokenizer_, generator_.vision().value_or(VisionInput{}));
  request.prompt = prompt.take_tokens();
  request.media = prompt.placed();
  generator_.prepare(std::move(request));
} catch (const ApiError&) {  // NOLINT(bugprone-empty-catch): requests need the memory more
} catch (const std::exception&) {
  // The cause could quote the conversation. The client will be told it, if it does send this turn.
  log_info("prefix cache: the chat template refused a conversation's next turn, which is not prepared");
}

}  // namespace sluice::api
