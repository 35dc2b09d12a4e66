#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "base/numeric.h"

namespace sluice {

// A key for each whole block of a prompt. It covers all that the block's page depends on: the salt, the block's tokens
// and, through the key before it, every earlier token. Whatever else a block comes to depend on, such as an image, is
// one more field of its digest.
std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt);

}  // namespace sluice
