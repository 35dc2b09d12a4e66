#pragma once

// What the KV pages hold, who shares them, and where they go when nobody does.
//
// A block is 128 positions of a sequence, a page is the memory for one block, and a sequence's block table lists its
// blocks. A block that lies wholly in the prompt is found by its key, and belongs to every sequence with that prefix
// from the moment that they arrive: whichever gets there first computes it, and the others skip the rows that it has.
// The blocks after those are private. Unlike in vLLM, a reply's blocks are never shared, because decode kernels give
// other bits than prefill would. The prompt's own rows of the first private block are kept when the sequence ends, as a
// partial block. The one sequence that continues that prompt takes over its page.
//
// A running sequence holds its block table, which keeps the blocks on the device. All others are idle. When the device
// needs room, the block that has been idle longest moves to the host, or else is dropped; a dropped block simply has no
// rows. So a finished prompt and a preempted sequence are the same thing here: blocks that are computed again only if
// they were lost. Whole shared blocks are also copied to the disk, if there is one.
//
// Where pages take the room of experts, an idle one costs every step some misses. So a block that has gone stale, while
// others decoded, moves to the host too, into memory that is borrowed from the experts if there is no other.

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/digest.h"
#include "base/numeric.h"
#include "memory/page_tiers.h"
#include "types/media_segment.h"

namespace sluice::memory {

class Block {
 public:
  // How many of its rows have been computed, from the first on. They can be used only once the block is placed.
  int rows() const { return rows_; }

 private:
  friend class PrefixCache;
  static constexpr int kNone = -1;

  Digest key_{};  // a serial number, if the block is private
  bool shared_ = false;
  int rows_ = 0;
  int tables_ = 0;    // that list it
  int holders_ = 0;   // those of them that are held
  int page_ = kNone;  // at most one of these two is set
  int host_page_ = kNone;
  int64_t idle_since_ = 0;              // in decode rows
  bool reading_ = false;                // from the disk, into its page
  bool unsaved_ = false;                // waiting to be written there
  std::list<Block*>::iterator queued_;  // in the list of idle blocks of its tier
};

class BlockTable {
 public:
  int size() const { return static_cast<int>(blocks_.size()); }
  const Block& operator[](int index) const { return *blocks_[index]; }
  // Whether every block is on the device and in the sequence's page table.
  bool placed() const { return mapped_ == size(); }

 private:
  friend class PrefixCache;

  std::vector<Block*> blocks_;
  std::optional<int> sequence_;  // while it is held
  int given_pages_ = 0;          // both count leading blocks
  int mapped_ = 0;
};

// One thread may use it, while the device has no work queued on the pages. Every copy is finished when a call returns.
class PrefixCache {
 public:
  struct Options {
    int host_pages = 0;
    int idle_pages = 0;                 // the most that stay on the device
    std::function<void()> claim_pages;  // called after pages are taken, before they are used
    std::unique_ptr<DiskTier> disk;     // or null
    PageListener* listener = nullptr;   // if there are other ranks
    BorrowedPages* borrowed = nullptr;  // or null, and then no block goes stale
    int stale_rows = 0;                 // the decode rows after which an idle block is
  };
  struct Counters {
    int64_t moved_to_host = 0;
    int64_t moved_from_host = 0;
    int64_t compacted = 0;
    int64_t dropped = 0;
  };
  struct Usage {
    int held = 0;  // pages, on the device or promised there
    int idle = 0;
    int on_host = 0;
    int blocks = 0;  // those too that are only in a block table
  };

  PrefixCache(KvCache& pages, Options options);

  // The block table of a sequence of `tokens` tokens, whose leading blocks have these keys. It must be closed.
  BlockTable open(std::span<const Digest> keys, int tokens);
  void close(BlockTable& block_table);
  // Whether some tier has that many rows of this block.
  bool has(const Digest& key, int rows = kBlockTokens) const;
  // Just before a held table is closed: keeps the first `rows` rows of a private block, as a partial one.
  void keep_partial(const BlockTable& block_table, int index, int rows, const Digest& key);
  // Just after a table is held: gives a block that is nowhere yet the rows of a partial one, if that is cached.
  bool continue_partial(const BlockTable& block_table, int index, const Digest& key);

