#pragma once

#include <cstddef>

#include "base/numeric.h"

namespace sluice {

// Cuts aligned arrays from a buffer. With no buffer it only counts, so one function can both size and place them.
class Cutter {
 public:
  explicit Cutter(std::byte* buffer = nullptr) : buffer_(buffer) {}

  template <typename T>
  T* take(size_t count) {
    T* array = buffer_ == nullptr ? nullptr : reinterpret_cast<T*>(buffer_ + used_);
    used_ += round_up<size_t>(count * sizeof(T), 256);
    return array;
  }
  size_t used() const { return used_; }

 private:
  std::byte* buffer_;
  size_t used_ = 0;
};

}  // namespace sluice
