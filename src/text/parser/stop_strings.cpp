#include "text/parser/stop_strings.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/pcre.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

constexpr size_t kLookBehind = 64;
constexpr int kMaxMatchSteps = 100'000;  // in one push()

// PCRE2's own limit starts afresh at each position of the text, so steps are counted here.
int spend_step(pcre2_callout_block* /*where*/, void* steps_left) {
  return --*static_cast<int*>(steps_left) < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

// Where the last `most` bytes begin, or the first whole character among them.
size_t start_of_last(std::string_view text, size_t most) {
  size_t start = text.size() - std::min(most, text.size());
  while (start < text.size() && !starts_character(text[start])) ++start;
  return start;
}

}  // namespace

size_t StopStrings::Matcher::advance(size_t matched, char byte) const {
  while (matched > 0 && stop[matched] != byte) matched = border[matched];
  return stop[matched] == byte ? matched + 1 : matched;
}

StopStrings::StopStrings(std::vector<std::string> stops, bool keep) : keep_(keep) {
  std::erase(stops, "");
  std::ranges::sort(stops, std::greater(), &std::string::size);
  std::vector<Matcher> matchers;
  for (std::string& stop : stops) {
    Matcher matcher{.stop = std::move(stop), .border = {0, 0}};
    for (size_t i = 1; i < matcher.stop.size(); ++i) {
      matcher.border.push_back(matcher.advance(matcher.border.back(), matcher.stop[i]));
    }
    matchers.push_back(std::move(matcher));
  }
  matchers_ = std::move(matchers);
}

std::string StopStrings::push(std::string_view text) {
  if (found_) return {};
  matched_.resize(matchers_.size());
  for (const char byte : text) {
    held_ += byte;
    for (size_t index = 0; index < matchers_.size(); ++index) {
      const Matcher& matcher = matchers_[index];
      matched_[index] = matcher.advance(matched_[index], byte);
      if (matched_[index] == matcher.stop.size()) {
        found_ = matcher.stop;
        if (!keep_) held_.resize(held_.size() - matcher.stop.size());
        return finish();
      }
    }
  }
  const size_t undecided = matched_.empty() ? 0 : std::ranges::max(matched_);
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

std::string StopStrings::finish() {
  matched_.clear();
  return std::exchange(held_, {});
}

struct StopPatterns::Compiled {
  std::vector<pcre::Owned<pcre2_code>> codes;
  std::string field;
};

StopPatterns::StopPatterns(const std::vector<std::string>& patterns, std::string field) {
  auto compiled = std::make_shared<Compiled>();
  for (const std::string& pattern : patterns) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(pcre::code_units(pattern), pattern.size(),
                      PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | PCRE2_AUTO_CALLOUT, &error, &offset, nullptr);
    if (code == nullptr) {
      throw InvalidInput(field, fmt::format("{} is not a regex: {} at byte {}", field, pcre::describe(error), offset));
    }
    compiled->codes.push_back(pcre::own(code, pcre2_code_free));
  }
  compiled->field = std::move(field);
  if (!patterns.empty()) compiled_ = std::move(compiled);
}

std::string StopPatterns::push(std::string_view text, bool keep) {
  if (!compiled_) return std::string(text);
  if (found_) return {};
  recent_ += text;

  const auto match = pcre::own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const auto context = pcre::own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  int steps_left = kMaxMatchSteps;
  pcre2_set_callout(context.get(), spend_step, &steps_left);
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());

  size_t undecided = recent_.size();
  std::optional<std::pair<size_t, size_t>> first;  // a match's end and start
  for (const auto& code : compiled_->codes) {
    const int status = pcre2_match(code.get(), pcre::code_units(recent_), recent_.size(), released_,
                                   PCRE2_PARTIAL_SOFT | PCRE2_NOTEMPTY, match.get(), context.get());
    if (status >= 0) {
      const std::pair<size_t, size_t> span(bounds[1], bounds[0]);
      first = std::min(first.value_or(span), span);
    } else if (status == PCRE2_ERROR_PARTIAL) {
      undecided = std::min(undecided, bounds[0]);
    } else if (status != PCRE2_ERROR_NOMATCH) {
      throw InvalidInput(compiled_->field, fmt::format("{} takes too many steps to match", compiled_->field));
    }
  }
  if (first) {
    const auto [end, start] = *first;
    found_ = recent_.substr(start, end - start);
    recent_.resize(keep ? end : start);
    return finish();
  }

  undecided = std::max({undecided, released_, start_of_last(recent_, kLongestMatch)});
  std::string passed = recent_.substr(released_, undecided - released_);
  const size_t forgotten = start_of_last(std::string_view(recent_).substr(0, undecided), kLookBehind);
  recent_.erase(0, forgotten);
  released_ = undecided - forgotten;
  return passed;
}

std::string StopPatterns::finish() { return std::exchange(recent_, {}).erase(0, std::exchange(released_, 0)); }

}  // namespace sluice::text
