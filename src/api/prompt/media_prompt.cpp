#include "api/prompt/media_prompt.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "text/markers.h"
#include "text/utf8.h"

namespace sluice::api {
namespace {

TokenId token_of(std::string_view marker, const text::Tokenizer& tokenizer) {
  const std::optional<TokenId> token = tokenizer.find(marker);
  if (!token) fail("the model's tokenizer has no {}, which images and videos need", marker);
  return *token;
}

}  // namespace

MediaPrompt::MediaPrompt(text::ChatPrompt prompt, std::span<const media::MediaItem> items, const VisionInput& vision,
                         const text::Tokenizer& tokenizer)
    : text_(std::move(prompt.tokens)), size_(std::ssize(text_)) {
  for (const auto& [at, source] : prompt.media) {
    const auto item = std::ranges::find(items, source, &media::MediaItem::source);
    if (item == items.end()) fail("{} has not been read", source->field);
    if (!source->name.empty()) add_text(at, fmt::format("[file: {}]\n", source->name), tokenizer);
    if (item->medium->is_whole()) {
      add_whole(at, item->medium, vision, tokenizer);
    } else {
      add_frames(at, item->medium, vision, tokenizer);
    }
  }
  for (const Run& run : runs_) {
    size_ += std::ssize(run.tokens) + run.length;
    placeholders_ += run.length;
  }
}

void MediaPrompt::add_text(size_t at, std::string_view text, const text::Tokenizer& tokenizer) {
  runs_.push_back(
      {at, tokenizer.encode(text::repair_utf8(text), [](TokenId /*id*/, size_t /*offset*/) { return false; })});
}

// A video has an image's brackets.
void MediaPrompt::add_run(Run run, const text::Tokenizer& tokenizer) {
  const size_t at = run.at;
  run.tokens.push_back(token_of(text::marker::kStartOfImage, tokenizer));
  runs_.push_back(std::move(run));
  runs_.push_back({at, {token_of(text::marker::kEndOfImage, tokenizer)}});
}

void MediaPrompt::add_whole(size_t at, const std::shared_ptr<const media::Medium>& medium, const VisionInput& vision,
                            const text::Tokenizer& tokenizer) {
  for (int index = 0; index < std::ssize(medium->texts); ++index) {
    add_text(at, medium->texts[index], tokenizer);
    if (index >= std::ssize(medium->segments)) continue;
    add_run({.at = at,
             .placeholder = vision.image_token,
             .length = medium->segments[index].group_rows(vision),
             .medium = medium,
             .segment = index,
             .opens_segment = true},
            tokenizer);
  }
}

void MediaPrompt::add_frames(size_t at, const std::shared_ptr<const media::Medium>& medium, const VisionInput& vision,
                             const text::Tokenizer& tokenizer) {
  for (int frame = 0; frame < std::ssize(medium->chosen_frames); frame += vision.group_frames) {
    if (const std::optional<double> seconds = medium->chosen_frames[frame].seconds) {
      runs_.push_back({at, tokenizer.encode(fmt::format("]<]{:.1f} seconds[>[", *seconds))});
    }
    add_run({.at = at,
             .placeholder = medium->kind == media::MediaKind::kVideo ? vision.video_token : vision.image_token,
             .length = static_cast<int>(medium->shown.pixels() / (vision.row_side() * vision.row_side())),
             .medium = medium,
             .segment = frame / vision.segment_frames(),
             .opens_segment = frame % vision.segment_frames() == 0},
            tokenizer);
  }
}

std::vector<TokenId> MediaPrompt::take_tokens() {
  if (runs_.empty()) return std::move(text_);
  const std::vector<TokenId> text = std::move(text_);
  std::vector<TokenId> tokens;
  tokens.reserve(size());
  const TokenId* rest = text.data();
  for (const Run& run : runs_) {
    tokens.insert(tokens.end(), rest, text.data() + run.at);
    rest = text.data() + run.at;
    tokens.insert(tokens.end(), run.tokens.begin(), run.tokens.end());
    tokens.insert(tokens.end(), run.length, run.placeholder);
  }
  tokens.insert(tokens.end(), rest, text.data() + text.size());
  return tokens;
}

std::vector<PlacedMedia> MediaPrompt::placed() const {
  std::vector<PlacedMedia> media;
  int earlier = 0;
  for (const Run& run : runs_) {
    earlier += static_cast<int>(run.tokens.size());
    if (!run.medium) continue;
    if (run.opens_segment) media.push_back({{run.medium, &run.medium->segments.at(run.segment)}});
    media.back().group_starts.push_back(static_cast<int>(run.at) + earlier);
    earlier += run.length;
  }
  return media;
}

}  // namespace sluice::api
