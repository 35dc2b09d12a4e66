#pragma once

#include <string_view>

#include "media/media_reader.h"

namespace sluice {

// Reads the value of vLLM's --limit-mm-per-prompt: {"image": 8, "video": {"count": 1}}, or image=8,video=1. A kind that
// it leaves out keeps its limit. Throws Error.
void read_media_counts(std::string_view text, MediaOptions& options);

}  // namespace sluice
