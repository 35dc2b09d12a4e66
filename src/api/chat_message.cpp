#include "api/chat_message.h"

#include <fmt/format.h>

#include <string>
#include <utility>

#include "api/openai_request.h"
#include "api/wire.h"

namespace sluice {
namespace {

using Kind = ReplyEvent::Kind;

// Clients disagree about the field's name, so reasoning goes under both.
Json reasoning_fields(const Json& text) { return {{"reasoning_content", text}, {"reasoning", text}}; }

// The markup has no ids. These are random, because clients key results by them across a whole conversation.
Json new_call(const std::string& name, const std::string& arguments) {
  return {{"id", fmt::format("call_{:016x}{:016x}", random_bits(), random_bits())},
          {"type", "function"},
          {"function", {{"name", name}, {"arguments", arguments}}}};
}

Json call_delta(int index, Json call) {
  call["index"] = index;
  return {{"tool_calls", Json::array({std::move(call)})}};
}

}  // namespace

Json whole_message(std::span<const ReplyEvent> events) {
  std::string reasoning;
  std::string content;
  std::string name;
  Json calls = Json::array();
  for (const ReplyEvent& event : events) {
    if (event.kind == Kind::kReasoning) reasoning += event.text;
    if (event.kind == Kind::kContent) content += event.text;
    if (event.kind == Kind::kCallStart) name = event.text;
    if (event.kind == Kind::kCallEnd) calls.push_back(new_call(name, event.text));
  }
  Json message = {{"role", "assistant"},
                  {"content", reasoning.empty() && calls.empty() ? Json(content) : null_if_empty(content)}};
  message.update(reasoning_fields(null_if_empty(reasoning)));
  if (!calls.empty()) message["tool_calls"] = std::move(calls);
  return message;
}

std::vector<Json> MessageDeltas::push(std::span<const ReplyEvent> events, bool last) {
  std::vector<Json> deltas;
  const auto add_arguments = [&](const std::string& piece) {
    if (!piece.empty()) deltas.push_back(call_delta(call_, {{"function", {{"arguments", piece}}}}));
  };
  for (const ReplyEvent& event : events) {
    switch (event.kind) {
      case Kind::kReasoning:
        deltas.push_back(reasoning_fields(event.text));
        break;
      case Kind::kContent:
        deltas.push_back({{"content", event.text}});
        break;
      case Kind::kCallStart:
        deltas.push_back(call_delta(++call_, new_call(event.text, "")));
        break;
      case Kind::kArguments:
        for (const std::string& piece : arguments_.push(event.text)) add_arguments(piece);
        break;
      case Kind::kCallEnd:
        add_arguments(arguments_.finish());
        break;
    }
  }
  if (last) add_arguments(arguments_.finish());
  return deltas;
}

}  // namespace sluice
