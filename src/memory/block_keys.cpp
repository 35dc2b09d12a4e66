#include "memory/block_keys.h"

#include "base/architecture.h"

namespace sluice {

std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt) {
  std::vector<Digest> keys(prompt.size() / kBlockTokens);
  Digest before = Digester().text(salt).finish();
  for (Digest& key : keys) {
    before = key = Digester().value(before).bytes(std::as_bytes(prompt.first(kBlockTokens))).finish();
    prompt = prompt.subspan(kBlockTokens);
  }
  return keys;
}

}  // namespace sluice
