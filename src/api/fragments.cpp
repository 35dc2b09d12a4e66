#include "api/fragments.h"

#include <algorithm>
#include <utility>

namespace sluice {

std::vector<std::string> Fragments::push(std::string_view text) {
  held_ += text;
  std::vector<size_t> starts;  // of characters
  for (size_t at = 0; at < held_.size(); ++at) {
    if ((static_cast<unsigned char>(held_[at]) & 0xC0) != 0x80) starts.push_back(at);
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
