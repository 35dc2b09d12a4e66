#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <span>

#include "base/error.h"
#include "base/thread_pool.h"
#include "ops/cpu/kernels.h"

namespace sluice::cpu {

// Cuts arrays out of the reserved memory. One with no memory only counts, so the code that lays out an operation's
// arrays also says how much to reserve for them.
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::span<std::byte> memory) : memory_(memory.data()), capacity_(memory.size()) {}

  // Not initialised.
  template <typename T>
  T* take(int64_t count) {
    const size_t start = used_;
    used_ += round_up<size_t>(count * sizeof(T), 64);
    if (used_ > capacity_) throw Error("an operation is larger than the limits that the CPU back end reserved for");
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + start);
  }

  size_t used() const { return used_; }

 private:
  std::byte* memory_ = nullptr;
  size_t capacity_ = std::numeric_limits<size_t>::max();
  size_t used_ = 0;
};

template <typename Arrays, typename... Sizes>
uint64_t bytes_taken_by(const Sizes&... sizes) {
  Scratch counter;
  [[maybe_unused]] const Arrays arrays(counter, sizes...);
  return counter.used();
}

// What an operation runs with.
struct Workspace {
  const Kernels& kernels;
  ThreadPool& pool;
  std::span<std::byte> memory;
  std::span<std::byte> rotation_memory;  // apart, because it is used while the other is

  // Calls task(index, thread). Passing it on by reference keeps std::function from allocating.
  template <typename Task>
  void for_each(int64_t count, const Task& task) const {
    pool.for_each(count, std::cref(task));
  }
};

// Row `row` of an array whose rows are `stride` values apart.
template <typename T>
T* row_of(T* array, int64_t row, int64_t stride) {
  return array + row * stride;
}

}  // namespace sluice::cpu
