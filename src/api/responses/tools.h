#pragma once

#include <string>

#include "api/prompt/tool_set.h"

namespace sluice::api {

// A Responses request's `tools`, `tool_choice` and `parallel_tool_calls`, and the items that change its tools.
class ResponsesTools {
 public:
  explicit ResponsesTools(const Field& body);

  // Each returns what the model reads in the item's place, which may be nothing.
  std::string add(const Field& list);        // of an `additional_tools` item
  std::string add_found(const Field& list);  // of a `tool_search_output`
  std::string update(const Field& changes);  // the `tools` of a `configuration_update`

  // As in ToolSet.
  std::string take_notes() { return tools_.take_notes(); }
  std::string repeat_loaded() { return tools_.repeat_loaded(); }

  OfferedTools finish(const Field& body) &&;

 private:
  void define(const Field& list);
  std::string add_one(const Field& tool);

  ToolSet tools_;
};

// The name that the model knows, from a call, or from a reference to a tool.
std::string name_of_tool(const Field& reference);

}  // namespace sluice::api
