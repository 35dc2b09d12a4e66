#include "checkpoint/formats/format.h"

#include <algorithm>
#include <array>

#include "base/fail.h"

namespace sluice {
namespace {

constexpr std::array kFormats{&kBf16Format, &kMxfp8Format, &kNvfp4Format};
constexpr std::string_view kSupported = "Sluice reads BF16, MXFP8 and compressed-tensors NVFP4";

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
    {"ModelOpt NVFP4", {".weight_scale_2"}},
    {"MXFP4", {".weight_scale", "U8"}, {".weight", "U8"}},
    {"MXFP4", {".weight_scale", "U8"}, {".weight_packed", "U8"}},
    {"MXFP8 with its scales under another name", {".weight_scale", "U8"}, {".weight", "F8_E4M3"}},
    {"per-channel or per-tensor FP8", {".weight_scale"}, {".weight", "F8_E4M3"}},
    {"block-scaled FP8", {".weight_scale_inv", "F32"}},
    {"compressed-tensors integer quantisation", {".weight_packed", "I32"}},
    {"MLX affine quantisation", {".scales"}, {".weight", "U32"}},
    {"EXL3", {".trellis"}},
    {"GPTQ or AWQ", {".qweight"}},
    {"bitsandbytes quantisation", {".weight.absmax"}},
    {"unquantised F16", {".weight", "F16"}},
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

const Format& format_of(WeightFormat id) { return **std::ranges::find(kFormats, id, &Format::id); }

const Format& recognise_format(const TensorTable& tensors, const std::string& module) {
  const Format* incomplete = nullptr;
  const ListedTensor* unknown_codes = nullptr;
  for (const Format* format : kFormats) {
    const std::vector<Part> parts = format->parts(0, 0);
    const auto is_there = [&](const Part& part) {
      return part.member == nullptr || find_mark(tensors, module, {part.suffix, part.dtype}) != nullptr;
    };
    if (std::ranges::all_of(parts, is_there)) return *format;
    if (is_there(parts.front())) incomplete = format;
    if (unknown_codes == nullptr) unknown_codes = find_mark(tensors, module, {parts.front().suffix});
  }
  refuse_foreign_format(tensors, module);
  if (incomplete != nullptr) return *incomplete;  // binding its parts will name the one at fault
  if (unknown_codes != nullptr) {
    fail("{} is {}, an unknown format. {}", unknown_codes->label(), unknown_codes->header().type_and_shape(),
         kSupported);
  }
  fail("{}: tensor {}.weight (or .weight_packed) is missing", tensors.source(), module);
}

}  // namespace sluice
