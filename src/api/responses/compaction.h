#pragma once

// A summary travels in the `encrypted_content` of a `compaction` item.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/request/field.h"

namespace sluice::api {

// From `context_management`. Nothing if that asks for no compaction.
std::optional<int64_t> read_compact_threshold(const Field& management);

// The items that stay beside the summary, as the text of a list: instructions, changes of tools and settings, and the
// latest user messages that fit in a small part of the window.
std::string items_to_retain(const std::vector<Field>& items, int window);

struct CarriedSummary {
  std::string_view text;
  // A client that asked for the summary has chosen the items before it. Any other still sends the whole history.
  bool replaces_turns = false;
};

Json compaction_item(const CarriedSummary& summary);
// Nothing for an item of another type, or for another provider's.
std::optional<CarriedSummary> read_compaction(const Field& item);

}  // namespace sluice::api
