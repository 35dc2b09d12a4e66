#include "api/fragments.h"

#include <algorithm>
#include <utility>

#include "text/utf8.h"

namespace sluice {

std::vector<std::string> Fragments::push(std::string_view text) {
  held_ += text;
  std::vector<size_t> starts;  // of characters
  for (size_t at = 0; at < held_.size(); ++at) {
    if (starts_character(held_[at])) starts.push_back(at);
  }

  // Enough for a last piece always stays behind.
  std::vector<std::string> pieces;
  size_t first = 0;
  while (starts.size() - first >= 2 * kShortest) {
    const size_t next = std::min(first + kLongest, starts.size() - kShortest);
    pieces.push_back(held_.substr(starts[first], starts[next] - starts[first]));
    first = next;
  }
  if (first > 0) held_.erase(0, starts[first]);
  return pieces;
}

std::string Fragments::finish() { return std::exchange(held_, {}); }

}  // namespace sluice
