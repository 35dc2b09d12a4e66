#include "checkpoint/schema/publications.h"

#include <algorithm>
#include <array>

#include "base/strings.h"

namespace sluice::checkpoint {
namespace {

using enum CheckpointFormat;

constexpr std::array kMix34WideLayers{19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
                                      33, 40, 42, 43, 44, 48, 49, 50, 52, 53, 57, 58, 59};
constexpr std::array kMix256kWideLayers{22, 24, 59};

Coding mlx_coding(std::span<const int> wide_layers, const Module& module, const ModelConfig& config) {
  if (!is_routed(module.role)) return affine_coding(8, 64);
  const bool wide = std::ranges::binary_search(wide_layers, module.layer * kReleaseLayers / std::ssize(config.layers));
  return wide ? affine_coding(4, 128) : affine_coding(3, 64);
}

Coding exl3_coding(ModuleRole role) {
  if (role == ModuleRole::kEmbedding) return {&kBf16Format};
  if (role == ModuleRole::kIndexer) return {&kF16Format};
  if (role == ModuleRole::kHead) return {&kExl3Format, 8};
  if (role == ModuleRole::kAttentionInput || role == ModuleRole::kAttentionOutput) return {&kExl3Format, 6};
  return {&kExl3Format, is_routed(role) ? 3 : 5};
}

// Where the publishers do not say which layers have which type, these are spread to give the published size.
std::string_view expert_type(CheckpointFormat format, bool down, int layer) {
  if (format == kUdQ8KXl || format == kUdQ4KXl) return "NVFP4";
  if (format == kMayaXs) return layer % 10 == 9 ? "IQ2_XXS" : "IQ1_S";
  if (format == kMayaS)
    return layer % 20 == 19 ? "IQ3_XXS" : layer % 20 == 14 ? "IQ2_S" : layer % 5 == 4 ? "IQ2_XS" : "IQ2_XXS";
  if (down) return layer == 52 || layer >= 58 ? "IQ4_XS" : "IQ3_XXS";
  if (format == kUdQ2KXl) return layer == 59 ? "IQ3_XXS" : "IQ2_XS";
  if (format == kUdIq2Xxs) return layer == 59 ? "IQ2_S" : "IQ2_XXS";
  return layer % 2 == 0 ? "IQ1_M" : "IQ2_XXS";
}

std::string_view gguf_type(CheckpointFormat format, ModuleRole role, int layer) {
  using enum ModuleRole;
  const bool is_maya = format == kMayaS || format == kMayaXs;
  if (is_routed(role)) return expert_type(format, role == kExpertOutput, layer);
  if (role == kIndexer) return is_maya ? "Q8_0" : "BF16";
  if (format == kUdQ8KXl) return "BF16";
  if (role == kEmbedding || role == kHead) {
    if (format == kUdQ4KXl) return "BF16";
    if (format == kMayaS || (is_maya && role == kHead)) return "Q6_K";
    return format == kUdQ2KXl && role == kEmbedding ? "Q5_K" : "Q4_K";
  }
  const bool is_down = role == kDenseOutput || role == kSharedOutput;
  if (format == kUdQ4KXl || (is_down && (format == kMayaS || (format == kUdQ2KXl && layer == 59)))) return "Q8_0";
  return is_down || format == kMayaS ? "Q6_K" : "Q5_K";
}

}  // namespace

const std::map<std::string, CheckpointFormat>& all_formats() {
  static const auto kNames = [] {
    std::map<std::string, CheckpointFormat> names = checkpoint_formats();
    names.insert({{"ud-q8_k_xl", kUdQ8KXl},
                  {"ud-q4_k_xl", kUdQ4KXl},
                  {"ud-q2_k_xl", kUdQ2KXl},
                  {"ud-iq2_xxs", kUdIq2Xxs},
                  {"ud-iq1_m", kUdIq1M},
                  {"maya-s", kMayaS},
                  {"maya-xs", kMayaXs}});
    return names;
  }();
  return kNames;
}

std::optional<std::string> published_gguf_format(std::string_view repository, std::string_view quantisation) {
  const std::string name = in_lower_case(quantisation);
  const auto format = all_formats().find(name);
  if (format == all_formats().end() || !is_gguf(format->second)) return std::nullopt;
  const std::string_view publisher =
      name.starts_with("maya") ? "peasantsmith/minimax-m3.1-flash-maya-gguf" : "unsloth/minimax-m3.1-flash-gguf";
  return in_lower_case(repository) == publisher ? std::optional(name) : std::nullopt;
}

const std::map<std::string, CheckpointFormat>& checkpoint_formats() {
  static const std::map<std::string, CheckpointFormat> kNames{
      {"release", kRelease}, {"mxfp8", kMxfp8}, {"bf16", kBf16},       {"modelopt", kModelOpt}, {"mxfp4", kMxfp4},
      {"fp8", kFp8},         {"mix34", kMix34}, {"mix256k", kMix256k}, {"exl3", kExl3}};
  return kNames;
}

Naming naming_of(CheckpointFormat format) {
  return format == kMix34 || format == kMix256k ? Naming::kStacked : Naming::kPublished;
}

Coding module_coding(CheckpointFormat format, const Module& module, const ModelConfig& config) {
  const ModuleRole role = module.role;
  if (role == ModuleRole::kVisionLinear) return {&kBf16Format};
  if (is_gguf(format)) {
    const auto layer = static_cast<int>((module.layer + 1) * kReleaseLayers / std::ssize(config.layers)) - 1;
    const Format* type = find_ggml_format(gguf_type(format, role, std::max(layer, 0)));
    return {type != nullptr ? type : &kBf16Format};
  }
  if (format == kMix34) return mlx_coding(kMix34WideLayers, module, config);
  if (format == kMix256k) return mlx_coding(kMix256kWideLayers, module, config);
  if (format == kExl3) return exl3_coding(role);
  if (is_routed(role)) {
    if (format == kRelease) return {&kNvfp4Format};
    if (format == kModelOpt) return {&kModelOptFormat};
    if (format == kFp8) return {&kFp8Format};
  }
  if (format == kMxfp4 && (is_routed(role) || role == ModuleRole::kSharedInput || role == ModuleRole::kSharedOutput)) {
    return {&kMxfp4Format};
  }
  const bool plain = role == ModuleRole::kEmbedding || role == ModuleRole::kHead || format == kBf16 ||
                     format == kMxfp4 || format == kFp8;
  return {plain ? &kBf16Format : &kMxfp8Format};
}

}  // namespace sluice::checkpoint
