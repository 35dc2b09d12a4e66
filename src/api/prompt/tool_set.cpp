#include "api/prompt/tool_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "api/errors.h"
#include "api/prompt/history.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

// How models that have seen other harnesses write a tool in a namespace.
std::set<std::string> other_spellings(const ClientTool& tool) {
  return {tool.name, tool.space + (tool.space.ends_with("__") ? "" : "__") + tool.name};
}

}  // namespace

std::string qualified_name(std::string_view space, const std::string& name) {
  return space.empty() ? name : fmt::format("{}.{}", space, name);
}

void ToolDefinition::describe(std::string_view more) {
  if (!more.empty()) append_block(description ? *description : description.emplace(), more);
}

text::Tool ToolDefinition::for_model() const {
  Json function = {{"name", qualified_name(client.space, client.name)}};
  if (description) function["description"] = *description;
  text::Tool tool{.function_json = to_text(function), .input_grammar = input_grammar};
  if (!parameters_json.empty()) append_member(tool.function_json, "parameters", parameters_json);
  return tool;
}

ToolDefinition hosted_tool(std::string name) { return {.client = ClientTool{.name = std::move(name)}, .hosted = true}; }

std::string note_for_hosted(std::string_view name) {
  return fmt::format("[The tool {} is not available on this server. If the task needs it, say so.]", in_quotes(name));
}

std::string read_parameters(const Field& schema) {
  if (!schema) return "";
  return schema.is_empty_list() ? "{}" : schema.object_text();
}

std::string parameters_of(std::string_view properties_json, std::string_view required, std::string_view optional) {
  const Json known = Json::parse(properties_json);
  Json schema = {
      {"type", "object"}, {"properties", Json::object()}, {"required", Json::array()}, {"additionalProperties", false}};
  for (const auto& [list, is_required] : {std::pair(required, true), std::pair(optional, false)}) {
    std::istringstream keys{std::string(list)};
    for (std::string key; keys >> key;) {
      schema["properties"][key] = known.at(key);
      if (is_required) schema["required"].push_back(key);
    }
  }
  return to_text(schema);
}

ToolDefinition read_custom_tool(const Field& tool, const Field& grammar) {
  ToolDefinition custom{.client = {.type = "custom", .name = tool["name"].name()}};
  std::string description = "The tool's whole input, as plain text.";
  if (const Field definition = grammar["definition"]) {
    const std::string& syntax = grammar["syntax"].string();
    if (syntax != "lark" && syntax != "regex")
      grammar["syntax"].refuse("must be lark or regex, not " + in_quotes(syntax));
    using Syntax = text::InputGrammar::Syntax;
    custom.input_grammar = {syntax == "lark" ? Syntax::kLark : Syntax::kRegex, definition.string()};
    description += fmt::format(" It must match this {} grammar:\n{}", syntax, definition.string());
  }
  const Json properties = {{text::kCustomInputKey, {{"type", "string"}, {"description", description}}}};
  custom.parameters_json = parameters_of(to_text(properties), text::kCustomInputKey);
  return custom;
}

std::string custom_arguments(std::string_view input) { return to_text({{text::kCustomInputKey, input}}); }

// A lone string is the input whatever the model called it. Anything else is left for the tool to judge.
std::string custom_input(const std::string& arguments) {
  const Json members = Json::parse(arguments, nullptr, false);
  if (members.empty()) return "";
  return members.size() == 1 && members.front().is_string() ? members.front().get<std::string>() : arguments;
}

text::ToolChoice read_choice_mode(const Field& mode) {
  if (mode.string() == "auto") return text::ToolChoice::kAuto;
  if (mode.string() == "required") return text::ToolChoice::kRequired;
  if (mode.string() != "none") mode.refuse("must be auto, required or none, not " + in_quotes(mode.string()));
  return text::ToolChoice::kNone;
}

void ToolSet::define(const ToolDefinition& tool, bool deferred) {
  if (tool.hosted) {
    if (hosted_.insert(tool.client.name).second) append_block(notes_, note_for_hosted(tool.client.name));
    return;
  }
  if (tool.built_in && ++built_in_ > kMaxBuiltInTools) {
    throw InvalidInput("tools", fmt::format("the request defines over {} built-in tools", kMaxBuiltInTools));
  }
  const auto [place, is_new] = places_.emplace(qualified_name(tool.client.space, tool.client.name), entries_.size());
  if (!is_new) {
    if (entries_[place->second].client.type == tool.client.type) return;
    throw InvalidInput("tools", "tools has two of different types with the name " + in_quotes(place->first));
  }
  if (entries_.size() == kMaxTools)
    throw InvalidInput("tools", fmt::format("the request defines over {} tools", kMaxTools));
  entries_.push_back({.client = tool.client, .tool = tool.for_model(), .strict = tool.strict, .shown = !deferred});
  entries_.back().tool.deferred = deferred;
  lists_any_ = lists_any_ || !deferred;
}

