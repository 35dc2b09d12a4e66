#include "hub/settings.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <initializer_list>
#include <optional>

#include "base/fail.h"
#include "base/input_file.h"
#include "base/strings.h"
#include "hub/listing.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestNamePart = 96;

bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return !part.empty() && part.size() <= kLongestNamePart && is_word(part.front()) && is_word(part.back()) &&
         std::ranges::all_of(part, [&](char letter) { return is_word(letter) || letter == '-' || letter == '.'; }) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

// The first that is set and not empty.
std::optional<std::string> variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

bool is_switched_on(std::initializer_list<const char*> names) {
  const std::string value = variable(names).value_or("");
  return std::ranges::any_of(std::array{"1", "on", "yes", "true"},
                             [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

std::optional<fs::path> home_folder() {
  if (const auto home = variable({"HOME"})) return *home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? std::optional<fs::path>(user->pw_dir) : std::nullopt;
}

// No shell has expanded the tilde of a value from a unit file or a Dockerfile.
std::optional<fs::path> path_variable(std::initializer_list<const char*> names) {
  const std::optional<std::string> value = variable(names);
  if (!value) return std::nullopt;
  if (const auto home = home_folder(); home && (*value + '/').starts_with("~/")) {
    return home->string() + value->substr(1);
  }
  return fs::absolute(*value);
}

std::optional<fs::path> client_home() {
  if (auto chosen = path_variable({"HF_HOME"})) return chosen;
  if (const auto caches = path_variable({"XDG_CACHE_HOME"})) return *caches / "huggingface";
  if (const auto home = home_folder()) return *home / ".cache/huggingface";
  return std::nullopt;
}

std::string checked_token(std::string_view text, const std::string& source) {
  std::string token(trimmed(text));
  if (!std::ranges::all_of(token, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    fail("{} does not hold a token, which is printable ASCII without spaces", source);
  }
  return token;
}

std::string find_token(const std::optional<fs::path>& home) {
  if (is_switched_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (const auto token = variable({name})) return checked_token(*token, name);
  }
  const fs::path file = path_variable({"HF_TOKEN_PATH"}).value_or(home ? *home / "token" : "");
  // In a shared HF_HOME, the file is often another user's.
  return access(file.c_str(), R_OK) == 0 ? checked_token(read_text_file(file), file) : "";
}

}  // namespace

std::optional<HubName> parse_hub_name(std::string_view text) {
  if (const size_t colon = text.find(':'); colon != std::string_view::npos) {
    const size_t end = std::min(text.find('@', colon), text.size());
    const std::string_view quantisation = text.substr(colon + 1, end - colon - 1);
    const std::string rest = std::string(text.substr(0, colon)).append(text.substr(end));
    if (!is_name_part(quantisation) || rest.find(':') != std::string::npos) return std::nullopt;
    std::optional<HubName> name = parse_hub_name(rest);
    if (name) name->quantisation = quantisation;
    return name;
  }
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_name_part(repository.substr(0, slash)) ||
      !is_name_part(repository.substr(slash + 1))) {
    return std::nullopt;
  }
  HubName name{std::string(repository)};
  if (at != std::string_view::npos) name.revision = text.substr(at + 1);
  return is_plain_path(name.revision) ? std::optional(name) : std::nullopt;
}

HubSettings read_hub_settings() {
  const std::optional<fs::path> home = client_home();
  const std::optional<fs::path> cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  if (!home && !cache) fail("there is no home folder for the Hugging Face cache: set HF_HOME");

  std::string endpoint = variable({"HF_ENDPOINT"}).value_or("https://huggingface.co");
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    fail("HF_ENDPOINT is '{}', but must start with https:// or http://", endpoint);
  }
  return {.endpoint = endpoint,
          .token = find_token(home),
          .cache = cache ? *cache : *home / "hub",
          .offline = is_switched_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})};
}

}  // namespace sluice::hub
