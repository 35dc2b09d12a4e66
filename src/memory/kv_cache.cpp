#include "memory/kv_cache.h"

#include <numeric>
#include <utility>

namespace sluice {

void PageLayout::add_layer(bool indexed) {
  offsets_.push_back(bytes_);
  bytes_ += (2 * kv_heads_ + (indexed ? 1 : 0)) * plane_bytes(format_);
}

KvCache::KvCache(Device& device, PageLayout layout, int pages, int sequences, int max_blocks)
    : layout_(std::move(layout)),
      max_blocks_(max_blocks),
      pages_(device.allocate(pages * layout_.bytes())),
      table_(device, static_cast<size_t>(sequences) * max_blocks),
      held_(sequences),
      free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

KvLayer KvCache::layer(int index) const {
  return {.format = layout_.format(),
          .kv_heads = layout_.kv_heads(),
          .first_page = pages_.get() + layout_.offset(index),
          .page_bytes = layout_.bytes(),
          .page_table = table_.data(),
          .max_blocks = max_blocks_};
}

bool KvCache::reserve(int sequence, int tokens) {
  const int blocks = ceil_div(tokens, kBlockTokens);
  const int missing = blocks - held_[sequence];
  if (missing <= 0) return true;
  if (missing > free_pages() || blocks > max_blocks_) return false;
  const size_t first = static_cast<size_t>(sequence) * max_blocks_ + held_[sequence];
  for (int added = 0; added < missing; ++added) {
    table_.host()[first + added] = free_.back();
    free_.pop_back();
  }
  table_.upload(first, missing);
  held_[sequence] = blocks;
  return true;
}

void KvCache::release(int sequence) {
  const int32_t* pages = table_.host() + static_cast<size_t>(sequence) * max_blocks_;
  while (held_[sequence] > 0) free_.push_back(pages[--held_[sequence]]);
}

}  // namespace sluice
