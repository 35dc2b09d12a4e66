#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <vector>

#include "device/device.h"
#include "memory/disk_store.h"

namespace sluice {

// Carries pages to and from a DiskStore on other threads, through a few buffers of staging memory. Those threads never
// touch the device, so a page is free to move or go while the disk is still busy with it. One thread may use a tier.
class DiskTier {
 public:
  static constexpr int kBuffers = 8;

  struct Counters {
    int64_t pages_read = 0;
    int64_t pages_written = 0;
    int64_t failures = 0;
  };

  // `identity` covers all that a page depends on besides its key. `store` must outlive the tier.
  DiskTier(DiskStore& store, const Digest& identity, Device& device, size_t page_bytes);

  bool has(const Digest& key) const { return store_.contains(name(key)); }
  void mark_used(const Digest& key) { store_.mark_used(name(key)); }

  bool can_read() const { return !buffers_.empty(); }
  void start_read(const Digest& key);

  // Writes leave most buffers to reads, which a request is waiting for.
  bool can_write() const;
  // `fill` must have put the page at the address when it returns.
  void start_write(const Digest& key, const std::function<void(std::byte*)>& fill);

  // Ends the transfers that are done. For each read, `arrived` gets the page, or null, and must have finished with it
  // when it returns.
  void collect(const std::function<void(const Digest& key, const std::byte* page)>& arrived);
  bool busy() const { return !transfers_.empty(); }
  // Returns once the oldest transfer is done, or after `limit`.
  void wait(std::chrono::microseconds limit) const;

  const Counters& counters() const { return counters_; }

 private:
  struct Transfer {
    Digest key;
    bool is_read = false;
    std::byte* buffer = nullptr;
    std::future<bool> succeeded;
  };

  Digest name(const Digest& key) const { return Digester().value(identity_).value(key).finish(); }
  void start(const Digest& key, bool is_read);

  DiskStore& store_;
  Digest identity_;
  size_t page_bytes_;
  Buffer memory_;
  std::vector<std::byte*> buffers_;  // the free ones
  std::vector<Transfer> transfers_;  // after memory_, because destroying one waits for it
  Counters counters_;
};

}  // namespace sluice