  // Whether there would be pages to hold `block_table`, if the held tables `leaving` were released.
  bool fits(const BlockTable& block_table, std::span<const BlockTable* const> leaving = {});
  // The table must fit. `sequence` is its row of the page table.
  void hold(BlockTable& block_table, int sequence);
  void release(BlockTable& block_table);
  // Adds a private block to a table. If the table is held it must be placed, and has_room() must be true.
  void grow(BlockTable& block_table);
  bool has_room() const { return held_ < pages_.pages(); }
  // Notes that positions `first` up to `end` of a placed table have been computed.
  void fill(const BlockTable& block_table, int first, int end);
  void note_step(int rows) { decode_rows_ += rows; }

  // Does a bounded amount of copying: first to place the held tables `wanted`, in order, and then to save, evict and
  // compact idle blocks. Returns whether it copied anything.
  bool run_transfers(std::span<BlockTable* const> wanted);
  // Whether run_transfers() has work that no sequence is waiting for.
  bool busy() const;
  void await_disk(std::chrono::microseconds limit) const;

  const Counters& counters() const { return counters_; }
  const DiskTier* disk() const { return disk_; }
  Usage usage() const;

 private:
  void append(BlockTable& block_table, const Digest& key, bool shared);
  void append_private(BlockTable& block_table);
  void hold(Block& block);
  void release(Block& block);
  void forget_if_unused(Block& block);

  void place(BlockTable& block_table, int64_t copy_limit);
  void give_page(Block& block);
  void take_page_from(Block& block);
  void evict(Block& block);
  void drop(Block& block);

  // Host pages from host_pages_ on are borrowed.
  PagePlace host_place(const Block& block) const;
  bool has_host_room() const;
  void give_host_page(Block& block);
  void take_host_page_from(Block& block);
  Block& oldest_on_host();

  void receive(const Digest& key, std::optional<int> buffer);
  void save_next();
  bool should_evict() const;
  // Compacting moves the highest idle page into a gap, so that the memory above can hold experts.
  bool should_compact() const;
  void compact();

  void copy(PagePlace to, PagePlace from);
  void claim_pages();

  KvCache& pages_;
  size_t page_bytes_;
  int host_pages_;
  int idle_limit_;
  BorrowedPages* borrowed_;
  int stale_rows_;
  std::function<void()> claim_pages_;
  PageListener* listener_;
  PageTiers tiers_;
  DiskTier* disk_ = tiers_.disk();

  std::unordered_map<Digest, Block, DigestHash> blocks_;
  std::vector<Block*> by_page_;
  std::vector<int> free_host_pages_;
  // Idle longest first. A private block on the host is in neither: its sequence is preempted, and it is dropped last.
  std::list<Block*> idle_;
  std::list<Block*> idle_on_host_;
  std::deque<Digest> unsaved_;
  std::deque<Digest> partial_keys_;  // the latest that were kept, oldest first
  int held_ = 0;
  uint64_t private_blocks_ = 0;
  int64_t decode_rows_ = 0;
  int64_t copies_ = 0;
  bool unclaimed_ = false;
  Counters counters_;
};

// A key for each whole block of a prompt. It covers all that the block's page depends on: the salt, the block's tokens,
// any media that starts in it and, through the key before it, everything earlier.
std::vector<Digest> block_keys(std::span<const TokenId> prompt, std::string_view salt,
                               std::span<const PlacedMedia> media = {});
// The key of the partial block that ends `prompt`. `before` is that of the whole block before it.
Digest partial_block_key(const Digest& before, std::span<const TokenId> prompt, std::span<const PlacedMedia> media);

}  // namespace sluice::memory
