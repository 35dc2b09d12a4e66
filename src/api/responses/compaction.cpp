#include "api/responses/compaction.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "api/errors.h"
#include "api/wire.h"

namespace sluice::api {
namespace {

// In place of carry_text()'s prefix, in an item that the server wrote unasked.
constexpr std::string_view kWholeHistoryPrefix = "sluice-history:";
constexpr size_t kWindowTokensPerRetainedByte = 2;

}  // namespace

std::optional<int64_t> read_compact_threshold(const Field& management) {
  std::optional<int64_t> least;
  for (const Field& entry : management.items()) {
    if (const Field type = entry.object()["type"]; type.string() != "compaction")
      type.refuse_unsupported("this server has only the type compaction, not " + in_quotes(type.string()));
    const Field threshold = entry["compact_threshold"];
    least = std::min(least.value_or(INT64_MAX), threshold ? threshold.integer64(0) : INT64_MAX);
  }
  return least;
}

std::string items_to_retain(const std::vector<Field>& items, int window) {
  std::vector<std::string> retained;
  size_t user_bytes = 0;
  for (const Field& item : items | std::views::reverse) {
    const std::string_view type = item["type"].string_or_empty();
    const bool is_message = type.empty() || type == "message";
    const std::string_view role = is_message ? item["role"].string_or_empty() : "";
    if (role == "user" || type == "agent_message") {
      user_bytes += to_text(item.json()).size();
      if (user_bytes > window / kWindowTokensPerRetainedByte) continue;
    } else if (role != "developer" && role != "system" && type != "additional_tools" &&
               type != "configuration_update") {
      continue;
    }
    Json kept = item.json();
    if (is_message) kept.update({{"type", "message"}, {"status", "completed"}});
    if (is_message && !item["id"]) kept["id"] = random_id("msg_");
    if (is_message && item["content"].is_string())
      kept["content"] = Json::array({{{"type", "input_text"}, {"text", item["content"].string()}}});
    retained.push_back(to_text(kept));
  }
  return fmt::format("[{}]", fmt::join(retained.rbegin(), retained.rend(), ","));
}

Json compaction_item(const CarriedSummary& summary) {
  const std::string content =
      summary.replaces_turns ? std::string(kWholeHistoryPrefix).append(summary.text) : carry_text(summary.text);
  return {{"id", random_id("cmp_")}, {"type", "compaction"}, {"encrypted_content", content}};
}

std::optional<CarriedSummary> read_compaction(const Field& item) {
  const std::string& type = item["type"].string();
  if (type != "compaction" && type != "compaction_summary" && type != "context_compaction") return std::nullopt;
  const std::string_view content = item["encrypted_content"].string_or_empty();
  if (content.starts_with(kWholeHistoryPrefix)) return CarriedSummary{content.substr(kWholeHistoryPrefix.size()), true};
  const std::string_view summary = carried_text(content);
  return summary.empty() ? std::nullopt : std::optional(CarriedSummary{summary});
}

}  // namespace sluice::api
