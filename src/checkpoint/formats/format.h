#pragma once

// How a linear module is stored. Each format is one file in this folder, and one entry in the list in format.cpp.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/formats/random_bytes.h"
#include "checkpoint/io/tensor_table.h"

namespace sluice::checkpoint {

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

struct Format;

// A format, with what it leaves open.
struct Coding {
  const Format* format = nullptr;
  int bits = 0;   // of an affine or a trellis code
  int group = 0;  // the columns that share an affine scale and bias
  bool operator==(const Coding&) const = default;
};

struct Format {
  WeightFormat id;  // how the kernels hold it, which several formats may share
  std::string_view name;
  bool lossy;  // only copies that lose some of the precision of MiniMax's own weights use it
  // The codes come first. The parts' suffixes and dtypes are what tells this format from the other supported ones.
  std::vector<Part> (*parts)(int64_t rows, int64_t columns, const Coding& coding);
  // The bytes of each part, in that order, for random weights of mean zero and about the given standard deviation.
  std::vector<ByteSource> (*random_parts)(uint64_t key, double deviation, const Coding& coding);
  // Where the format leaves something open: reads it from the shapes of a module's tensors, or refuses them.
  Coding (*measure)(const TensorTable& tensors, const std::string& module, int columns) = nullptr;
};

extern const Format kBf16Format;
extern const Format kF16Format;
extern const Format kMxfp8Format;
extern const Format kRenamedMxfp8Format;
extern const Format kNvfp4Format;
extern const Format kModelOptFormat;
extern const Format kMxfp4Format;
extern const Format kFp8Format;
extern const Format kAffine3Format;
extern const Format kAffine4Format;
extern const Format kAffine8Format;
extern const Format kExl3Format;

// By ggml's name for the type, or null.
const Format* find_ggml_format(std::string_view type);

// Its format is null unless there are 3, 4 or 8 bits, in groups of 64 or 128.
Coding affine_coding(int bits, int group);

// Decides from the module's tensors alone, since configs describe their formats unreliably. A module that is missing or
// in another format is refused, with that format's name if it is a known one.
Coding recognise_coding(const TensorTable& tensors, const std::string& module, int columns);

}  // namespace sluice::checkpoint
