#pragma once

// The benchmark of the vision tower: an image of noise, as nearly square as its number of tokens allows.

#include "cli/bench_runs.h"

namespace sluice {

// The timing's seconds are the encoding's alone, from the pixels in host memory to the rows there.
struct VisionTiming {
  Timing encoding;
  double first_token_seconds = 0;
  double flops = 0;
};

// Throws unless the checkpoint has a tower that takes such an image.
void require_image_of(const Checkpoint& checkpoint, int tokens);
VisionTiming time_image(BenchRuns& runs, const Checkpoint& checkpoint, int tokens, uint64_t seed);

}  // namespace sluice
