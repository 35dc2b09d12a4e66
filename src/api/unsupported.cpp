#include "api/unsupported.h"

#include <fmt/format.h>

#include <array>
#include <span>
#include <string_view>

namespace sluice {
namespace {

struct Unsupported {
  std::string_view key;
  std::string_view harmless;  // the one value that is accepted, as JSON; empty if there is none
};

constexpr auto kGeneration = std::to_array<Unsupported>({
    {"use_beam_search", "false"},
    {"logprob_token_ids", "[]"},
    {"suffix", R"("")"},
    {"prompt_embeds", ""},
});

constexpr auto kConversation = std::to_array<Unsupported>({
    {"echo", "false"},
    {"chat_template", ""},
    {"documents", "[]"},
    {"functions", "[]"},
    {"function_call", R"("none")"},
    {"modalities", R"(["text"])"},
    {"audio", ""},
});

void refuse(const Field& body, std::span<const Unsupported> table) {
  for (const auto& [key, harmless] : table) {
    const Field field = body[key];
    if (!field) continue;
    if (harmless.empty()) field.reject_unsupported("leave it out");
    if (!field.equals(harmless)) field.reject_unsupported(fmt::format("leave it out, or send {}", harmless));
  }
}

}  // namespace

void refuse_unsupported_generation(const Field& body) { refuse(body, kGeneration); }
void refuse_unsupported_conversation(const Field& body) { refuse(body, kConversation); }

}  // namespace sluice
