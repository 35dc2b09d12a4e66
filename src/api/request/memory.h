#pragma once

// Admission by memory. A request reserves host memory before it uses it, out of the part that the memory plan sets
// aside for requests, and is refused if there is no room. It needs the most while it is parsed and tokenized, and far
// less from then until it is answered, so a reservation has those two sizes. docs/api.md states the rates.

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/units.h"

namespace sluice::api {

class RequestMemory {
 public:
  // One request's. Any thread may use it, one at a time. The methods that grow it throw ApiError, and give up what
  // it had: a 429 if other requests hold the memory, or a 413 if it could never fit.
  class Reservation {
   public:
    explicit Reservation(RequestMemory& memory) : memory_(memory) {}
    ~Reservation() { shrink_to(0); }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;

    // Makes it at least this large, until settle().
    void reserve(uint64_t bytes);
    // Adds to what it holds for as long as it exists.
    void keep(uint64_t bytes) { reserve(kept_ += bytes); }
    // Gives back all but what is kept. Call it once that memory has been freed.
    void settle() { shrink_to(kept_); }

    uint64_t bytes() const { return bytes_; }

   private:
    void shrink_to(uint64_t bytes);

    RequestMemory& memory_;
    uint64_t bytes_ = 0;
    uint64_t kept_ = 0;
    uint64_t peak_ = 0;  // since it last shrank: a refusal gives up its bytes before that memory has been freed
  };

  explicit RequestMemory(uint64_t bytes = 2 * kGiB) : most_(bytes) {}

  // This object must outlive the result.
  std::shared_ptr<Reservation> reserve() { return std::make_shared<Reservation>(*this); }
  uint64_t used() const { return used_; }

 private:
  uint64_t most_;
  std::atomic<uint64_t> used_ = 0;
  std::atomic<uint64_t> unreturned_ = 0;  // freed, but perhaps still with the threads' allocators
};

}  // namespace sluice::api
