#pragma once

// From the images and videos of a request to the segments that the tower encodes, in two steps. The first reads only
// headers, which tell how many tokens each will take, so whatever is past a limit or the window is refused before any
// pixel is decoded, and counting tokens decodes nothing.

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/units.h"
#include "media/fetch.h"
#include "media/media_cache.h"
#include "media/target_size.h"

namespace sluice {

inline constexpr int kMostMediaOfAKind = 10'000;

struct MediaOptions {
  int most_images = 999;  // in a request
  int most_videos = 32;
  std::optional<ResizeRule> rule;  // by default the model's
  uint64_t memory = 4 * kGiB;
  FetchPolicy fetching;
};

// One of a request's images or videos.
struct MediaItem {
  std::shared_ptr<const MediaSource> source;
  std::shared_ptr<Medium> medium;
};

// Every method may be called from any thread. They throw InvalidInput with the field of the source at fault,
// MediaMemoryFull, and, under QuickWorkOnly, SlowWork.
class MediaReader {
 public:
  MediaReader(MediaOptions options, const VisionInput& vision);

  // Gives each item its medium.
  void inspect(std::span<MediaItem> items, const std::string& cache_salt);
  // Gives each medium its segments.
  void decode(std::span<const MediaItem> items);

 private:
  class Scratch;

  void check_counts(std::span<const MediaItem> items) const;
  void check_totals(std::span<const MediaItem> items) const;
  std::shared_ptr<Medium> read_headers(std::shared_ptr<const MediaSource> source) const;
  std::vector<MediaSegment> read_pixels(const Medium& medium);

  MediaOptions options_;
  VisionInput vision_;
  ResizeRule rule_;
  MediaCache cache_;

  std::mutex scratch_mutex_;
  std::condition_variable scratch_freed_;
  uint64_t scratch_used_ = 0;
};

}  // namespace sluice
