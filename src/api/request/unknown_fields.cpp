#include "api/request/unknown_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "api/errors.h"
#include "base/strings.h"

namespace sluice::api {
namespace {

// What OpenAI's and Anthropic's libraries, Claude Code, Codex and vLLM's clients send, and Sluice has no use for.
// clang-format off
constexpr auto kIgnoredAtTop = std::to_array<std::string_view>({
    "access_programs", "add_special_tokens", "background_options", "betas", "billing_policy", "cache_control",
    "client_metadata", "container", "context_compression", "continuation_id",
    "diagnostics", "fallback_credit_token", "fallbacks", "inference_geo", "max_tool_calls", "metadata",
    "moderation", "personality", "prediction", "prefill", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "resumption", "routing_key", "safety_identifier", "server_timeout_minutes",
    "service_tier", "speed", "storage_routing", "store", "stream_options", "top_logprobs", "truncation", "user",
    "verbosity"});
// Inside other fields. Most are parts of a reply, which come back as history.
constexpr auto kIgnoredInside = std::to_array<std::string_view>({
    "allowed_callers", "annotations", "audio", "block_binding", "cache_control", "caller", "citations", "context",
    "data", "deadline", "defer_loading", "description", "eager_input_streaming", "encrypted_content", "experimental",
    "file", "format", "generate_summary", "id", "include_obfuscation", "index", "input_examples", "logprobs",
    "media_type", "mode", "name", "output_schema", "parsed", "parsed_arguments", "phase", "prompt_cache_breakpoint",
    "reasoning", "reasoning_details", "refusal", "signature", "status", "strict", "summary", "task_budget",
    "toolset_name", "verbosity"});
// clang-format on

// Finding a suggestion takes far longer than parsing a key.
constexpr size_t kMostSearches = 64;

// Walks a body beside the names that its readers asked for.
class UnknownNameFinder {
 public:
  UnknownNameFinder(std::string_view api, std::set<std::string>& logged, std::mutex& mutex)
      : api_(api), logged_(logged), mutex_(mutex) {}

  std::vector<std::string> warnings;

  void visit(const Json& value, const AskedNames& asked, const std::string& path) {
    if (asked.free_form || asked.members.empty()) return;
    if (value.is_array()) {
      for (const Json& item : value) visit(item, asked, path);
    }
    if (!value.is_object()) return;
    const std::span<const std::string_view> ignored =
        path.empty() ? std::span<const std::string_view>(kIgnoredAtTop) : kIgnoredInside;
    // Parts, blocks and tools come in ever more types. Those that are skipped have fields of their own.
    const bool only_misspellings = !path.empty() && value.contains("type");
    for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
      if (const auto known = asked.members.find(key); known != asked.members.end()) {
        if (member.is_structured()) visit(member, known->second, path + key + '.');
      } else if (!member.is_null() && std::ranges::find(ignored, key) == ignored.end()) {
        note(path, key, asked, only_misspellings);
      }
    }
  }

 private:
  void note(const std::string& path, const std::string& key, const AskedNames& asked, bool only_misspellings) {
    if (warnings.size() >= UnknownFields::kMostForOneRequest || searched_.size() == kMostSearches) return;
    const std::string name = fmt::format("{} of a {} request", in_quotes(path + key), api_);
    const std::lock_guard lock(mutex_);
    if (logged_.size() == UnknownFields::kMostNames || logged_.contains(name) || !searched_.insert(name).second) return;

    std::vector<std::string> known;
    known.reserve(asked.members.size());
    for (const auto& member : asked.members) known.push_back(member.first);
    const std::string nearest = suggestion(key, known);
    if (only_misspellings && nearest.empty()) return;
    logged_.insert(name);
    warnings.push_back(fmt::format("the field {} is unknown, and is ignored{}", name, nearest));
    if (logged_.size() == UnknownFields::kMostNames) warnings.emplace_back("further unknown fields will not be logged");
  }

  std::string_view api_;
  std::set<std::string>& logged_;
  std::mutex& mutex_;
  std::set<std::string> searched_;
};

}  // namespace

std::vector<std::string> UnknownFields::warnings_for(const Field& body, std::string_view api) {
  UnknownNameFinder finder(api, logged_, mutex_);
  finder.visit(body.json(), body.asked_names(), "");
  return std::move(finder.warnings);
}

}  // namespace sluice::api
