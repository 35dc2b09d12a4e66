#pragma once

// Anthropic's own tools have a dated type and no schema, since its models know their form. Those that the client runs
// are spelled out here: bash, the text editor, memory, computer, wait, and the computer and browser toolsets.

#include <string_view>
#include <vector>

#include "api/prompt/tool_set.h"

namespace sluice::api {

struct AnthropicTool {
  ToolDefinition definition;
  bool may_defer = false;
};

// A toolset gives each member that is enabled, and the hosted tool search gives none. Refuses an unknown type.
std::vector<AnthropicTool> read_anthropic_built_in(const Field& tool);

}  // namespace sluice::api
