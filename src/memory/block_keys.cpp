#include "memory/block_keys.h"

#include <map>

#include "base/architecture.h"

namespace sluice {

std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt,
                               std::span<const PlacedMedia> media) {
  std::multimap<size_t, std::pair<const MediaSegment*, int>> groups;  // by the block that they start in
  for (const auto& [segment, starts] : media) {
    for (const int start : starts) groups.emplace(start / kBlockTokens, std::pair(segment.get(), start));
  }
  std::vector<Digest> keys(prompt.size() / kBlockTokens);
  Digest before = Digester().text(salt).finish();
  for (size_t block = 0; block < keys.size(); ++block) {
    Digester digester;
    digester.value(before).bytes(std::as_bytes(prompt.subspan(block * kBlockTokens, kBlockTokens)));
    for (auto [group, end] = groups.equal_range(block); group != end; ++group) {
      digester.value(group->second.first->digest()).value(group->second.second);
    }
    before = keys[block] = digester.finish();
  }
  return keys;
}

}  // namespace sluice
