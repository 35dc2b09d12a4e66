#pragma once

#include <atomic>
#include <cstddef>

#include "server/limits.h"

namespace sluice {

// Bounds the bodies of all unanswered requests together. A request counts until its answer ends, because its prompts
// outlive its body. Only bytes that have arrived count, so announcing a large body shuts nobody out, and small requests
// always get in.
class BodyBudget {
 public:
  explicit BodyBudget(size_t bytes) : most_(bytes) {}

  // One request's part. Any thread may use it, one at a time.
  class Share {
   public:
    explicit Share(BodyBudget& budget) : budget_(budget) {}
    ~Share() { budget_.used_ -= bytes_; }
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    // Throws ApiError, and gives up what it had, if there is no room.
    void grow_to(size_t bytes);

   private:
    BodyBudget& budget_;
    size_t bytes_ = 0;
  };

 private:
  size_t most_;
  std::atomic<size_t> used_ = 0;
};

}  // namespace sluice
