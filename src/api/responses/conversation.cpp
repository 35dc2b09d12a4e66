#include "api/responses/conversation.h"

#include <fmt/format.h>

#include <string_view>
#include <utility>

#include "api/errors.h"
#include "api/prompt/foreign_parts.h"
#include "api/prompt/history.h"
#include "api/prompt/media_parts.h"
#include "api/prompt/past_arguments.h"
#include "api/responses/built_in_tools.h"
#include "api/responses/compaction.h"
#include "api/responses/tools.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

// How OpenAI's ciphertexts begin. Codex puts a task that came from any other model in the same field, as plain text.
constexpr std::string_view kCiphertextStart = "gAAAA";

text::ContentPart read_item_part(const Field& part) {
  const std::string& type = part.object()["type"].string();
  if (type == "text" || type.ends_with("_text")) return {part["text"].string()};
  if (type == "refusal") return {part["refusal"].string()};
  if (type == "encrypted_content" && !part[type].string().starts_with(kCiphertextStart)) return {part[type].string()};
  if (std::optional<text::ContentPart> medium = read_openai_media(part)) return std::move(*medium);
  return read_foreign_part(part);
}

Blocks read_item_content(const Field& content) {
  if (content.is_string()) return content.string();
  if (content && !content.is_list()) content.refuse("must be a string or a list of parts");
  Blocks blocks;
  for (const Field& part : content.items()) blocks.add(read_item_part(part));
  return blocks;
}

std::string text_of(const Field& content) {
  return text::Message{.content = read_item_content(content).parts()}.text();
}

// The fullest form that the client kept.
std::string reasoning_of(const Field& item) {
  std::string text = text_of(item["content"]);
  if (text.empty()) text = carried_text(item["encrypted_content"].string_or_empty());
  return text.empty() ? text_of(item["summary"]) : text;
}

class ItemReader {
 public:
  explicit ItemReader(const Field& body) : body_(body), tools_(body) {}

  ResponsesHistory read(const std::vector<Field>& items) && {
    Blocks instructions(std::string(body_["instructions"].string_or_empty()));
    instructions.add(tools_.take_notes());
    turns_.add_message(text::Role::kDeveloper, std::move(instructions));
    for (const Field& item : items) {
      // A trigger is a request, and means nothing once a later item follows it.
      history_.asks_for_compaction = type_of_item(item) == "compaction_trigger";
      if (!history_.asks_for_compaction) read_item(item);
    }
    history_.messages = std::move(turns_).finish();
    history_.offered = std::move(tools_).finish(body_);
    return std::move(history_);
  }

 private:
  void read_item(const Field& item) {
    const std::string_view type = type_of_item(item);
    if (type == "message") {
      read_message(item);
    } else if (type == "agent_message") {
      Blocks content = read_item_content(item["content"]);
      content.prefix(fmt::format("[A message from the agent {} to {}:]\n", item["author"].string_or_empty(),
                                 item["recipient"].string_or_empty()));
      turns_.add_message(text::Role::kUser, std::move(content));
    } else if (type == "reasoning") {
      turns_.add_reasoning(reasoning_of(item));
    } else if (type == "additional_tools") {
      turns_.add_message(text::Role::kDeveloper, tools_.add(item["tools"]));
    } else if (type == "configuration_update") {
      if (const Field effort = item["reasoning"]["effort"]) history_.effort = effort;
      if (const Field format = item["text"]["format"]) history_.format = format;
      turns_.add_message(text::Role::kDeveloper, tools_.update(item["tools"]));
    } else if (const std::optional<CarriedSummary> summary = read_compaction(item)) {
      if (summary->replaces_turns) turns_.drop_turns();
      turns_.add_summary(summary->text, summary->replaces_turns ? tools_.repeat_loaded() : "");
    } else if (std::optional<text::ToolCall> call = read_call(item, type)) {
      turns_.add_call(std::move(*call));
    } else if (std::optional<Blocks> output = read_output(item, type)) {
      turns_.add_result(call_id_of(item), std::move(*output));
    } else {
      // It may quote a web page, which must not speak as the developer.
      turns_.add_message(text::Role::kUser, read_foreign_item(item));
    }
  }

  void read_message(const Field& item) {
    const std::string& role = item["role"].string();
    const Field content = item["content"];
    if (!content && role != "assistant") content.refuse("is required, and must be a string or a list of parts");
    if (role == "assistant") {
      turns_.add_reply_content(read_item_content(content));
    } else if (role == "user") {
      turns_.add_message(text::Role::kUser, read_item_content(content));
    } else if (role == "system" || role == "developer") {
      turns_.add_message(text::Role::kDeveloper, read_item_content(content));
    } else {
      item["role"].refuse("must be system, developer, user or assistant, not " + in_quotes(role));
    }
  }

  static std::optional<text::ToolCall> read_call(const Field& item, std::string_view type) {
    if (type != "function_call" && type != "custom_tool_call") return read_built_in_call(item);
    return text::ToolCall{item["call_id"].string(), name_of_tool(item),
                          type == "function_call" ? read_past_arguments(item["arguments"]).json
                                                  : custom_arguments(item["input"].string())};
  }

  std::optional<Blocks> read_output(const Field& item, std::string_view type) {
    if (type == "function_call_output" || type == "custom_tool_call_output") return read_item_content(item["output"]);
    if (type != "tool_search_output") return read_built_in_output(item);
    std::string found = tools_.add_found(item["tools"]);
    return Blocks(found.empty() ? "[No tools were found.]" : std::move(found));
  }

  const Field& body_;
  ResponsesTools tools_;
  Turns turns_;
  ResponsesHistory history_;
};

}  // namespace

std::string_view type_of_item(const Field& item) {
  const std::string_view type = item.object()["type"].string_or_empty();
  if (!type.empty()) return type;
  return item["id"] && !item["role"] && !item["content"] ? "item_reference" : "message";
}

ResponsesHistory read_responses_history(const Field& body, const std::vector<Field>& items) {
  return ItemReader(body).read(items);
}

}  // namespace sluice::api
