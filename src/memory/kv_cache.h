#pragma once

#include <vector>

#include "device/device.h"
#include "ops/kv_layout.h"

namespace sluice {

// Where each layer's planes lie in a page.
class PageLayout {
 public:
  PageLayout(CacheFormat format, int kv_heads) : format_(format), kv_heads_(kv_heads) {}
  void add_layer(bool indexed);

  CacheFormat format() const { return format_; }
  int kv_heads() const { return kv_heads_; }
  size_t offset(int layer) const { return offsets_[layer]; }
  size_t bytes() const { return bytes_; }

 private:
  CacheFormat format_;
  int kv_heads_;
  std::vector<size_t> offsets_;
  size_t bytes_ = 0;
};

// A pool of pages, and the table that gives each sequence's pages to the kernels.
class KvCache {
 public:
  KvCache(Device& device, PageLayout layout, int pages, int sequences, int max_blocks);

  KvLayer layer(int index) const;
  int free_pages() const { return static_cast<int>(free_.size()); }

  // Gives `sequence` room for `tokens` positions, or returns false and changes nothing.
  [[nodiscard]] bool reserve(int sequence, int tokens);
  // No queued work may still use the sequence.
  void release(int sequence);

 private:
  PageLayout layout_;
  int max_blocks_;
  Buffer pages_;
  MirroredArray<int32_t> table_;  // [sequences][max_blocks]
  std::vector<int> held_;         // pages, for each sequence
  std::vector<int32_t> free_;     // a stack, so that host memory that was never needed is never touched
};

}  // namespace sluice
