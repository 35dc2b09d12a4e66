#include "eval/patterns.h"

#include <algorithm>

#include "base/fail.h"
#include "base/pcre.h"
#include "text/json/json.h"
#include "text/utf8.h"

namespace sluice::eval {
namespace {

auto compile_pattern(std::string_view pattern) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(pcre::code_units(pattern), pattern.size(), PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) fail("the pattern {} is malformed: {}", pattern, pcre::describe(error));
  return pcre::own(code, pcre2_code_free);
}

}  // namespace

std::vector<std::string> all_matches(std::string_view text, std::string_view pattern) {
  const auto code = compile_pattern(pattern);
  const auto match = pcre::own(pcre2_match_data_create_from_pattern(code.get(), nullptr), pcre2_match_data_free);
  const size_t* bounds = pcre2_get_ovector_pointer(match.get());
  std::vector<std::string> found;
  for (size_t from = 0; from < text.size(); from = bounds[1]) {
    const uint32_t options = PCRE2_NOTEMPTY | (from > 0 ? PCRE2_NO_UTF_CHECK : 0);
    const int groups =
        pcre2_match(code.get(), pcre::code_units(text), text.size(), from, options, match.get(), nullptr);
    if (groups <= 0) break;
    const size_t* kept = groups > 1 ? bounds + 2 : bounds;
    found.emplace_back(text.substr(kept[0], kept[1] - kept[0]));
  }
  return found;
}

std::optional<std::string> last_match(std::string_view text, std::string_view pattern) {
  std::vector<std::string> found = all_matches(text, pattern);
  return found.empty() ? std::nullopt : std::optional(std::move(found.back()));
}

std::string replace_matches(std::string_view text, std::string_view pattern, std::string_view with) {
  const auto code = compile_pattern(pattern);
  std::string result;
  size_t size = text.size() + 1;
  int outcome = PCRE2_ERROR_NOMEMORY;
  while (outcome == PCRE2_ERROR_NOMEMORY) {  // which sets the size that is needed
    result.resize(size);
    outcome = pcre2_substitute(
        code.get(), pcre::code_units(text), text.size(), 0, PCRE2_SUBSTITUTE_GLOBAL | PCRE2_SUBSTITUTE_OVERFLOW_LENGTH,
        nullptr, nullptr, pcre::code_units(with), with.size(), reinterpret_cast<PCRE2_UCHAR*>(result.data()), &size);
  }
  return outcome > 0 ? result.substr(0, size) : std::string(text);
}

std::string excerpt(std::string_view text, size_t most_bytes) {
  size_t size = std::min(text.size(), most_bytes);
  while (size > 0 && size < text.size() && !text::starts_character(text[size])) --size;
  return text::json_string(text::repair_utf8(text.substr(0, size))) + (size < text.size() ? "..." : "");
}

std::optional<std::string> last_box(std::string_view text) {
  const auto box = last_match(text, R"((?s)\\(?:boxed|fbox)\s*(\{(?:[^{}\\]++|\\.|(?1))*+\}))");
  return box ? std::optional(box->substr(1, box->size() - 2)) : std::nullopt;
}

}  // namespace sluice::eval
