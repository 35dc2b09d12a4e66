#pragma once

// How a linear module is stored. Each format is one file in this folder, and one entry in the list in format.cpp.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/random_bytes.h"
#include "checkpoint/tensor_table.h"

namespace sluice {

// One of a module's tensors.
struct Part {
  std::string_view suffix;
  std::string_view dtype;
  Shape shape;
  const Tensor* StoredLinear::* member;  // null for a part that is not used, and may be absent

  TensorHeader header(std::string module) const {
    return {std::move(module.append(suffix)), std::string(dtype), shape};
  }
};

struct Format {
  WeightFormat id;
  std::string_view name;
  // The codes come first. Their suffix and dtype are what tells this format from the other supported ones.
  std::vector<Part> (*parts)(int64_t rows, int64_t columns);
  // The bytes of each part, in that order, for random weights of mean zero and about the given standard deviation.
  std::vector<ByteSource> (*random_parts)(uint64_t key, double deviation);
};

extern const Format kBf16Format;
extern const Format kMxfp8Format;
extern const Format kNvfp4Format;

const Format& format_of(WeightFormat id);

// Decides from the module's tensors alone, since configs describe their formats unreliably. A module that is missing or
// in another format is refused, with that format's name if it is a known one.
const Format& recognise_format(const TensorTable& tensors, const std::string& module);

}  // namespace sluice
