#include "server/access/api_keys.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <memory>
#include <sstream>
#include <system_error>

#include "base/digest.h"
#include "base/fail.h"
#include "base/input_file.h"
#include "base/strings.h"
#include "base/units.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxFileBytes = kMiB;
constexpr std::string_view kKeySettings = "name=NAME, max-requests=N, tokens-per-minute=N and priority=N";

// Takes a time that depends on the length of `offered` alone, so a guess teaches nothing about the key.
bool same_secret(std::string_view offered, std::string_view key) {
  volatile size_t difference = offered.size() ^ key.size();
  for (size_t index = 0; index < offered.size(); ++index) {
    difference = difference | static_cast<unsigned char>(offered[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return start == std::string::npos ? std::string_view() : std::string_view(authorization).substr(start);
}

// As in SLUICE_API_KEY=abc or api_key: abc. Base64 has = only at its end, and a key such as id:1234 is left alone.
bool starts_with_a_name(std::string_view text) {
  const size_t sign = text.find_first_of("=:");
  if (sign == std::string_view::npos) return false;
  const std::string name = in_lower_case(text.substr(0, sign));
  if (text.find_first_not_of('=', sign) == std::string_view::npos) return name.ends_with("_key");
  return std::ranges::any_of(std::array{"key", "token", "secret", "password"},
                             [&name](const char* word) { return name.find(word) != std::string::npos; });
}

// What was probably meant to go round a key and not into it. Taken as a key, it would refuse the one that clients have.
std::string_view wrapping_of(std::string_view text) {
  const auto opens_with = [text](std::string_view marks) { return text.find_first_of(marks) == 0; };
  if (text.starts_with("${") || text.starts_with("$(")) return "a variable or command that was not expanded";
  if (opens_with("[{<") && text.find_first_of("]}>\"") != std::string_view::npos) return "brackets or JSON";
  if (starts_with_a_name(text)) return "a name before the key, as in NAME=KEY";
  if (opens_with("\"'`") || text.starts_with("“") || text.starts_with("‘")) return "quotes";
  if (in_lower_case(text).starts_with("bearer ")) return "the word Bearer";
  if (text.find(" #") != std::string_view::npos) return "a comment after the key";
  if (text.find_first_of(",;") != std::string_view::npos) return "a comma or semicolon, as a list of keys would";
  return {};
}

// Where the words of the form `setting=value` begin, at the end of a line.
size_t start_of_settings(std::string_view line) {
  for (;;) {
    const size_t space = line.find_last_of(" \t");
    if (space == std::string_view::npos) return line.size();
    const size_t sign = line.find_first_not_of("abcdefghijklmnopqrstuvwxyz-_", space + 1);
    if (sign == std::string_view::npos || sign == space + 1 || line[sign] != '=') return line.size();
    line = line.substr(0, line.find_last_not_of(" \t", space) + 1);
  }
}

// Returns the name. A word that is no setting may be a second key, so it is not quoted.
std::string read_key_settings(const std::string& settings, std::string_view source, api::KeyLimits& limits) {
  constexpr size_t kMaxNameBytes = 64;
  constexpr int kMost = 1'000'000'000;
  std::string name;
  std::istringstream words(settings);
  for (std::string word; words >> word;) {
    std::string setting = word.substr(0, word.find('='));
    const std::string value = word.substr(setting.size() + 1);
    std::ranges::replace(setting, '_', '-');
    const auto number = [&](int least) {
      int read = 0;
      const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), read);
      if (error != std::errc() || end != value.data() + value.size() || read < least || read > kMost) {
        fail("{}: {} must be a whole number from {} to {}", source, setting, least, kMost);
      }
      return read;
    };
    if (setting == "name") {
      if (value.empty() || value.size() > kMaxNameBytes || value.find_first_of("\"'") != std::string::npos) {
        fail("{}: a name is one word of up to {} bytes, without quotes", source, kMaxNameBytes);
      }
      name = value;
    } else if (setting == "max-requests") {
      limits.requests = number(1);
    } else if (setting == "tokens-per-minute") {
      limits.tokens_per_minute = number(1);
    } else if (setting == "priority") {
      limits.priority = number(-kMost);
    } else {
      fail("{} has an unknown setting; a key may be followed by {}", source, kKeySettings);
    }
  }
  return name;
}

std::string account_id(const std::string& name, const std::string& secret) {
  return name.empty() ? ' ' + secret : name;
}

}  // namespace

