#pragma once

// The size at which the model sees a picture. Three rules are in use, and MiniMax has not said which one it trained
// with.

#include "media/picture.h"
#include "media/source.h"

namespace sluice {

enum class ResizeRule {
  kArea,      // the checkpoints' own processor, and transformers: at most 576 tokens, whatever the client asks
  kLongSide,  // MiniMax's contract for those who serve M3
  kAligned,   // vLLM's for M3.1
};

// Both sides are multiples of `step`, the pixels that one token spans. Throws InvalidInput for too narrow a strip.
PictureSize target_size(PictureSize size, const MediaView& view, ResizeRule rule, int step);

}  // namespace sluice
