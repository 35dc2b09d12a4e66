#include "api/responses/tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "api/errors.h"
#include "api/responses/built_in_tools.h"

namespace sluice::api {
namespace {

struct ListedTool {
  ToolDefinition definition;
  bool may_defer = false;
};

ListedTool read_single_tool(const Field& tool, std::string_view introduction) {
  const std::string& type = tool.object()["type"].string();
  ToolDefinition definition;
  if (type == "function") {
    definition = {.client = ClientTool{.name = tool["name"].name()},
                  .parameters_json = read_parameters(tool["parameters"]),
                  .strict = tool["strict"].flag()};
  } else if (type == "custom") {
    definition = read_custom_tool(tool, tool["format"]);
  } else if (std::optional<ToolDefinition> built_in = read_built_in_tool(tool)) {
    return {std::move(*built_in)};
  } else {
    tool["type"].refuse_unsupported(fmt::format("this server cannot offer a tool of the type {}", in_quotes(type)));
  }
  definition.describe(introduction);
  definition.describe(tool["description"].string_or_empty());
  if (const Field schema = tool["output_schema"])
    definition.describe("Its output's schema: " + read_parameters(schema));
  return {std::move(definition), tool["defer_loading"].flag()};
}

ListedTool read_hosted_tool(const Field& tool) {
  return {hosted_tool(tool["server_label"].or_else(tool["type"]).string())};
}

// A namespace gives each of its tools. The hosted tool search gives none, since all that it could find are listed.
std::vector<ListedTool> read_listed_tools(const Field& tool) {
  if (is_hosted_tool(tool.object())) {
    if (tool["type"].string() == "tool_search") return {};
    return {read_hosted_tool(tool)};
  }
  if (tool["type"].string() != "namespace") return {read_single_tool(tool, "")};
  const std::string& space = tool["name"].string_within(kMaxNamespaceBytes);
  std::string_view introduction = tool["description"].string_or_empty();
  std::vector<ListedTool> members;
  for (const Field& member : tool["tools"].items()) {
    if (is_hosted_tool(member.object())) {
      members.push_back(read_hosted_tool(member));
      continue;
    }
    if (const Field type = member["type"]; type.string() != "function" && type.string() != "custom")
      type.refuse("must be function or custom in a namespace, not " + in_quotes(type.string()));
    members.push_back(read_single_tool(member, std::exchange(introduction, {})));
    members.back().definition.client.space = space;
  }
  return members;
}

}  // namespace

std::string name_of_tool(const Field& reference) {
  const std::string& type = reference["type"].string();
  if (reference["name"] || type.starts_with("function") || type.starts_with("custom"))
    return qualified_name(reference["namespace"].string_or_empty(), reference["name"].name());
  return type.starts_with("computer") ? "computer" : type;
}

ResponsesTools::ResponsesTools(const Field& body) { define(body["tools"]); }

// Only a search that the client runs can load a deferred tool.
void ResponsesTools::define(const Field& list) {
  const std::vector<Field> tools = list.items();
  const bool can_defer = std::ranges::any_of(tools, [](const Field& tool) {
    return tool.object()["type"].string() == "tool_search" && !is_hosted_tool(tool);
  });
  for (const Field& tool : tools) {
    for (const ListedTool& listed : read_listed_tools(tool))
      tools_.define(listed.definition, can_defer && listed.may_defer);
  }
}

// A template explains how to write a call only beside its own list, so the first tools must go there.
std::string ResponsesTools::add(const Field& list) {
  if (tools_.lists_any()) return add_found(list);
  define(list);
  return take_notes();
}

std::string ResponsesTools::add_found(const Field& list) {
  std::string text;
  for (const Field& tool : list.items()) append_block(text, add_one(tool));
  return text;
}

std::string ResponsesTools::add_one(const Field& tool) {
  std::string text;
  for (const ListedTool& listed : read_listed_tools(tool)) append_block(text, tools_.add(listed.definition));
  return text;
}

std::string ResponsesTools::update(const Field& changes) {
  std::string text = changes["replace"] ? tools_.remove_all() : "";
  for (const Field& reference : changes["remove"].items()) append_block(text, tools_.remove(name_of_tool(reference)));
  for (const Field& entry : changes["replace"].or_else(changes["add"]).items()) {
    if (const Field reference = entry["reference"]; !reference) {
      append_block(text, add_one(entry["definition"]));
    } else if (reference["type"].string() == "tool_search" || !is_hosted_tool(reference)) {
      append_block(text, tools_.load(name_of_tool(reference)));
    } else {
      append_block(text, add_one(reference));
    }
  }
  return text;
}

OfferedTools ResponsesTools::finish(const Field& body) && {
  text::ReplyRules rules{.parallel_calls = body["parallel_tool_calls"].flag(true)};
  const Field choice = body["tool_choice"];
  if (choice.is_string()) {
    rules.tool_choice = read_choice_mode(choice);
  } else if (choice && choice["type"].string() == "allowed_tools") {
    rules.tool_choice = read_choice_mode(choice["mode"]);
    std::set<std::string> names;
    for (const Field& tool : choice["tools"].items()) names.insert(name_of_tool(tool));
    tools_.allow_only(names);
  } else if (choice) {
    const Field type = choice["type"];
    if (type.string() != "tool_search" && is_hosted_tool(choice))
      type.refuse(fmt::format("is {}, but this server runs no tools", in_quotes(type.string())));
    rules.tool_choice = text::ToolChoice::kNamed;
    rules.named_tool = name_of_tool(choice);
  }
  return std::move(tools_).finish(std::move(rules));
}

}  // namespace sluice::api
