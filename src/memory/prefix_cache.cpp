#include "memory/prefix_cache.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "base/units.h"
#include "types/architecture.h"

namespace sluice::memory {
namespace {

// What one call of run_transfers() may copy: about 10 ms over PCIe 4.
constexpr uint64_t kCopyBytesPerIteration = 256 * kMiB;
// Most prompts are never continued, and many short ones must not push out the pages of a long conversation.
constexpr size_t kMostPartialBlocks = 64;

PagePlace device_place(int page) { return {PagePlace::Tier::kDevice, page}; }
PagePlace buffer_place(int buffer) { return {PagePlace::Tier::kDiskBuffer, buffer}; }

using MediaStarts = std::multimap<size_t, std::pair<const MediaSegment*, int>>;  // by the block that they are in

MediaStarts find_starts(std::span<const PlacedMedia> media, size_t first, size_t end) {
  MediaStarts found;
  for (const auto& [segment, starts] : media) {
    for (const int start : starts) {
      if (std::cmp_less(start, first) || std::cmp_greater_equal(start, end)) continue;
      found.emplace(start / kBlockTokens, std::pair(segment.get(), start));
    }
  }
  return found;
}

Digest last_block_key(const Digest& before, std::span<const TokenId> prompt, const MediaStarts& starts) {
  const size_t block = (prompt.size() - 1) / kBlockTokens;
  Digester digester;
  digester.value(before).bytes(std::as_bytes(prompt.subspan(block * kBlockTokens)));
  for (auto [group, end] = starts.equal_range(block); group != end; ++group) {
    digester.value(group->second.first->digest()).value(group->second.second);
  }
  return digester.finish();
}

}  // namespace

PrefixCache::PrefixCache(KvCache& pages, Options options)
    : pages_(pages),
      page_bytes_(pages.layout().bytes()),
      host_pages_(options.host_pages),
      idle_limit_(options.idle_pages),
      borrowed_(options.borrowed),
      stale_rows_(options.stale_rows),
      claim_pages_(std::move(options.claim_pages)),
      listener_(options.listener),
      tiers_(pages, host_pages_, std::move(options.disk), borrowed_),
      by_page_(pages.pages()),
      free_host_pages_(host_pages_) {
  std::iota(free_host_pages_.rbegin(), free_host_pages_.rend(), 0);
}

BlockTable PrefixCache::open(std::span<const Digest> keys, int tokens) {
  BlockTable block_table;
  for (const Digest& key : keys) append(block_table, key, true);
  while (block_table.size() * kBlockTokens < tokens) append_private(block_table);
  return block_table;
}

void PrefixCache::append(BlockTable& block_table, const Digest& key, bool shared) {
  Block& block = blocks_[key];
  block.key_ = key;
  block.shared_ = shared;
  ++block.tables_;
  block_table.blocks_.push_back(&block);
}

void PrefixCache::append_private(BlockTable& block_table) {
  Digest serial{};
  std::memcpy(serial.data(), &++private_blocks_, sizeof private_blocks_);
  append(block_table, serial, false);
}

void PrefixCache::close(BlockTable& block_table) {
  if (block_table.sequence_) release(block_table);
  for (Block* block : std::exchange(block_table.blocks_, {})) {
    --block->tables_;
    if (block->shared_) {
      forget_if_unused(*block);
    } else {
      drop(*block);
    }
  }
}

void PrefixCache::forget_if_unused(Block& block) {
  if (block.tables_ == 0 && block.rows_ == 0) blocks_.erase(Digest(block.key_));
}

bool PrefixCache::has(const Digest& key, int rows) const {
  const auto found = blocks_.find(key);
  return (found != blocks_.end() && found->second.rows_ >= rows) || (disk_ && disk_->has(key));
}

// The map's node is moved, so the block stays at the address that the tables and lists have.
void PrefixCache::keep_partial(const BlockTable& block_table, int index, int rows, const Digest& key) {
  if (blocks_.contains(key)) return;
  if (partial_keys_.size() == kMostPartialBlocks) {
    if (const auto oldest = blocks_.find(partial_keys_.front()); oldest != blocks_.end()) drop(oldest->second);
    partial_keys_.pop_front();
  }
  partial_keys_.push_back(key);
  Block& block = *block_table.blocks_[index];
  auto node = blocks_.extract(block.key_);
  node.key() = block.key_ = key;
  block.shared_ = true;
  block.rows_ = rows;
  blocks_.insert(std::move(node));
}

bool PrefixCache::continue_partial(const BlockTable& block_table, int index, const Digest& key) {
  Block& block = *block_table.blocks_[index];
  const auto found = blocks_.find(key);
  if (found == blocks_.end() || block.page_ != Block::kNone || block.rows_ > 0 || has(block.key_)) return false;
  const Block& partial = found->second;
  (partial.page_ != Block::kNone ? idle_ : idle_on_host_).erase(partial.queued_);
  block.rows_ = partial.rows_;
  block.page_ = partial.page_;
  block.host_page_ = partial.host_page_;
  if (block.page_ != Block::kNone) by_page_[block.page_] = &block;
  blocks_.erase(found);
  return true;
}

bool PrefixCache::fits(const BlockTable& block_table, std::span<const BlockTable* const> leaving) {
  int held = held_;
  for (const BlockTable* other : leaving) {
    for (Block* block : other->blocks_) held -= --block->holders_ == 0 ? 1 : 0;
  }
  held += static_cast<int>(std::ranges::count(block_table.blocks_, 0, &Block::holders_));
  for (const BlockTable* other : leaving) {
    for (Block* block : other->blocks_) ++block->holders_;
  }
  return held <= pages_.pages();
}

void PrefixCache::hold(BlockTable& block_table, int sequence) {
  block_table.sequence_ = sequence;
  for (Block* block : block_table.blocks_) hold(*block);
}

void PrefixCache::hold(Block& block) {
  if (block.holders_++ > 0) return;
  ++held_;
  if (block.page_ != Block::kNone) idle_.erase(block.queued_);
  if (block.host_page_ != Block::kNone && block.shared_) idle_on_host_.erase(block.queued_);
}

// From the end, so that the blocks that fewest prompts can use are the first to go.
void PrefixCache::release(BlockTable& block_table) {
  for (int index = block_table.size() - 1; index >= 0; --index) release(*block_table.blocks_[index]);
  block_table.sequence_.reset();
  block_table.given_pages_ = block_table.mapped_ = 0;
}

void PrefixCache::release(Block& block) {
  if (--block.holders_ > 0) return;
  --held_;
  block.reading_ = false;
  block.idle_since_ = decode_rows_;
  if (block.page_ != Block::kNone) block.queued_ = idle_.insert(idle_.end(), &block);
  if (block.host_page_ != Block::kNone && block.shared_) {
    block.queued_ = idle_on_host_.insert(idle_on_host_.end(), &block);
  }
  if (block.page_ != Block::kNone && block.rows_ == 0) take_page_from(block);
  if (disk_ && block.shared_) disk_->mark_used(block.key_);
}

void PrefixCache::grow(BlockTable& block_table) {
  append_private(block_table);
  if (!block_table.sequence_) return;
  hold(*block_table.blocks_.back());
  const int64_t copies = copies_;
  place(block_table, std::numeric_limits<int64_t>::max());
  if (copies_ > copies) pages_.device().synchronize();
}

void PrefixCache::fill(const BlockTable& block_table, int first, int end) {
  for (int index = first / kBlockTokens; index * kBlockTokens < end; ++index) {
    Block& block = *block_table.blocks_[index];
    const int rows = std::min(end - index * kBlockTokens, kBlockTokens);
    if (rows <= block.rows_) continue;
    block.rows_ = rows;
    if (rows == kBlockTokens && block.shared_ && disk_ && !std::exchange(block.unsaved_, true)) {
      unsaved_.push_back(block.key_);
    }
  }
}

bool PrefixCache::run_transfers(std::span<BlockTable* const> wanted) {
  const int64_t copies = copies_;
  const int64_t limit = copies + static_cast<int64_t>(ceil_div<uint64_t>(kCopyBytesPerIteration, page_bytes_));
  if (disk_) disk_->collect([this](const Digest& key, std::optional<int> buffer) { receive(key, buffer); });
  for (BlockTable* block_table : wanted) place(*block_table, limit);
  while (copies_ < limit && !unsaved_.empty() && disk_->can_write()) save_next();
  while (copies_ < limit && should_evict()) evict(*idle_.front());
  while (copies_ < limit && should_compact()) compact();
  if (copies_ == copies) return false;
  pages_.device().synchronize();
  return true;
}

bool PrefixCache::busy() const {
  return (disk_ && disk_->busy()) || !unsaved_.empty() || should_evict() || should_compact();
}

void PrefixCache::await_disk(std::chrono::microseconds limit) const {
  if (disk_) disk_->wait(limit);
}

PrefixCache::Usage PrefixCache::usage() const {
  return {.held = held_,
          .idle = static_cast<int>(idle_.size()),
          .on_host = host_pages_ - static_cast<int>(free_host_pages_.size()) +
                     (borrowed_ != nullptr ? borrowed_->pages_taken() : 0),
          .blocks = static_cast<int>(blocks_.size())};
}

void PrefixCache::place(BlockTable& block_table, int64_t copy_limit) {
  for (; block_table.given_pages_ < block_table.size(); ++block_table.given_pages_) {
    Block& block = *block_table.blocks_[block_table.given_pages_];
    if (block.page_ != Block::kNone) continue;
    const bool on_disk = block.rows_ == 0 && block.shared_ && disk_ && disk_->has(block.key_);
    if (copies_ >= copy_limit || (on_disk && !disk_->can_read())) break;
    give_page(block);
    if (on_disk) {
      block.reading_ = true;
      disk_->start_read(block.key_);
    } else if (block.host_page_ != Block::kNone) {
      claim_pages();
      copy(device_place(block.page_), host_place(block));
      take_host_page_from(block);
      ++counters_.moved_from_host;
    }
  }
  claim_pages();

  std::vector<int32_t> ready;
  for (int index = block_table.mapped_; index < block_table.given_pages_ && !block_table[index].reading_; ++index) {
    ready.push_back(block_table[index].page_);
  }
  if (ready.empty()) return;
  if (listener_ != nullptr) listener_->map(*block_table.sequence_, block_table.mapped_, ready);
  pages_.map(*block_table.sequence_, block_table.mapped_, ready);
  block_table.mapped_ += static_cast<int>(ready.size());
}

// No more blocks are held than there are pages, so one is free or idle.
void PrefixCache::give_page(Block& block) {
  if (pages_.free_pages() == 0) evict(*idle_.front());
  while (borrowed_ != nullptr && !pages_.has_gaps() && !borrowed_->leaves_room_for(pages_.pages_spanned() + 1)) {
    ++counters_.dropped;
    drop(oldest_on_host());
  }
  block.page_ = pages_.take_page();
  by_page_[block.page_] = &block;
  unclaimed_ = true;
}

void PrefixCache::take_page_from(Block& block) {
  idle_.erase(block.queued_);
  pages_.free_page(std::exchange(block.page_, Block::kNone));
}

PagePlace PrefixCache::host_place(const Block& block) const {
  if (block.host_page_ < host_pages_) return {PagePlace::Tier::kHost, block.host_page_};
  return {PagePlace::Tier::kBorrowed, block.host_page_ - host_pages_};
}

bool PrefixCache::has_host_room() const {
  return !free_host_pages_.empty() || (borrowed_ != nullptr && borrowed_->find_free(pages_.pages_spanned()));
}

void PrefixCache::give_host_page(Block& block) {
  if (!free_host_pages_.empty()) {
    block.host_page_ = free_host_pages_.back();
    return free_host_pages_.pop_back();
  }
  const int page = borrowed_->find_free(pages_.pages_spanned()).value();
  borrowed_->take(page);
  block.host_page_ = host_pages_ + page;
  claim_pages_();
}

void PrefixCache::take_host_page_from(Block& block) {
  const int page = std::exchange(block.host_page_, Block::kNone);
  page < host_pages_ ? free_host_pages_.push_back(page) : borrowed_->give_back(page - host_pages_);
}

// With none idle, requests need nearly every page. A preempted sequence's block goes then, or last of all one that is
// waiting to be placed, since the few slots at the ends of the borrowed pages may be all that is lacking.
Block& PrefixCache::oldest_on_host() {
  if (!idle_on_host_.empty()) return *idle_on_host_.front();
  const auto rank = [this](const auto& entry) {
    return std::pair(entry.second.host_page_ < host_pages_, entry.second.holders_);
  };
  return std::ranges::min_element(blocks_, {}, rank)->second;
}

void PrefixCache::evict(Block& block) {
  if (!has_host_room()) {
    ++counters_.dropped;
    if (idle_on_host_.empty()) return drop(block);
    drop(*idle_on_host_.front());
  }
  give_host_page(block);
  copy(host_place(block), device_place(block.page_));
  take_page_from(block);
  if (block.shared_) block.queued_ = idle_on_host_.insert(idle_on_host_.end(), &block);
  ++counters_.moved_to_host;
}

void PrefixCache::drop(Block& block) {
  if (block.page_ != Block::kNone) take_page_from(block);
  if (block.host_page_ != Block::kNone) {
    if (block.shared_ && block.holders_ == 0) idle_on_host_.erase(block.queued_);
    take_host_page_from(block);
  }
  block.rows_ = 0;
  block.unsaved_ = false;
  forget_if_unused(block);
}

void PrefixCache::receive(const Digest& key, std::optional<int> buffer) {
  const auto found = blocks_.find(key);
  if (found == blocks_.end() || !std::exchange(found->second.reading_, false) || !buffer) return;
  copy(device_place(found->second.page_), buffer_place(*buffer));
  pages_.device().synchronize();
  found->second.rows_ = kBlockTokens;
}

void PrefixCache::save_next() {
  const Digest key = unsaved_.front();
  unsaved_.pop_front();
  const auto found = blocks_.find(key);
  if (found == blocks_.end() || !std::exchange(found->second.unsaved_, false) || disk_->has(key)) return;
  const Block& block = found->second;
  disk_->start_write(key, [&](int buffer) {
    copy(buffer_place(buffer), block.page_ != Block::kNone ? device_place(block.page_) : host_place(block));
    pages_.device().synchronize();
  });
}

bool PrefixCache::should_evict() const {
  if (idle_.empty()) return false;
  const bool too_many = std::ssize(idle_) > idle_limit_;
  const bool is_stale = borrowed_ != nullptr && decode_rows_ - idle_.front()->idle_since_ >= stale_rows_ &&
                        borrowed_->displaces_experts(pages_.pages_spanned());
  if (!too_many && !is_stale) return false;
  if (has_host_room()) return true;
  // Once the gaps are compacted there will be more to borrow, so a stale block waits rather than drop another.
  if (!too_many && pages_.has_gaps()) return false;
  // Only a request's need of the page drops a block that a sequence or the disk is waiting for.
  const Block& dropped = idle_on_host_.empty() ? *idle_.front() : *idle_on_host_.front();
  return dropped.tables_ == 0 && !dropped.unsaved_;
}

// Where idle pages are neither limited nor go stale, nothing else wants their memory.
bool PrefixCache::should_compact() const {
  return (idle_limit_ < pages_.pages() || borrowed_ != nullptr) && pages_.has_gaps() &&
         by_page_[pages_.pages_spanned() - 1]->holders_ == 0;
}

void PrefixCache::compact() {
  Block& block = *by_page_[pages_.pages_spanned() - 1];
  const int from = std::exchange(block.page_, pages_.take_page());
  by_page_[block.page_] = &block;
  copy(device_place(block.page_), device_place(from));
  pages_.free_page(from);
  ++counters_.compacted;
}

void PrefixCache::copy(PagePlace to, PagePlace from) {
  if (listener_ != nullptr) listener_->copy(to, from);
  tiers_.copy(to, from);
  ++copies_;
}

void PrefixCache::claim_pages() {
  if (std::exchange(unclaimed_, false)) claim_pages_();
}

std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt,
                               std::span<const PlacedMedia> media) {
  const MediaStarts starts = find_starts(media, 0, prompt.size());
  std::vector<Digest> keys(prompt.size() / kBlockTokens);
  Digest before = Digester().text(salt).finish();
  for (size_t block = 0; block < keys.size(); ++block) {
    before = keys[block] = last_block_key(before, prompt.first((block + 1) * kBlockTokens), starts);
  }
  return keys;
}

Digest partial_block_key(const Digest& before, std::span<const TokenId> prompt, std::span<const PlacedMedia> media) {
  return last_block_key(before, prompt, find_starts(media, prompt.size() / kBlockTokens * kBlockTokens, prompt.size()));
}

}  // namespace sluice::memory
