#pragma once

// The weight formats, and the one table of their traits. Code outside a back end's dequantization asks the table, and
// names no format. docs/contributing.md says how to add one.

#include <type_traits>

namespace sluice {

// How a linear module's weights are held in memory. Several kinds of stored tensors may load as one format.
enum class WeightFormat {
  // clang-format off
  kBf16, kMxfp8, kNvfp4, kMxfp4, kFp8, kAffine3, kAffine4, kAffine8, kTrellis,
  // ggml's types, which GGUF files hold: ops/ggml.h
  kQ80, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K, kIq4Xs, kIq3S, kIq3Xxs, kIq2S, kIq2Xs, kIq2Xxs, kIq1M, kIq1S,
  kSplitBf16,  // for the head: ops/split_bf16.h
  // clang-format on
};

enum class CodeType { kBf16, kE4m3, kE2m1, kUnsigned, kTrellis, kGgml };
enum class ScaleType { kNone, kE8m0, kE4m3, kBf16AndBias, kF32, kF16 };
// An fp32 factor that multiplies a matmul's sums.
enum class OutputScale { kNone, kPerModule, kPerRow };

inline constexpr int kMaxTrellisBits = 8;
// The rows of a matrix in one of ggml's types are a multiple of this long.
inline constexpr int kSuperblockColumns = 256;

struct FormatTraits {
  const char* name;
  CodeType codes;
  int code_bits;  // of a trellis, the most: each module says how wide its own are
  ScaleType scales = ScaleType::kNone;
  int block_scale_bytes = 0;  // in memory, for each 64 weights of a row
  OutputScale output_scale = OutputScale::kNone;
  // The matmul takes fp16 inputs, and runs between the two Hadamard rotations of ops/trellis.h.
  bool rotated = false;
  int ggml_bytes = 0;  // of kSuperblockColumns weights in one of ggml's types, whose blocks hold their own scales
};

constexpr FormatTraits ggml_traits(const char* name, int bytes) {
  return {name, CodeType::kGgml, 0, ScaleType::kNone, 0, OutputScale::kPerModule, false, bytes};
}

// A format that either switch lacks must not compile, since it would run into the unreachable end.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"

// A switch and not an array, so that GPU code may call it too.
constexpr FormatTraits traits_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::kBf16:
      return {"BF16", CodeType::kBf16, 16};
    case WeightFormat::kSplitBf16:
      return {"split BF16", CodeType::kBf16, 16, ScaleType::kNone, 1};
    case WeightFormat::kMxfp8:
      return {"MXFP8", CodeType::kE4m3, 8, ScaleType::kE8m0, 2};
    case WeightFormat::kNvfp4:
      return {"NVFP4", CodeType::kE2m1, 4, ScaleType::kE4m3, 4, OutputScale::kPerModule};
    case WeightFormat::kMxfp4:
      return {"MXFP4", CodeType::kE2m1, 4, ScaleType::kE8m0, 2};
    case WeightFormat::kFp8:
      return {"per-channel FP8", CodeType::kE4m3, 8, ScaleType::kF32, 0, OutputScale::kPerRow};
    case WeightFormat::kAffine3:
      return {"3-bit affine", CodeType::kUnsigned, 3, ScaleType::kBf16AndBias, 4};
    case WeightFormat::kAffine4:
      return {"4-bit affine", CodeType::kUnsigned, 4, ScaleType::kBf16AndBias, 4};
    case WeightFormat::kAffine8:
      return {"8-bit affine", CodeType::kUnsigned, 8, ScaleType::kBf16AndBias, 4};
    case WeightFormat::kTrellis:
      return {"EXL3", CodeType::kTrellis, kMaxTrellisBits, ScaleType::kF16, 0, OutputScale::kNone, true};
      // clang-format off
    case WeightFormat::kQ80: return ggml_traits("Q8_0", 272);
    case WeightFormat::kQ2K: return ggml_traits("Q2_K", 84);
    case WeightFormat::kQ3K: return ggml_traits("Q3_K", 110);
    case WeightFormat::kQ4K: return ggml_traits("Q4_K", 144);
    case WeightFormat::kQ5K: return ggml_traits("Q5_K", 176);
    case WeightFormat::kQ6K: return ggml_traits("Q6_K", 210);
    case WeightFormat::kIq4Xs: return ggml_traits("IQ4_XS", 136);
    case WeightFormat::kIq3S: return ggml_traits("IQ3_S", 110);
    case WeightFormat::kIq3Xxs: return ggml_traits("IQ3_XXS", 98);
    case WeightFormat::kIq2S: return ggml_traits("IQ2_S", 82);
    case WeightFormat::kIq2Xs: return ggml_traits("IQ2_XS", 74);
    case WeightFormat::kIq2Xxs: return ggml_traits("IQ2_XXS", 66);
    case WeightFormat::kIq1M: return ggml_traits("IQ1_M", 56);
    case WeightFormat::kIq1S: return ggml_traits("IQ1_S", 50);
      // clang-format on
  }
  __builtin_unreachable();
}

constexpr const char* name_of(WeightFormat format) { return traits_of(format).name; }
constexpr bool is_affine(WeightFormat format) { return traits_of(format).scales == ScaleType::kBf16AndBias; }
constexpr bool is_trellis(WeightFormat format) { return traits_of(format).codes == CodeType::kTrellis; }
constexpr bool is_ggml(WeightFormat format) { return traits_of(format).codes == CodeType::kGgml; }
constexpr bool is_rotated(WeightFormat format) { return traits_of(format).rotated; }

template <WeightFormat kFormat>
using FormatConstant = std::integral_constant<WeightFormat, kFormat>;

// Calls `action` with the format as a compile-time constant. ggml's types have kernels of their own, and
// ops::ggml::with_type().
template <typename Action>
auto with_format(WeightFormat format, Action action) {
  using enum WeightFormat;
  switch (format) {
      // clang-format off
    case kBf16: return action(FormatConstant<kBf16>{});
    case kMxfp8: return action(FormatConstant<kMxfp8>{});
    case kNvfp4: return action(FormatConstant<kNvfp4>{});
    case kMxfp4: return action(FormatConstant<kMxfp4>{});
    case kFp8: return action(FormatConstant<kFp8>{});
    case kAffine3: return action(FormatConstant<kAffine3>{});
    case kAffine4: return action(FormatConstant<kAffine4>{});
    case kAffine8: return action(FormatConstant<kAffine8>{});
    case kTrellis: return action(FormatConstant<kTrellis>{});
    case kQ80: case kQ2K: case kQ3K: case kQ4K: case kQ5K: case kQ6K: case kIq4Xs:
    case kIq3S: case kIq3Xxs: case kIq2S: case kIq2Xs: case kIq2Xxs: case kIq1M: case kIq1S:
    case kSplitBf16: break;
      // clang-format on
  }
  __builtin_unreachable();
}

#pragma GCC diagnostic pop

// The same for a GEMV of dense weights, which alone may meet the head's format.
template <typename Action>
auto with_gemv_format(WeightFormat format, Action action) {
  if (format == WeightFormat::kSplitBf16) return action(FormatConstant<WeightFormat::kSplitBf16>{});
  return with_format(format, action);
}

}  // namespace sluice
