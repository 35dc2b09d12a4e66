#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/numeric.h"

namespace sluice::ops {

// A row-major array in a device's memory, which it does not own. Sizes count values, and every operation honours the
// stride. An optional argument is absent if `data` is null.
template <typename T>
struct View {
  T* data = nullptr;
  int rows = 0;
  int width = 0;
  int stride = width;

  SLUICE_HOST_DEVICE T* row(int64_t index) const { return data + index * stride; }
  View slice(int first_row, int count) const { return {row(first_row), count, width, stride}; }
  View columns(int first, int count) const { return {data + first, rows, count, stride}; }

  // For a View<void>, whose user knows the type of its values.
  template <typename U>
  SLUICE_HOST_DEVICE View<U> as() const {
    return {static_cast<U*>(data), rows, width, stride};
  }

  auto bytes() const {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    constexpr int kSize = sizeof(T);
    return View<Byte>{reinterpret_cast<Byte*>(data), rows, width * kSize, stride * kSize};
  }

  // Converts as its pointer does: to const, or to void.
  template <typename U>
    requires std::is_convertible_v<T*, U*>
  operator View<U>() const {
    return {data, rows, width, stride};
  }
};

// Apart as wholes, or as different columns of one array.
inline bool are_apart(const View<const std::byte>& a, const View<const std::byte>& b) {
  const auto extent = [](const auto& region) { return intptr_t{region.rows - 1} * region.stride + region.width; };
  const intptr_t distance = reinterpret_cast<intptr_t>(b.data) - reinterpret_cast<intptr_t>(a.data);
  if (distance >= extent(a) || -distance >= extent(b)) return true;
  if (a.stride != b.stride) return false;
  const intptr_t column = (distance % a.stride + a.stride) % a.stride;
  return column >= a.width && column + b.width <= a.stride;
}

}  // namespace sluice::ops
