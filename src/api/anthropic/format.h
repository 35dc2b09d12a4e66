#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "api/anthropic/context_management.h"
#include "api/generation/generation.h"
#include "api/prompt/tool_set.h"

namespace sluice::api {

// With kOmitted, a thinking block's text is empty and its signature carries the reasoning.
enum class ThinkingDisplay { kShown, kOmitted };

struct MessageOptions {
  ThinkingDisplay display = ThinkingDisplay::kShown;
  ClientTools tools;
  std::set<std::string> unavailable_tools;
  std::optional<std::vector<AppliedEdit>> edits;
};

// Writes a reply as a message of Anthropic's API.
std::unique_ptr<ReplyFormat> anthropic_format(std::string model, MessageOptions options);

std::string anthropic_error(const ApiError& error);

}  // namespace sluice::api