void ApiKeys::add(std::string_view line, std::string_view source) {
  const std::string secret(line.substr(0, start_of_settings(line)));
  if (const std::string_view wrapping = wrapping_of(secret); !wrapping.empty()) {
    fail("{} has {}; give each key by itself", source, wrapping);
  }
  if (secret.empty() || !std::ranges::all_of(secret, [](char letter) { return letter > ' ' && letter <= '~'; })) {
    fail("{}: a key must be one or more printable ASCII characters, with no spaces; it may be followed by {}", source,
         kKeySettings);
  }
  // Such a line would otherwise make a key that anyone could guess.
  if (secret.starts_with("name=")) fail("{} starts with a name; write the key first, as in KEY name=NAME", source);

  Key key{.settings = std::string(trimmed(line.substr(secret.size())))};
  const std::string name = read_key_settings(key.settings, source, key.limits);
  if (const auto earlier = keys_.find(secret); earlier != keys_.end()) {
    if (earlier->second.settings != key.settings) fail("{} repeats an earlier key, with other settings", source);
    return;
  }
  key.account = accounts_.try_emplace(account_id(name, secret), std::make_shared<api::Account>(name)).first->second;
  key.cache_scope = std::async(std::launch::deferred, [secret] { return to_hex(password_digest(secret)); });
  keys_.emplace(secret, std::move(key));
}

void ApiKeys::add_lines(std::string_view text, std::string_view source) {
  bool has_key = false;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = trimmed(take_line(text));
    if (line.empty() || line.starts_with('#')) continue;
    add(line, fmt::format("{}, line {}", source, number));
    has_key = true;
  }
  if (!has_key) fail("{} holds no key", source);
}

// Read to its end rather than by its size, since secrets often come through a pipe.
void ApiKeys::add_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string text(kMaxFileBytes + 1, '\0');
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    fail("cannot read keys from {}: {}", path, std::generic_category().message(errno));
  }
  if (text.size() > kMaxFileBytes) fail("{}: a file of keys may have {} at most", path, format_bytes(kMaxFileBytes));
  add_lines(decode_text(std::move(text), path), path);
}

void ApiKeys::take_over_from(const ApiKeys& earlier) {
  for (auto& [secret, key] : keys_) {
    const std::string id = account_id(key.account->name(), secret);
    if (earlier.accounts_.contains(id)) key.account = accounts_[id] = earlier.accounts_.at(id);
    if (earlier.keys_.contains(secret)) key.cache_scope = earlier.keys_.at(secret).cache_scope;
  }
}

bool ApiKeys::shares_a_key_with(const ApiKeys& other) const {
  return std::ranges::any_of(keys_, [&](const auto& key) { return other.keys_.contains(key.first); });
}

const ApiKeys::Key* ApiKeys::admit(const RequestHead& head) const {
  for (const std::string_view offered : {bearer_token(head.authorization), std::string_view(head.x_api_key)}) {
    const auto found = std::ranges::find_if(keys_, [&](const auto& key) { return same_secret(offered, key.first); });
    if (found != keys_.end()) return &found->second;
  }
  return nullptr;
}

api::Accounts ApiKeys::accounts() const {
  api::Accounts accounts;
  accounts.reserve(accounts_.size());
  for (const auto& [id, account] : accounts_) accounts.push_back(account);
  return accounts;
}

}  // namespace sluice::server
