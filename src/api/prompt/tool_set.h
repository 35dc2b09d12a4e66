#pragma once

// The model knows only plain functions, so every other kind of tool is shown to it as one. The list at the top of the
// prompt stays as the conversation began: a tool that comes or goes later does so in a message, and one that this reply
// may not call is barred by the mask. Neither costs the cached prefix.
//
// A hosted tool is one that the vendor's servers would run, such as a web search. Agents list one by default, so it
// cannot always be refused. The model and the client are told that it is unavailable, unless the reply depends on it.

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "api/request/field.h"
#include "text/conversation.h"
#include "text/reply_rules.h"

namespace sluice::api {

// A namespace's name is repeated for each of its tools.
inline constexpr size_t kMaxNamespaceBytes = 256;
// In one request. Each holds that name several times, so it can take far more memory than its text.
inline constexpr size_t kMaxTools = 5000;
// How often, in one request, a message may load or remove a tool.
inline constexpr size_t kMaxToolChanges = 100'000;
// In one request. Such a tool takes a few bytes to ask for, and far more to spell out.
inline constexpr size_t kMaxBuiltInTools = 1000;

// A tool as its client knows it.
struct ClientTool {
  std::string type = "function";
  std::string space;  // its namespace or toolset, or empty
  std::string name;
};

// By the name that the model knows.
using ClientTools = std::map<std::string, ClientTool>;

// The name that the model knows: "space.name".
std::string qualified_name(std::string_view space, const std::string& name);

struct ToolDefinition {
  ClientTool client;
  std::optional<std::string> description;
  std::string parameters_json;  // empty if it has none
  bool strict = false;
  std::optional<text::InputGrammar> input_grammar;
  bool built_in = false;  // a vendor's own, whose schema Sluice supplies
  bool hosted = false;    // it has only a name

  // Adds a paragraph to the description, unless it is empty.
  void describe(std::string_view more);
  text::Tool for_model() const;
};

ToolDefinition hosted_tool(std::string name);
// What the model reads for one.
std::string note_for_hosted(std::string_view name);

// A JSON Schema's text, or nothing if the field is absent.
std::string read_parameters(const Field& schema);

// For the tools whose form only their vendors' models know. `properties_json` has a schema for each key, and the two
// lists are keys with spaces between.
std::string parameters_of(std::string_view properties_json, std::string_view required, std::string_view optional = {});

// `tool` has the name and the description. `grammar` may have a `syntax` and a `definition`.
ToolDefinition read_custom_tool(const Field& tool, const Field& grammar);
// Between a custom tool's text and the arguments of the function that stands for it.
std::string custom_arguments(std::string_view input);
std::string custom_input(const std::string& arguments);

// From "auto", "required" or "none".
text::ToolChoice read_choice_mode(const Field& mode);

struct OfferedTools {
  std::vector<text::Tool> tools;
  ClientTools client_tools;
  text::ReplyRules rules;
  std::set<std::string> unavailable;  // the hosted ones
};

// A request's tools, as its history changes them. A `name` is one that the model knows, or a namespace's.
class ToolSet {
 public:
  // For the request's own list. A deferred tool is shown only once it is loaded. Of two with one name, the first
  // counts.
  void define(const ToolDefinition& tool, bool deferred = false);
  bool lists_any() const { return lists_any_; }
  // What the model reads for the hosted tools that were defined since the last call.
  std::string take_notes() { return std::exchange(notes_, {}); }

  // These return what the model reads at that place in the history.
  std::string add(const ToolDefinition& tool);
  std::string load(const std::string& name);
  std::string remove(const std::string& name);
  std::string remove_all();
  std::string repeat_loaded();  // for a summary, in place of the turns that loaded them

  // For this reply.
  void allow_only(const std::set<std::string>& names);
  OfferedTools finish(text::ReplyRules rules) &&;

 private:
  struct Entry {
    ClientTool client;
    text::Tool tool;
    bool strict = false;
    bool shown = false;
  };

  std::vector<Entry*> entries_for(const std::string& name);
  void count_changes(size_t count);
  void give_aliases();
  void refuse_need_of_hosted(const text::ReplyRules& rules) const;

  std::vector<Entry> entries_;
  std::map<std::string, size_t> places_;  // of each name's latest definition
  std::set<std::string> hosted_;
  std::string notes_;
  bool lists_any_ = false;
  size_t changes_ = 0;
  size_t built_in_ = 0;
};

}  // namespace sluice::api
