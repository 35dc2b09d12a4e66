#include "text/grammar/schema_regex.h"

#include "base/fail.h"
#include "base/pcre.h"
#include "text/grammar/pattern.h"
#include "text/grammar/work_limit.h"

namespace sluice::text::schema_regex {
namespace {

constexpr uint32_t kMaxBacktrackingKib = 64 * 1024;

// ECMAScript takes the hyphen in [\w-.] for itself, and PCRE2 refuses it.
std::string with_hyphens_escaped(std::string_view pattern) {
  const auto is_class_at = [&](size_t at) {
    return at + 1 < pattern.size() && pattern[at] == '\\' &&
           std::string_view("dDsSwW").find(pattern[at + 1]) != std::string_view::npos;
  };
  std::string escaped;
  bool follows_class = false;
  for (size_t at = 0, size = 0; at < pattern.size(); at += size) {
    size = pattern[at] == '\\' ? 2 : 1;
    if (pattern[at] == '-' && (follows_class || is_class_at(at + 1))) escaped += '\\';
    escaped += pattern.substr(at, size);
    follows_class = is_class_at(at);
  }
  return escaped;
}

}  // namespace

regex::regex(const std::string& pattern, Syntax /*syntax*/) {
  if (pattern.size() > kMaxRegexBytes) fail("a regex may be at most {} bytes", kMaxRegexBytes);
  const auto context = pcre::own(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_ANYCRLF);
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_ALT_BSUX | PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES |
                                                     PCRE2_EXTRA_ASCII_BSD | PCRE2_EXTRA_ASCII_BSW);
  // PCRE2's own limit on steps starts again at each place in the text, so callouts watch the time.
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_ALLOW_EMPTY_CLASS | PCRE2_DOLLAR_ENDONLY |
                                PCRE2_MATCH_UNSET_BACKREF | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT;
  const std::string source = with_hyphens_escaped(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(pcre::code_units(source), source.size(), kOptions, &error, &offset, context.get());
  if (code == nullptr) fail("the pattern {:?} cannot be read: {}", pattern.substr(0, 80), pcre::describe(error));
  code_ = pcre::own(code, pcre2_code_free);
}

bool regex_search(std::string_view text, const regex& pattern) {
  const auto context = pcre::own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  const auto match = pcre::own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  pcre2_set_heap_limit(context.get(), kMaxBacktrackingKib);
  pcre2_set_callout(
      context.get(),
      [](pcre2_callout_block*, void*) { return WorkLimit::is_out_of_time() ? PCRE2_ERROR_MATCHLIMIT : 0; }, nullptr);
  const int result = pcre2_match(static_cast<const pcre2_code*>(pattern.code_.get()), pcre::code_units(text),
                                 text.size(), 0, 0, match.get(), context.get());
  if (result < PCRE2_ERROR_NOMATCH) fail("a `pattern` is too costly to match: {}", pcre::describe(result));
  return result >= 0;
}

}  // namespace sluice::text::schema_regex
