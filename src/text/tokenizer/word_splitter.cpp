#include "text/tokenizer/word_splitter.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <vector>

#include "base/fail.h"
#include "base/pcre.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

using pcre::code_units, pcre::describe, pcre::own;
using CodePoint = utf8proc_int32_t;

struct Range {
  CodePoint first;
  CodePoint last;
};

// Characters from Unicode 10 to 17 that reorder, compose or decompose. To Unicode 9 they are unassigned, so they stay
// as they are and nothing moves or combines across them. Unicode never changes how older characters normalize, so this
// is the whole difference. U+11A7 is old and just as inert, but utf8proc 2.8 deletes it after a Hangul syllable.
constexpr auto kInert = std::to_array<Range>({
    {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},   {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},
    {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},   {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1ADD},
    {0x1AE0, 0x1AEB},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C9, 0x105C9}, {0x105E4, 0x105E4},
    {0x10D24, 0x10D27}, {0x10D69, 0x10D6D}, {0x10EAB, 0x10EAC}, {0x10EFA, 0x10EFB}, {0x10EFD, 0x10EFF},
    {0x10F46, 0x10F50}, {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x11383, 0x11383},
    {0x11385, 0x11385}, {0x1138E, 0x1138E}, {0x11391, 0x11391}, {0x113B8, 0x113B8}, {0x113BB, 0x113BB},
    {0x113C2, 0x113C2}, {0x113C5, 0x113C5}, {0x113C7, 0x113C9}, {0x113CE, 0x113D0}, {0x1145E, 0x1145E},
    {0x11839, 0x1183A}, {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193D, 0x1193E}, {0x11943, 0x11943},
    {0x119E0, 0x119E0}, {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42},
    {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x1611E, 0x16129}, {0x1612F, 0x1612F},
    {0x16D67, 0x16D6A}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE},
    {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF}, {0x1E5EE, 0x1E5EF}, {0x1E6E3, 0x1E6E3}, {0x1E6E6, 0x1E6E6},
    {0x1E6EE, 0x1E6EF}, {0x1E6F5, 0x1E6F5},
});

// Nothing below this changes, or combines with what comes before it.
constexpr CodePoint kFirstCombiningMark = 0x300;
constexpr uint8_t kFirstCombiningLeadByte = 0xCC;

bool is_inert(CodePoint code) {
  const auto* range = std::ranges::lower_bound(kInert, code, {}, &Range::last);
  return range != kInert.end() && range->first <= code;
}

int combining_class(CodePoint code) { return utf8proc_get_property(code)->combining_class; }

// Characters that may affect one another.
class Segment {
 public:
  explicit Segment(std::string& out) : out_(out) {}

  void add(CodePoint code) {
    constexpr size_t kLongCodes = 1024;
    std::array<CodePoint, 4> parts{};  // no canonical decomposition is longer
    const auto count = utf8proc_decompose_char(code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    // Nothing moves across a starter, which combines only with the character just before it.
    if (codes_.size() >= kLongCodes && combining_class(parts[0]) == 0) flush(/*kept=*/1);
    codes_.insert(codes_.end(), parts.begin(), parts.begin() + count);
  }

  // Writes out all but the last `kept` characters.
  void flush(int kept = 0) {
    sort_marks();
    codes_.resize(utf8proc_normalize_utf32(codes_.data(), std::ssize(codes_),
                                           static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
    const auto end = codes_.end() - kept;
    for (auto code = codes_.begin(); code != end; ++code) append_code(out_, *code);
    codes_.erase(codes_.begin(), end);
  }

 private:
  // Marks of one class keep their order. utf8proc's own sort takes quadratic time on a long run of marks.
  void sort_marks() {
    for (auto first = codes_.begin(); first != codes_.end();) {
      const auto last = std::ranges::find(first + 1, codes_.end(), 0, combining_class);
      if (!std::ranges::is_sorted(first, last, {}, combining_class)) {
        std::map<int, std::vector<CodePoint>> by_class;
        for (auto code = first; code != last; ++code) by_class[combining_class(*code)].push_back(*code);
        for (const auto& [rank, marks] : by_class) first = std::ranges::copy(marks, first).out;
      }
      first = last;
    }
  }

  std::string& out_;
  std::vector<CodePoint> codes_;
};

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

std::string to_nfc(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  Segment segment(out);
  while (!text.empty()) {
    // Copy up to the next character that may change, less the one before it, which it may combine with.
    size_t plain = 0;
    while (plain < text.size() && static_cast<uint8_t>(text[plain]) < kFirstCombiningLeadByte) ++plain;
    if (plain > 0 && plain < text.size()) plain -= static_cast<uint8_t>(text[plain - 1]) < 0x80 ? 1 : 2;
    out += text.substr(0, plain);
    text.remove_prefix(plain);

    for (bool first = true; !text.empty(); first = false) {
      std::string_view rest = text;
      const CodePoint code = take_code(rest);
      if (code < kFirstCombiningMark && !first) break;
      if (is_inert(code)) {
        segment.flush();
        append_code(out, code);
      } else {
        segment.add(code);
      }
      text = rest;
    }
    segment.flush();
  }
  return out;
}

size_t nfc_growth(std::string_view text) {
  constexpr size_t kPieceBytes = 4096;
  size_t growth = 0;
  for (size_t size = 0; !text.empty(); text.remove_prefix(size)) {
    size = std::min(kPieceBytes, text.size());
    while (size < text.size() && !starts_character(text[size])) ++size;
    const std::string_view piece = text.substr(0, size);
    uint8_t highest = 0;  // without a branch for each byte, since an image's base64 comes this way
    for (const uint8_t byte : piece) highest = std::max(highest, byte);
    if (highest >= kFirstCombiningLeadByte) growth += std::max(to_nfc(piece).size(), size) - size;
  }
  return growth;
}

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

}  // namespace sluice::text
