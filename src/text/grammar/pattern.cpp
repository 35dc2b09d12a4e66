#include "text/grammar/pattern.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "base/fail.h"

namespace sluice {
namespace {

constexpr int kMaxGroupDepth = 64;
constexpr size_t kMaxRewrittenBytes = size_t{1} << 20;
constexpr int64_t kMaxCount = 1'000'000;

Characters just(char32_t character) { return {{character, character}}; }

// For \d, \w and \s.
std::optional<Characters> named_class(int letter) {
  if (letter == 'd') return Characters{{'0', '9'}};
  if (letter == 'w') return Characters{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (letter != 's') return std::nullopt;
  return Characters{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
                    {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
}

class PatternReader {
 public:
  PatternReader(std::string_view regex, Match match, Spelling spelling)
      : whole_(regex), rest_(regex), match_(match), spelling_(spelling) {}

  Pattern read() {
    const std::string regex = alternatives(0);
    if (!rest_.empty()) malformed("a ) that closes nothing");
    return {regex, pieces_ == 1 ? last_run_ : std::nullopt};
  }

 private:
  [[noreturn]] void malformed(std::string_view what) const {
    fail("the regex has {}, at byte {}", what, whole_.size() - rest_.size());
  }
  [[noreturn]] static void unsupported(std::string_view what) {
    throw UnsupportedRegex(fmt::format("the regex has {}, which is not supported", what));
  }

  static void append(std::string& regex, const std::string& more) {
    if (regex.append(more).size() > kMaxRewrittenBytes) fail("the regex is too complex");
  }

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  char32_t next_character() {
    if (rest_.empty()) malformed("an unfinished end");
    utf8proc_int32_t character = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(rest_.data()), std::ssize(rest_), &character);
    if (size <= 0) malformed("bytes that are not UTF-8");
    rest_.remove_prefix(size);
    return character;
  }

  bool at_branch_end() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

  std::string spelled(const Characters& characters) const {
    const std::optional<std::string> regex = characters.regex(spelling_);
    if (!regex) unsupported("a character that cannot be written here");
    return *regex;
  }

  std::string alternatives(int depth) {
    std::string regex = branch(depth);
    while (take("|")) {
      ++pieces_;
      append(regex, "|" + branch(depth));
    }
    return regex;
  }

  // An anchor inside a group counts for the whole of its outermost branch.
  std::string branch(int depth) {
    if (depth == 0) starts_anchored_ = ends_anchored_ = match_ == Match::kWhole;
    if (take("^") || take("\\A")) starts_anchored_ = true;
    std::string regex;
    while (!at_branch_end()) {
      if (take("$") || take("\\Z") || take("\\z")) {
        if (!at_branch_end()) unsupported("an anchor in the middle");
        ends_anchored_ = true;
      } else {
        append(regex, piece(depth));
      }
    }
    if (depth > 0 || (starts_anchored_ && ends_anchored_)) return regex;
    ++pieces_;
    last_run_.reset();
    const std::string anything = spelled(Characters::all()) + "*";
    return (starts_anchored_ ? "" : anything) + regex + (ends_anchored_ ? "" : anything);
  }

  std::string piece(int depth) {
    ++pieces_;
    Run run{.least = 1, .most = 1};
    if (read_count(run)) malformed("a quantifier with nothing to repeat");
    const bool is_group = take("(");
    if (!is_group) run.characters = atom();
    std::string regex = is_group ? group(depth) : spelled(run.characters);
    const bool is_repeated = read_count(run);
    last_run_ = is_group ? std::nullopt : std::optional(run);
    if (!is_repeated) return regex;
    if (!take("?") && take("+")) unsupported("a possessive quantifier");
    return repeated_regex(regex, run.least, run.most);
  }

  std::string group(int depth) {
    if (depth == kMaxGroupDepth) malformed(fmt::format("groups more than {} deep", kMaxGroupDepth));
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) unsupported("a lookahead or a lookbehind");
    if (take("?<") || take("?P<")) {
      while (!take(">")) next_character();
    } else if (!take("?:") && take("?")) {
      unsupported("a group with flags");
    }
    const std::string inside = alternatives(depth + 1);
    if (!take(")")) malformed("a ( that is never closed");
    return "(?:" + inside + ")";
  }

  // A brace that starts no count is an ordinary character.
  bool read_count(Run& run) {
    const char sign = rest_.empty() ? '\0' : rest_[0];
    if (take("*") || take("+") || take("?")) {
      run.least = sign == '+' ? 1 : 0;
      run.most = sign == '?' ? std::optional<int64_t>(1) : std::nullopt;
      return true;
    }
    const std::string_view before = rest_;
    if (!take("{")) return false;
    const std::optional<int64_t> least = number();
    const std::optional<int64_t> most = take(",") ? number() : least;
    if ((!least && !most) || !take("}")) {
      rest_ = before;
      return false;
    }
    if (most && least > most) malformed("a count whose least is above its most");
    if (std::max(least, most) > kMaxCount) unsupported(fmt::format("a count above {}", kMaxCount));
    run.least = least.value_or(0);
    run.most = most;
    return true;
  }

  std::optional<int64_t> number() {
    const size_t digits = std::min(rest_.find_first_not_of("0123456789"), rest_.size());
    int64_t value = INT64_MAX;
    std::from_chars(rest_.begin(), rest_.begin() + digits, value);
    rest_.remove_prefix(digits);
    return digits > 0 ? std::optional(value) : std::nullopt;
  }

  Characters atom() {
    if (take("^")) unsupported("an anchor in the middle");
    if (take(".")) return Characters{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}.complement();
    if (!take("[")) return member();
    const bool negated = take("^");
    Characters characters;
    while (!take("]")) {
      if (rest_.empty()) malformed("a [ that is never closed");
      characters.add(member_or_range());
    }
    return negated ? characters.complement() : characters;
  }

  Characters member_or_range() {
    Characters start = member();
    if (rest_.starts_with("-]") || !take("-")) return start;
    const Characters end = member();
    const std::optional<char32_t> first = start.only();
    const std::optional<char32_t> last = end.only();
    if (first && last) {
      if (*first > *last) malformed("a range that runs backwards");
      return {{*first, *last}};
    }
    start.add(just('-'));
    start.add(end);
    return start;
  }

  Characters member() {
    if (!take("\\")) return just(next_character());
    const char32_t next = next_character();
    const int letter = static_cast<int>(next);
    if (letter > 127 || std::isalnum(letter) == 0) return just(next);
    if (const auto named = named_class(std::tolower(letter)))
      return std::isupper(letter) ? named->complement() : *named;
    if (const size_t place = std::string_view("0tnvfr").find(static_cast<char>(letter)); place != std::string::npos) {
      return just(std::string_view("\0\t\n\v\f\r", 6)[place]);
    }
    if (letter == 'x') return just(hexadecimal(2));
    if (letter != 'u') unsupported(fmt::format("\\{}", static_cast<char>(letter)));
    if (!take("{")) return just(hexadecimal(4));
    const char32_t character = hexadecimal(rest_.find('}'));
    take("}");
    return just(character);
  }

  char32_t hexadecimal(size_t digits) {
    uint32_t value = UINT32_MAX;
    if (digits > rest_.size() ||
        std::from_chars(rest_.begin(), rest_.begin() + digits, value, 16).ptr != rest_.begin() + digits ||
        value > Characters::kLast) {
      malformed("an escape that is not a character's number");
    }
    rest_.remove_prefix(digits);
    return value;
  }

  std::string_view whole_;
  std::string_view rest_;
  Match match_;
  Spelling spelling_;
  bool starts_anchored_ = false;
  bool ends_anchored_ = false;
  int pieces_ = 0;
  std::optional<Run> last_run_;
};

}  // namespace

std::string repeated_regex(const std::string& one, int64_t least, std::optional<int64_t> most) {
  if (most) return fmt::format("{}{{{},{}}}", one, least, *most);
  if (least <= 1) return one + (least == 0 ? "*" : "+");
  return fmt::format("{}{{{}}}{}+", one, least - 1, one);
}

Pattern read_pattern(std::string_view regex, Match match, Spelling spelling) {
  if (regex.size() > kMaxRegexBytes) fail("a regex may be at most {} bytes", kMaxRegexBytes);
  return PatternReader(regex, match, spelling).read();
}

}  // namespace sluice
