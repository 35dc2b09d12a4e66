#include "api/anthropic/conversation.h"

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>

#include "api/anthropic/built_in_tools.h"
#include "api/errors.h"
#include "api/prompt/foreign_parts.h"
#include "api/prompt/history.h"
#include "api/prompt/media_parts.h"
#include "api/prompt/past_arguments.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

std::string_view tool_type(const Field& tool) {
  const Field type = tool.object()["type"];
  return type && !tool["input_schema"] ? std::string_view(type.string()) : "custom";
}

std::vector<AnthropicTool> read_anthropic_tool(const Field& tool) {
  std::vector<AnthropicTool> tools;
  if (tool_type(tool) == "custom") {
    ToolDefinition& own = tools.emplace_back().definition;
    tools.back().may_defer = tool["defer_loading"].flag();
    own = {.client = ClientTool{.name = tool["name"].name()},
           .parameters_json = read_parameters(tool["input_schema"]),
           .strict = tool["strict"].flag()};
    if (const Field description = tool["description"]) own.description = description.string();
  } else {
    tools = read_anthropic_built_in(tool);
  }
  if (tools.size() == 1) {
    for (const Field& example : tool["input_examples"].items())
      tools.front().definition.describe("An example of its input: " + example.object_text());
  }
  return tools;
}

text::ReplyRules read_choice(const Field& choice) {
  if (!choice) return {};
  text::ReplyRules rules{.parallel_calls = !choice["disable_parallel_tool_use"].flag()};
  const std::string& type = choice["type"].string();
  if (type == "any") {
    rules.tool_choice = text::ToolChoice::kRequired;
  } else if (type == "none") {
    rules.tool_choice = text::ToolChoice::kNone;
  } else if (type == "tool") {
    rules.tool_choice = text::ToolChoice::kNamed;
    rules.named_tool = choice["name"].string();
  } else if (type != "auto") {
    choice["type"].refuse("must be auto, any, tool or none, not " + in_quotes(type));
  }
  return rules;
}

// Claude Code opens `system` with a line that changes from one request to the next, which would defeat a prefix cache.
std::string_view without_billing_header(std::string_view text) {
  if (!text.starts_with("x-anthropic-billing-header:")) return text;
  const size_t line_end = text.find('\n');
  return line_end == std::string_view::npos ? std::string_view() : text.substr(line_end + 1);
}

// A string counts as one text block.
std::vector<Field> blocks_of(const Field& content) {
  if (content.is_string()) return {content};
  if (content && !content.is_list()) content.refuse("must be a string or a list of blocks");
  return content.items();
}

std::string_view type_of(const Field& block) {
  return block.is_string() ? "text" : std::string_view(block.object()["type"].string());
}

const std::string& text_in(const Field& block) { return block.is_string() ? block.string() : block["text"].string(); }

class HistoryReader {
 public:
  AnthropicHistory read(const Field& body, const std::optional<std::string>& summary) && {
    define_tools(body["tools"].items());
    for (const Field& server : body["mcp_servers"].items()) {
      server.free_form();
      tools_.define(hosted_tool(server["name"].string()));
    }
    Blocks system;
    for (const Field& block : blocks_of(body["system"])) {
      system.add(type_of(block) == "text" ? std::string(without_billing_header(text_in(block))) : read_block(block));
    }
    system.add(tools_.take_notes());
    turns_.add_message(text::Role::kSystem, std::move(system));

    const Field messages = body["messages"];
    if (messages.size() == 0) messages.refuse("must be a list of at least one message");
    const std::vector<Field> list = messages.items();
    const auto latest_user = std::find_if(
        list.rbegin(), list.rend(), [](const Field& message) { return message.object()["role"].string() == "user"; });
    for (auto message = list.begin(); message != list.end(); ++message)
      read_message(*message, message < latest_user.base());
    if (summary) replace_turns(*summary);
    return {std::move(turns_).finish(), std::move(tools_).finish(read_choice(body["tool_choice"])), effort_};
  }

 private:
  // In place of the hosted tool search, every tool that it could find is listed.
  void define_tools(const std::vector<Field>& list) {
    const bool can_defer =
        std::ranges::none_of(list, [](const Field& tool) { return tool_type(tool).starts_with("tool_search"); });
    for (const Field& entry : list) {
      for (const AnthropicTool& tool : read_anthropic_tool(entry))
        tools_.define(tool.definition, can_defer && tool.may_defer);
    }
  }

