#include "api/request/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "api/errors.h"
#include "platform/machine.h"

namespace sluice::api {
namespace {

// Larger reservations must leave an eighth of the memory free, so that they cannot shut out everyday requests.
constexpr uint64_t kSmallReservationBytes = kMiB;
// Returning memory to the system takes about a millisecond, so small requests share that.
constexpr uint64_t kBytesWorthReturning = 8 * kMiB;

}  // namespace

void RequestMemory::Reservation::reserve(uint64_t bytes) {
  if (bytes <= bytes_) return;
  const uint64_t most = bytes <= kSmallReservationBytes ? memory_.most_ : memory_.most_ / 8 * 7;
  uint64_t used = memory_.used_;
  while (used - bytes_ + bytes <= most) {
    if (!memory_.used_.compare_exchange_weak(used, used - bytes_ + bytes)) continue;
    bytes_ = bytes;
    peak_ = std::max(peak_, bytes);
    return;
  }
  memory_.used_ -= std::exchange(bytes_, 0);
  if (bytes > most) {
    throw ApiError(413,
                   fmt::format("the request needs at least {} of memory, and one request may have only 7/8 of the "
                               "server's --request-memory, which is {}",
                               format_bytes(bytes), format_bytes(memory_.most_)),
                   "request_too_large");
  }
  throw ApiError(429,
                 fmt::format("the requests in progress fill the {} of --request-memory; try again later",
                             format_bytes(memory_.most_)),
                 "server_busy");
}

void RequestMemory::Reservation::shrink_to(uint64_t bytes) {
  bytes = std::min(bytes, bytes_);
  memory_.unreturned_ += std::exchange(peak_, bytes) - bytes;
  if (memory_.unreturned_ >= kBytesWorthReturning) {
    memory_.unreturned_ = 0;
    platform::return_freed_memory();
  }
  memory_.used_ -= std::exchange(bytes_, bytes) - bytes;
}

}  // namespace sluice::api