std::string ToolSet::add(const ToolDefinition& tool) {
  if (tool.hosted) {
    define(tool);
    return take_notes();
  }
  const std::string name = qualified_name(tool.client.space, tool.client.name);
  if (const auto place = places_.find(name); place != places_.end()) {
    Entry& earlier = entries_[place->second];
    if (earlier.tool.function_json != tool.for_model().function_json || earlier.client.type != tool.client.type) {
      earlier.tool.barred = true;
      places_.erase(place);
    }
  }
  define(tool, /*deferred=*/true);
  return load(name);
}

std::string ToolSet::load(const std::string& name) {
  if (hosted_.contains(name) && !places_.contains(name)) return note_for_hosted(name);
  std::string definitions;
  for (Entry* entry : entries_for(name)) {
    entry->tool.barred = false;
    if (!std::exchange(entry->shown, true))
      append_block(definitions, fmt::format("<tool>{}</tool>", entry->tool.function_json));
  }
  return definitions.empty() ? fmt::format("[The tool {} is available.]", in_quotes(name)) : definitions;
}

std::string ToolSet::remove(const std::string& name) {
  for (Entry* entry : entries_for(name)) entry->tool.barred = true;
  return fmt::format("[The tool {} is no longer available.]", in_quotes(name));
}

std::string ToolSet::remove_all() {
  count_changes(entries_.size());
  for (Entry& entry : entries_) entry.tool.barred = true;
  return "[The earlier tools are no longer available, unless they are named here.]";
}

std::string ToolSet::repeat_loaded() {
  constexpr size_t kBytesPerChange = 1024;
  std::string definitions;
  for (const Entry& entry : entries_) {
    if (entry.tool.deferred && entry.shown && !entry.tool.barred)
      append_block(definitions, fmt::format("<tool>{}</tool>", entry.tool.function_json));
  }
  count_changes(entries_.size() + definitions.size() / kBytesPerChange);
  return definitions;
}

void ToolSet::allow_only(const std::set<std::string>& names) {
  for (const auto& [name, place] : places_) {
    Entry& entry = entries_[place];
    if (!names.contains(name) && !names.contains(entry.client.space)) entry.tool.barred = true;
  }
}

OfferedTools ToolSet::finish(text::ReplyRules rules) && {
  refuse_need_of_hosted(rules);
  give_aliases();
  OfferedTools offered{.rules = std::move(rules), .unavailable = std::move(hosted_)};
  for (const auto& [name, place] : places_) {
    Entry& entry = entries_[place];
    if (name == offered.rules.named_tool && !entry.shown) entry.tool.deferred = false;
    offered.client_tools.emplace(name, std::move(entry.client));
  }
  for (Entry& entry : entries_) {
    if (entry.strict) offered.rules.strict_tools.push_back(offered.tools.size());
    offered.tools.push_back(std::move(entry.tool));
  }
  return offered;
}

std::vector<ToolSet::Entry*> ToolSet::entries_for(const std::string& name) {
  if (const auto place = places_.find(name); place != places_.end()) return {&entries_[place->second]};
  std::vector<Entry*> members;
  const std::string prefix = name + '.';
  for (auto place = places_.lower_bound(prefix); place != places_.end() && place->first.starts_with(prefix); ++place) {
    count_changes(1);
    if (Entry& entry = entries_[place->second]; entry.client.space == name) members.push_back(&entry);
  }
  return members;
}

void ToolSet::count_changes(size_t count) {
  changes_ += count;
  if (changes_ > kMaxToolChanges) {
    throw InvalidInput("tools", fmt::format("the history loads and removes tools over {} times", kMaxToolChanges));
  }
}

// A request with no other tool is there for the hosted one, and a reply without it would be made up.
void ToolSet::refuse_need_of_hosted(const text::ReplyRules& rules) const {
  if (hosted_.empty() || rules.tool_choice == text::ToolChoice::kNone) return;
  const auto refuse = [](const std::string& field, const std::string& name) {
    throw ApiError(
        400,
        fmt::format("{} needs the hosted tool {}, but this server runs no tools: send one that the client runs", field,
                    in_quotes(name)),
        "unsupported_parameter", field);
  };
  if (hosted_.contains(rules.named_tool) && !places_.contains(rules.named_tool))
    refuse("tool_choice", rules.named_tool);
  if (entries_.empty()) refuse("tools", *hosted_.begin());
  if (rules.tool_choice == text::ToolChoice::kRequired &&
      std::ranges::all_of(entries_, [](const Entry& entry) { return entry.tool.barred; })) {
    refuse("tool_choice", *hosted_.begin());
  }
}

void ToolSet::give_aliases() {
  std::map<std::string, Entry*> meanings;  // null where several tools could be meant
  for (Entry& entry : entries_) {
    if (entry.client.space.empty() || entry.tool.barred) continue;
    for (const std::string& alias : other_spellings(entry.client)) {
      if (const auto [meaning, is_new] = meanings.emplace(alias, &entry); !is_new) meaning->second = nullptr;
    }
  }
  for (const auto& [alias, entry] : meanings) {
    if (entry != nullptr && !places_.contains(alias)) entry->tool.aliases.push_back(alias);
  }
}

}  // namespace sluice::api
