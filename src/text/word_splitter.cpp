#include "text/word_splitter.h"

#include <cstdint>
#include <limits>
#include <string>

#include "base/fail.h"
#include "text/pcre.h"

namespace sluice {
namespace {

using pcre::code_units;
using pcre::describe;
using pcre::own;

// PCRE2's \s also matches U+180E, which stopped being white space in Unicode 6.3.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string out;
  while (!pattern.empty()) {
    const std::string_view item = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    if (item == "\\s") {
      out += "\\p{White_Space}";
    } else if (item == "\\S") {
      out += "\\P{White_Space}";
    } else {
      out += item;
    }
    pattern.remove_prefix(item.size());
  }
  return out;
}

pcre2_code* compile(std::string_view pattern) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(code_units(pattern), pattern.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error,
                                   &offset, nullptr);
  if (code == nullptr) fail("the split regex does not compile: {}", describe(error));
  // Where the system forbids executable memory this fails, and PCRE2 finds the same matches with its interpreter.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return code;
}

}  // namespace

WordSplitter::WordSplitter(std::string_view pattern) : code_(compile(with_unicode_spaces(pattern)), pcre2_code_free) {}

void WordSplitter::split(std::string_view text, const std::function<void(std::string_view)>& on_word) const {
  const auto match = own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto context = own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // The pattern may step back once through a whole run of capitals or spaces, which the default limit would cut short.
  pcre2_set_match_limit(context.get(), std::numeric_limits<uint32_t>::max());

  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  for (size_t offset = 0; offset < text.size(); offset = bounds[1]) {
    // PCRE2's UTF-8 check would read the rest of the text again for every word.
    const int status = pcre2_match(code_.get(), code_units(text), text.size(), offset,
                                   PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, match.get(), context.get());
    if (status == PCRE2_ERROR_NOMATCH) return;
    if (status < 0) fail("the tokenizer's split regex failed: {}", describe(status));
    on_word(text.substr(bounds[0], bounds[1] - bounds[0]));
  }
}

}  // namespace sluice
