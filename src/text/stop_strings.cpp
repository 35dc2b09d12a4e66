#include "text/stop_strings.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace sluice {

void StopStrings::Matcher::advance(char byte) {
  while (matched > 0 && stop[matched] != byte) matched = border[matched];
  if (stop[matched] == byte) ++matched;
}

StopStrings::StopStrings(std::vector<std::string> stops, bool keep) : keep_(keep) {
  std::erase(stops, "");
  std::ranges::sort(stops, std::greater(), &std::string::size);
  for (std::string& stop : stops) {
    Matcher matcher{.stop = std::move(stop), .border = {0, 0}};
    for (size_t i = 1; i < matcher.stop.size(); ++i) {
      matcher.advance(matcher.stop[i]);
      matcher.border.push_back(matcher.matched);
    }
    matcher.matched = 0;
    matchers_.push_back(std::move(matcher));
  }
}

std::string StopStrings::push(std::string_view text) {
  if (found_) return {};
  for (const char byte : text) {
    held_ += byte;
    for (Matcher& matcher : matchers_) {
      matcher.advance(byte);
      if (matcher.matched == matcher.stop.size()) {
        found_ = matcher.stop;
        if (!keep_) held_.resize(held_.size() - matcher.matched);
        return finish();
      }
    }
  }
  size_t undecided = 0;
  for (const Matcher& matcher : matchers_) undecided = std::max(undecided, matcher.matched);
  std::string released = held_.substr(0, held_.size() - undecided);
  held_.erase(0, released.size());
  return released;
}

std::string StopStrings::finish() {
  for (Matcher& matcher : matchers_) matcher.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace sluice