  void read_message(const Field& message, bool before_user) {
    const std::string& role = message.object()["role"].string();
    const Field content = message["content"];
    if (!content && role == "user") content.refuse("is required, and must be a string or a list of blocks");
    if (role == "user") {
      read_user(content);
    } else if (role == "assistant") {
      for (const Field& block : blocks_of(content)) read_assistant(block);
    } else if (role == "system") {
      if (const Field effort = message["output_config"]["effort"]) effort_ = effort;
      read_system(content, message["clear_at"].string_or_empty() == "next_user_message" && before_user);
    } else {
      message["role"].refuse("must be user, assistant or system, not " + in_quotes(role));
    }
  }

  // Clearing takes away the text, and not the changes of tools.
  void read_system(const Field& content, bool cleared) {
    Blocks blocks;
    for (const Field& block : blocks_of(content)) {
      if (!cleared || type_of(block) != "text") blocks.add(read_block(block));
    }
    turns_.add_message(text::Role::kSystem, std::move(blocks));
  }

  void read_user(const Field& content) {
    Blocks said;
    bool has_results = false;
    for (const Field& block : blocks_of(content)) {
      if (type_of(block) == "compaction") {
        has_results = true;
        read_summary(block);
      } else if (type_of(block) == "tool_result") {
        has_results = true;
        Blocks result = read_blocks(block["content"]);
        const std::string_view status = block["status"].string_or_empty();
        if (block["is_error"].flag() || status == "failed") result.prefix("Error: ");
        if (status == "running") result.prefix("[This call is still running.]\n");
        turns_.add_result(block["tool_use_id"].string(), std::move(result));
      } else {
        said.add(read_block(block));
      }
    }
    if (!said.empty() || !has_results) turns_.add_message(text::Role::kUser, std::move(said));
  }

  void read_assistant(const Field& block) {
    const std::string_view type = type_of(block);
    if (type == "thinking") {
      const std::string_view shown = block["thinking"].string_or_empty();
      turns_.add_reasoning(shown.empty() ? carried_text(block["signature"].string_or_empty()) : shown);
    } else if (type == "tool_use") {
      turns_.add_call({.id = block["id"].string(),
                       .name = qualified_name(block["toolset_name"].string_or_empty(), block["name"].name()),
                       .arguments_json = read_past_arguments(block["input"]).json});
    } else if (type == "compaction") {
      read_summary(block);
    } else if (type != "redacted_thinking") {
      turns_.add_reply_content(read_block(block));
    }
  }

  // One with no content stands for a compaction that failed.
  void read_summary(const Field& block) {
    if (const std::string_view summary = block["content"].string_or_empty(); !summary.empty()) replace_turns(summary);
    turns_.add_message(text::Role::kSystem, read_blocks(block["tool_changes"]));
  }

  void replace_turns(std::string_view summary) {
    turns_.drop_turns();
    turns_.add_summary(summary, tools_.repeat_loaded());
  }

  Blocks read_blocks(const Field& content) {
    Blocks blocks;
    for (const Field& block : blocks_of(content)) blocks.add(read_block(block));
    return blocks;
  }

  Blocks read_block(const Field& block) {
    const std::string_view type = type_of(block);
    if (type == "text") return text_in(block);
    if (type == "document") return read_document(block);
    if (type == "search_result") return titled({block["title"], block["source"]}, read_blocks(block["content"]));
    if (type == "tool_reference") return tools_.load(block["tool_name"].string());
    if (type == "tool_addition") return add_tool(block["tool"]);
    if (type == "tool_removal" && block["tool"]["type"].string() == "tool_reference")
      return tools_.remove(block["tool"]["name"].string());
    if (std::optional<text::ContentPart> medium = read_anthropic_media(block)) return std::move(*medium);
    return read_foreign_part(block);
  }

  Blocks add_tool(const Field& change) {
    if (change["type"].string() == "tool_reference") return tools_.load(change["name"].string());
    if (!change["definition"]) return read_foreign_item(change);
    Blocks definitions;
    for (const AnthropicTool& tool : read_anthropic_tool(change["definition"]))
      definitions.add(tools_.add(tool.definition));
    return definitions;
  }

  Blocks read_document(const Field& block) {
    const Field source = block["source"];
    const std::string_view type = source["type"].string_or_empty();
    Blocks body = read_anthropic_media(block).value_or(note_for_unusable("document"));
    if (type == "text") body = source["data"].string();
    if (type == "content") body = read_blocks(source["content"]);
    return titled({block["title"], block["context"]}, std::move(body));
  }

  static Blocks titled(std::initializer_list<Field> headings, Blocks body) {
    Blocks blocks;
    for (const Field& heading : headings) blocks.add(std::string(heading.string_or_empty()));
    blocks.add(std::move(body));
    return blocks;
  }

  ToolSet tools_;
  Turns turns_;
  std::optional<Field> effort_;
};

}  // namespace

AnthropicHistory read_anthropic_history(const Field& body, const std::optional<std::string>& summary) {
  return HistoryReader().read(body, summary);
}

}  // namespace sluice::api
