#include "api/anthropic/built_in_tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "api/errors.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

constexpr auto kHostedFamilies =
    std::to_array<std::string_view>({"web_search", "web_fetch", "code_execution", "advisor", "mcp_toolset"});

// A member of a toolset, or a command of a single tool.
struct Action {
  std::string_view name;
  std::string_view description;
  std::string_view required;
  std::string_view optional;
  bool enabled = true;  // unless the request says
};

constexpr std::string_view kBashKeys = R"({
  "command": {"type": "string"},
  "restart": {"type": "boolean", "description": "Starts a new shell, in place of a command."}})";

constexpr std::string_view kFileKeys = R"({
  "path": {"type": "string"}, "old_path": {"type": "string"}, "new_path": {"type": "string"},
  "view_range": {"type": "array", "items": {"type": "integer"},
                 "description": "The first and last line, from 1; -1 is the end."},
  "file_text": {"type": "string"}, "old_str": {"type": "string"}, "new_str": {"type": "string"},
  "insert_line": {"type": "integer"}, "insert_text": {"type": "string"}})";
constexpr Action kView{"view", "Shows a file with line numbers, or lists a folder.", "path", "view_range"};
constexpr Action kCreate{"create", "Writes a whole file.", "path file_text"};
constexpr Action kReplace{"str_replace", "Replaces old_str, which must occur exactly once.", "path old_str new_str"};
constexpr Action kInsert{"insert", "Inserts text after that line; 0 is the start.", "path insert_line insert_text"};
constexpr Action kOldInsert{kInsert.name, kInsert.description, "path insert_line new_str"};
constexpr Action kUndo{"undo_edit", "Reverts the file's last edit.", "path"};
constexpr Action kDelete{"delete", "Deletes a file or a folder.", "path"};
constexpr Action kRename{"rename", "Moves a file or a folder.", "old_path new_path"};

constexpr std::string_view kComputerKeys = R"({
  "coordinate": {"type": "array", "items": {"type": "integer"}, "description": "x and y, in pixels."},
  "start_coordinate": {"type": "array", "items": {"type": "integer"}},
  "region": {"type": "array", "items": {"type": "integer"}, "description": "Left, top, right and bottom."},
  "text": {"type": "string"}, "repeat": {"type": "integer"},
  "duration": {"type": "integer", "description": "In seconds."},
  "scroll_direction": {"enum": ["up", "down", "left", "right"]}, "scroll_amount": {"type": "integer"}})";
// In the order in which the tool's versions gained them.
constexpr size_t kFirstComputerActions = 10;
constexpr auto kComputerActions = std::to_array<Action>({
    {"screenshot", "Shows the screen."},
    {"cursor_position", "Tells where the pointer is."},
    {"key", "Presses a key or a chord, such as ctrl+s.", "text", "repeat"},
    {"type", "Types the text.", "text"},
    {"mouse_move", "Moves the pointer.", "coordinate"},
    {"left_click", "Clicks, holding the keys in text.", "", "coordinate text"},
    {"right_click", "Clicks the right button.", "", "coordinate text"},
    {"middle_click", "Clicks the middle button.", "", "coordinate text"},
    {"double_click", "Clicks twice.", "", "coordinate text"},
    {"left_click_drag", "Drags from one place to another.", "start_coordinate coordinate", "text"},
    {"triple_click", "Clicks three times.", "", "coordinate text"},
    {"left_mouse_down", "Presses the left button and holds it."},
    {"left_mouse_up", "Releases the left button."},
    {"scroll", "Turns the wheel.", "scroll_direction scroll_amount", "coordinate text"},
    {"hold_key", "Holds a key down.", "text duration"},
    {"wait", "Waits.", "duration"},
    {"zoom", "Shows a part of the screen, enlarged.", "region"},
});

