#include "memory/disk_tier.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr int kMostWrites = 3;

}  // namespace

DiskTier::DiskTier(DiskStore& store, const Digest& identity, Device& device, size_t page_bytes)
    : store_(store),
      identity_(identity),
      page_bytes_(page_bytes),
      memory_(device.allocate_staging(kBuffers * page_bytes)) {
  for (int index = 0; index < kBuffers; ++index) buffers_.push_back(memory_.get() + index * page_bytes);
}

void DiskTier::start_read(const Digest& key) { start(key, true); }

bool DiskTier::can_write() const {
  return !buffers_.empty() && std::ranges::count(transfers_, false, &Transfer::is_read) < kMostWrites;
}

void DiskTier::start_write(const Digest& key, const std::function<void(std::byte*)>& fill) {
  fill(buffers_.back());
  start(key, false);
}

// If the system refuses a thread, the work is deferred to collect().
void DiskTier::start(const Digest& key, bool is_read) {
  const std::span page(buffers_.back(), page_bytes_);
  const auto work = [&store = store_, record = name(key), page, is_read] {
    return is_read ? store.read(record, page) : store.write(record, page);
  };
  transfers_.push_back({key, is_read, page.data(), std::async(std::launch::async | std::launch::deferred, work)});
  buffers_.pop_back();
}

void DiskTier::collect(const std::function<void(const Digest& key, const std::byte* page)>& arrived) {
  std::erase_if(transfers_, [&](Transfer& transfer) {
    if (transfer.succeeded.wait_for(std::chrono::seconds(0)) == std::future_status::timeout) return false;
    const bool succeeded = transfer.succeeded.get();
    ++(!succeeded ? counters_.failures : transfer.is_read ? counters_.pages_read : counters_.pages_written);
    if (transfer.is_read) arrived(transfer.key, succeeded ? transfer.buffer : nullptr);
    buffers_.push_back(transfer.buffer);
    return true;
  });
}

void DiskTier::wait(std::chrono::microseconds limit) const {
  if (busy()) transfers_.front().succeeded.wait_for(limit);
}

}  // namespace sluice
