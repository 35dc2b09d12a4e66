#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "media/media_reader.h"
#include "text/template/chat_template.h"

namespace sluice::api {

// A chat prompt with its images and videos written out. An image is a run of placeholders in brackets, one for each row
// that the tower will give. A video is such a run for each group of frames, after the time of the group's first. A
// document is its text, in which nothing is a marker, with an image after each page's.
class MediaPrompt {
 public:
  // `items` has an inspected one for each of the prompt's media.
  MediaPrompt(text::ChatPrompt prompt, std::span<const media::MediaItem> items, const VisionInput& vision,
              const text::Tokenizer& tokenizer);

  // These are known without the memory that take_tokens() needs.
  int64_t size() const { return size_; }
  int64_t placeholders() const { return placeholders_; }

  std::vector<TokenId> take_tokens();  // at most once
  // Call it once the items are decoded. The result keeps them alive.
  std::vector<PlacedMedia> placed() const;

 private:
  // What goes in at one place of the template's tokens: some more tokens, then any placeholders.
  struct Run {
    size_t at = 0;  // in text_
    std::vector<TokenId> tokens;
    TokenId placeholder = 0;
    int length = 0;
    std::shared_ptr<const media::Medium> medium;
    int segment = 0;
    bool opens_segment = false;
  };

  void add_text(size_t at, std::string_view text, const text::Tokenizer& tokenizer);
  void add_run(Run run, const text::Tokenizer& tokenizer);
  void add_whole(size_t at, const std::shared_ptr<const media::Medium>& medium, const VisionInput& vision,
                 const text::Tokenizer& tokenizer);
  void add_frames(size_t at, const std::shared_ptr<const media::Medium>& medium, const VisionInput& vision,
                  const text::Tokenizer& tokenizer);

  std::vector<TokenId> text_;  // the template's
  std::vector<Run> runs_;
  int64_t size_ = 0;
  int64_t placeholders_ = 0;
};

}  // namespace sluice::api