constexpr std::string_view kBrowserKeys = R"({
  "target": {"type": "object", "required": ["type"], "description": "x and y in the viewport, or an element's ref.",
             "properties": {"type": {"enum": ["coordinate", "ref"]}, "x": {"type": "integer"}, "y": {"type": "integer"},
                            "ref": {"type": "string"}}},
  "from": {"type": "object", "required": ["type", "x", "y"],
           "properties": {"type": {"const": "coordinate"}, "x": {"type": "integer"}, "y": {"type": "integer"}}},
  "tab_id": {"type": "string"}, "url": {"type": "string"}, "query": {"type": "string"}, "text": {"type": "string"},
  "ref": {"type": "string"}, "modifiers": {"type": "string"}, "value": {"type": ["string", "number", "boolean"]},
  "depth": {"type": "integer"}, "filter": {"enum": ["all", "interactive"]}, "repeat": {"type": "integer"},
  "duration": {"type": "number", "description": "In seconds."},
  "region": {"type": "array", "items": {"type": "integer"}, "description": "Left, top, right and bottom."},
  "scroll_direction": {"enum": ["up", "down", "left", "right"]}, "scroll_amount": {"type": "integer"},
  "paths": {"type": "array", "items": {"type": "string"}},
  "document_ids": {"type": "array", "items": {"type": "string"}}})";
constexpr auto kBrowserActions = std::to_array<Action>({
    {"navigate", "Opens a URL, or goes back, forward or reloads if url is that word.", "url", "tab_id"},
    {"screenshot", "Shows the viewport.", "", "tab_id"},
    {"zoom", "Shows a part of the viewport, enlarged.", "region", "tab_id"},
    {"read_page", "Gives the accessibility tree, with a ref for each element.", "", "filter depth ref tab_id"},
    {"get_page_text", "Gives the page's text.", "", "tab_id"},
    {"find", "Gives the refs of the elements that fit a description.", "query", "tab_id"},
    {"left_click", "Clicks.", "target", "modifiers tab_id"},
    {"right_click", "Clicks the right button.", "target", "modifiers tab_id"},
    {"middle_click", "Clicks the middle button.", "target", "modifiers tab_id"},
    {"double_click", "Clicks twice.", "target", "modifiers tab_id"},
    {"triple_click", "Clicks three times.", "target", "modifiers tab_id"},
    {"hover", "Rests the pointer on a target.", "target", "tab_id"},
    {"mouse_move", "Moves the pointer to a coordinate.", "target", "tab_id"},
    {"left_mouse_down", "Presses the left button at a coordinate.", "target", "tab_id"},
    {"left_mouse_up", "Releases the left button at a coordinate.", "target", "tab_id"},
    {"left_click_drag", "Drags from one coordinate to another.", "from target", "tab_id"},
    {"scroll", "Turns the wheel at a coordinate.", "target scroll_direction", "scroll_amount tab_id"},
    {"scroll_to", "Brings a ref into view.", "target", "tab_id"},
    {"type", "Types the text.", "text", "tab_id"},
    {"key", "Presses keys or chords, such as ctrl+a, with spaces between them.", "text", "repeat tab_id"},
    {"hold_key", "Holds a key down.", "text duration", "tab_id"},
    {"form_input", "Sets the value of the form's field at a ref.", "target value", "tab_id"},
    {"wait", "Waits.", "duration", "tab_id"},
    {"new_tab", "Opens an empty tab."},
    {"list_tabs", "Lists the tabs."},
    {"switch_tab", "Makes a tab the active one.", "tab_id"},
    {"close_tab", "Closes a tab.", "tab_id"},
    {"file_upload", "Gives files to the file input at a ref.", "target", "paths document_ids tab_id", false},
    {"javascript_exec", "Runs JavaScript in the page, and gives its last value.", "text", "tab_id", false},
    {"read_console", "Gives the console's new lines.", "", "tab_id", false},
    {"read_network", "Gives the new network requests.", "", "tab_id", false},
});

std::vector<AnthropicTool> read_toolset(const Field& toolset, const std::string& space, std::string_view keys,
                                        std::span<const Action> actions) {
  std::vector<AnthropicTool> members;
  for (const Action& action : actions) {
    const Field config = toolset["configs"][action.name];
    if (!config["enabled"].flag(action.enabled)) continue;
    members.push_back({ToolDefinition{.client = ClientTool{.space = space, .name = std::string(action.name)},
                                      .description = std::string(action.description),
                                      .parameters_json = parameters_of(keys, action.required, action.optional),
                                      .built_in = true},
                       config["defer_loading"].flag()});
  }
  return members;
}

