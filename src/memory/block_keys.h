#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "base/media_segment.h"
#include "base/numeric.h"

namespace sluice {

// A key for each whole block of a prompt. It covers all that the block's page depends on: the salt, the block's tokens,
// any media that starts in it and, through the key before it, everything earlier.
std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt,
                               std::span<const PlacedMedia> media = {});

}  // namespace sluice
