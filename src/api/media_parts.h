#pragma once

// Images and videos in the three APIs' spellings. Nothing here looks inside one.

#include <optional>

#include "api/field.h"
#include "text/conversation.h"

namespace sluice {

// Each gives nothing for a part of another type, and for one that only names a stored file.

// Chat's `image_url` and `video_url`, and Responses' `input_image` and `input_video`. Clients mix them up.
std::optional<ContentPart> read_openai_media(const Field& part);
// `image` and `video` blocks.
std::optional<ContentPart> read_anthropic_media(const Field& block);

}  // namespace sluice