// For a single tool whose argument `selector` names the action.
void list_actions(std::span<const Action> actions, const char* selector, std::string_view keys_json,
                  ToolDefinition& tool) {
  Json keys = Json::parse(keys_json);
  std::string used;
  for (const Action& action : actions) {
    keys[selector]["enum"].push_back(action.name);
    used += fmt::format(" {} {}", action.required, action.optional);
    const std::string optional = action.optional.empty() ? "" : fmt::format(" [{}]", action.optional);
    tool.describe(fmt::format("- {}{}{}{}: {}", action.name, action.required.empty() ? "" : " ", action.required,
                              optional, action.description));
  }
  tool.parameters_json = parameters_of(to_text(keys), selector, used);
}

void describe_editor(std::string_view type, ToolDefinition& editor) {
  editor.describe("Views and edits files, by their absolute paths. Its commands, with the arguments of each:");
  std::vector<Action> actions{kView, kCreate, kReplace, type < "text_editor_20250728" ? kOldInsert : kInsert};
  if (type < "text_editor_20250429") actions.push_back(kUndo);
  list_actions(actions, "command", kFileKeys, editor);
}

void describe_screen(const Field& tool, ToolDefinition& computer) {
  computer.describe(fmt::format(
      "Uses the mouse and the keyboard on a screen of {} by {} pixels. Its actions, with the arguments of each:",
      tool["display_width_px"].integer64(1), tool["display_height_px"].integer64(1)));
  std::vector<Action> actions(kComputerActions.begin(), kComputerActions.end());
  if (!tool["enable_zoom"].flag()) actions.pop_back();
  if (tool["type"].string() < "computer_20250124") {
    // The first version clicks and drags from where the pointer is.
    actions.resize(kFirstComputerActions);
    for (Action& action : actions) action.optional = "";
    actions.back().required = "coordinate";
  }
  list_actions(actions, "action", kComputerKeys, computer);
}

}  // namespace

std::vector<AnthropicTool> read_anthropic_built_in(const Field& tool) {
  const std::string& type = tool["type"].string();
  if (std::ranges::any_of(kHostedFamilies, [&type](std::string_view family) { return type.starts_with(family); }))
    return {{hosted_tool(tool["name"].or_else(tool["mcp_server_name"]).or_else(tool["type"]).string())}};
  if (type.starts_with("tool_search")) return {};
  if (type.starts_with("computer_toolset_")) return read_toolset(tool, "computer", kComputerKeys, kComputerActions);
  if (type.starts_with("browser_toolset_")) return read_toolset(tool, "browser", kBrowserKeys, kBrowserActions);

  ToolDefinition built_in{.built_in = true};
  built_in.strict = tool["strict"].flag();
  if (type.starts_with("bash_")) {
    built_in.describe("Runs a command in a bash shell, whose state lasts between calls. It cannot answer prompts.");
    built_in.parameters_json = parameters_of(kBashKeys, "", "command restart");
  } else if (type.starts_with("text_editor_")) {
    describe_editor(type, built_in);
  } else if (type.starts_with("memory_")) {
    built_in.describe(
        "Keeps notes in files under /memories, which outlast this conversation. View that folder before you start, "
        "and record your progress there. Its commands, with the arguments of each:");
    list_actions(std::array{kView, kCreate, kReplace, kInsert, kDelete, kRename}, "command", kFileKeys, built_in);
  } else if (type.starts_with("computer_")) {
    describe_screen(tool, built_in);
  } else if (type.starts_with("wait_")) {
    built_in.describe("Waits until a tool call that is still running has a result.");
    if (const Field most = tool["max_wait_seconds"])
      built_in.describe(fmt::format("A wait lasts at most {} seconds.", most.integer64(0)));
    built_in.parameters_json = parameters_of(R"({"timeout_seconds": {"type": "integer"}})", "", "timeout_seconds");
  } else {
    tool["type"].refuse_unsupported(fmt::format("give a tool of the type {} an input_schema", in_quotes(type)));
  }
  built_in.client.name = tool["name"].name();
  return {{std::move(built_in), tool["defer_loading"].flag()}};
}

}  // namespace sluice::api
