#include "cli/bench_vision.h"

#include <cmath>
#include <utility>

#include "base/fail.h"
#include "checkpoint/tower.h"

namespace sluice {
namespace {

std::shared_ptr<const MediaSegment> noise(const VisionInput& input, int tokens, uint64_t seed) {
  auto rows = static_cast<int>(std::sqrt(tokens));
  while (tokens % rows != 0) --rows;
  const int height = rows * input.row_side();
  const int width = tokens / rows * input.row_side();
  std::vector<uint8_t> pixels(size_t{3} * height * width);
  uint64_t state = mix64(seed);
  for (uint8_t& pixel : pixels) pixel = static_cast<uint8_t>(mix64(++state));
  return std::make_shared<MediaSegment>(1, height, width, std::move(pixels));
}

// Two for each weight and row, and four for each pair of patches and value of a layer's heads.
double tower_flops(const VisionConfig& sizes, double text_width, double tokens) {
  const double patches = tokens * sizes.merge_side * sizes.merge_side;
  const double width = sizes.hidden_width;
  const double pixels = sizes.channels * sizes.patch_frames * sizes.patch_side * sizes.patch_side;
  const double layer = width * (4 * width + 2.0 * sizes.mlp_width + 2 * patches);
  const double projector = sizes.projector_width * (width + 2 * text_width);
  return 2 *
         (patches * (pixels * width + sizes.layers * layer + projector) + tokens * sizes.projector_width * text_width);
}

}  // namespace

void require_image_of(const Checkpoint& checkpoint, int tokens) {
  const StoredModel& weights = checkpoint.weights();
  if (!weights.tower) fail("{} has no vision tower that can be used. {}", checkpoint.name(), weights.tower_fault);
  const int most = kMaxSegmentPatches / (weights.tower->sizes.merge_side * weights.tower->sizes.merge_side);
  if (tokens > most) fail("--image-tokens {} is above the {} that an image may have", tokens, most);
}

VisionTiming time_image(BenchRuns& runs, const Checkpoint& checkpoint, int tokens, uint64_t seed) {
  const StoredTower& tower = *checkpoint.weights().tower;
  Timing timing = runs.see(noise(tower.settings.input, tokens, seed));
  const double whole = std::exchange(timing.seconds, timing.after.media_seconds - timing.before.media_seconds);
  if (timing.after.media_rows - timing.before.media_rows != tokens) fail("the benchmark's image was not encoded");
  return {timing, whole, tower_flops(tower.sizes, checkpoint.config().hidden_width, tokens)};
}

}  // namespace sluice
