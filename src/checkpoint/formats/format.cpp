#include "checkpoint/formats/format.h"

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace sluice::checkpoint {
namespace {

constexpr std::array kFormats{&kBf16Format,    &kF16Format,      &kMxfp8Format,   &kRenamedMxfp8Format,
                              &kNvfp4Format,   &kModelOptFormat, &kMxfp4Format,   &kFp8Format,
                              &kAffine3Format, &kAffine4Format,  &kAffine8Format, &kExl3Format};
constexpr std::string_view kSupported = "Sluice reads BF16, MXFP8, NVFP4, MXFP4, per-channel FP8, MLX affine and EXL3";

// Matches a tensor of a module. An empty dtype matches any.
struct Mark {
  std::string_view suffix;
  std::string_view dtype;
};

struct ForeignFormat {
  std::string_view name;
  Mark telltale;
  Mark companion = telltale;
};

// The first that matches names the format.
constexpr auto kForeignFormats = std::to_array<ForeignFormat>({
    {"compressed-tensors MXFP4", {".weight_scale", "U8"}, {".weight_packed", "U8"}},
    {"block-scaled FP8", {".weight_scale_inv", "F32"}},
    {"compressed-tensors integer quantisation", {".weight_packed", "I32"}},
    {"MLX's MXFP4, MXFP8 or NVFP4", {".scales", "U8"}, {".weight", "U32"}},
    {"EXL3 with the mcg codebook", {".mcg"}},
    {"EXL3 with packed signs", {".su"}},
    {"GPTQ or AWQ", {".qweight"}},
    {"bitsandbytes quantisation", {".weight.absmax"}},
    {"unquantised F32", {".weight", "F32"}},
});

const ListedTensor* find_mark(const TensorTable& tensors, const std::string& module, const Mark& mark) {
  const ListedTensor* tensor = tensors.find(std::string(module).append(mark.suffix));
  return tensor != nullptr && (mark.dtype.empty() || tensor->header().dtype == mark.dtype) ? tensor : nullptr;
}

void refuse_foreign_format(const TensorTable& tensors, const std::string& module) {
  for (const ForeignFormat& format : kForeignFormats) {
    const ListedTensor* telltale = find_mark(tensors, module, format.telltale);
    if (telltale != nullptr && find_mark(tensors, module, format.companion) != nullptr) {
      fail("{} looks like {}, which is not supported. {}", telltale->label(), format.name, kSupported);
    }
  }
}

}  // namespace

Coding recognise_coding(const TensorTable& tensors, const std::string& module, int columns) {
  const ListedTensor* weight = tensors.find(module + ".weight");
  if (const Format* format = weight != nullptr ? find_ggml_format(weight->header().dtype) : nullptr) {
    if (is_ggml(format->id) && columns % kSuperblockColumns != 0) {
      fail("{} is {}, whose rows must have a multiple of {} weights", weight->label(),
           weight->header().type_and_shape(), kSuperblockColumns);
    }
    return {format};
  }
  const auto coding_of = [&](const Format* format) {
    return format->measure == nullptr ? Coding{format} : format->measure(tensors, module, columns);
  };
  const Format* nearest = nullptr;
  ptrdiff_t most_parts = 0;
  const ListedTensor* unknown_codes = nullptr;
  for (const Format* format : kFormats) {
    const std::vector<Part> parts = format->parts(0, 0, {.group = 1});
    const auto is_there = [&](const Part& part) {
      return part.member == nullptr || find_mark(tensors, module, {part.suffix, part.dtype}) != nullptr;
    };
    if (std::ranges::all_of(parts, is_there)) return coding_of(format);
    const auto named = std::ranges::count_if(
        parts, [&](const Part& part) { return find_mark(tensors, module, {part.suffix}) != nullptr; });
    if (is_there(parts.front()) && named > most_parts) {
      nearest = format;
      most_parts = named;
    }
    if (unknown_codes == nullptr) unknown_codes = find_mark(tensors, module, {parts.front().suffix});
  }
  refuse_foreign_format(tensors, module);
  if (nearest != nullptr) return coding_of(nearest);  // binding its parts will name the one at fault
  if (unknown_codes != nullptr) {
    fail("{} is {}, an unknown format. {}", unknown_codes->label(), unknown_codes->header().type_and_shape(),
         kSupported);
  }
  fail("{}: tensor {}.weight (or .weight_packed, or .trellis) is missing", tensors.source(), module);
}

}  // namespace sluice::checkpoint
