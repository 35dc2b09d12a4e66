#include "checkpoint/io/tensor_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "base/fail.h"

namespace sluice::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are used as they are stored");

struct ElementType {
  std::string_view name;
  uint64_t bytes = 0;
  Dtype dtype = Dtype::kOther;
  int64_t block_length = 1;  // the values that take those bytes
};

ElementType element_type(std::string_view name) {
  static constexpr auto kTypes = std::to_array<ElementType>({
      {"U8", 1, Dtype::kU8},
      {"F8_E4M3", 1, Dtype::kF8E4m3},
      {"F32", 4, Dtype::kF32},
      {"BF16", 2, Dtype::kBf16},
      {"F16", 2, Dtype::kF16},
      {"BOOL", 1},
      {"I8", 1},
      {"F8_E5M2", 1},
      {"F8_E8M0", 1},
      {"I16", 2},
      {"U16", 2},
      {"I32", 4},
      {"U32", 4},
      {"I64", 8},
      {"U64", 8},
      {"F64", 8},
      {"Q8_0", 34, Dtype::kOther, 32},
      {"NVFP4", 36, Dtype::kOther, 64},
  });
  const auto* found = std::ranges::find(kTypes, name, &ElementType::name);
  if (found != kTypes.end()) return *found;
  for (int format = static_cast<int>(WeightFormat::kQ2K); format <= static_cast<int>(WeightFormat::kIq1S); ++format) {
    const FormatTraits traits = traits_of(static_cast<WeightFormat>(format));
    if (name == traits.name) return {name, static_cast<uint64_t>(traits.ggml_bytes), Dtype::kOther, kSuperblockColumns};
  }
  return {name};
}

}  // namespace

int64_t block_length(std::string_view dtype) {
  const ElementType type = element_type(dtype);
  return type.bytes == 0 ? 0 : type.block_length;
}

uint64_t TensorHeader::bytes() const {
  const ElementType type = element_type(dtype);
  uint64_t total = type.bytes;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(total, extent, &total)) return std::numeric_limits<uint64_t>::max();
  }
  return total / type.block_length;
}

std::string TensorHeader::type_and_shape() const { return fmt::format("{} [{}]", dtype, fmt::join(shape, ", ")); }

std::string ListedTensor::label() const { return fmt::format("tensor {} in {}", name(), place()); }

Dtype ListedTensor::dtype() const { return element_type(header_.dtype).dtype; }

void ListedTensor::read(uint64_t offset, std::span<std::byte> out) const {
  const uint64_t size = bytes();
  if (offset > size || out.size() > size - offset) {
    fail("cannot read {} bytes at offset {} of {}, which has {}", out.size(), offset, label(), size);
  }
  read_within_bounds(offset, out);
}

void TensorTable::add(std::unique_ptr<ListedTensor> tensor) {
  const auto [entry, is_new] = by_name_.emplace(tensor->name(), tensor.get());
  if (!is_new) fail("{} repeats {}", tensor->label(), entry->second->label());
  tensors_.push_back(std::move(tensor));
}

const ListedTensor& TensorTable::at(std::string_view name) const {
  const ListedTensor* tensor = find(name);
  if (tensor == nullptr) fail("{}: tensor {} is missing", source_, name);
  return *tensor;
}

const ListedTensor* TensorTable::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

}  // namespace sluice::checkpoint
