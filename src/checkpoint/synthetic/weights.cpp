// A random network is a useful stand-in only if every part of it matters to the output and no part saturates. So the
// weights are scaled for these properties, at any width and depth:
//
// - The embedding has unit variance, and all the MLPs together add as much again. A token therefore stays itself
//   through the layers, and routing differs from token to token.
// - Attention scores have a deviation of 3, so a few keys carry each head and a wrong choice of blocks shows.
// - Attention passes on whatever all tokens have in common, and averages the rest away. A strong attention output
//   would grow that common part layer by layer until every token chose the same experts, so its gain is modest.
// - Gate and up have a deviation of 2.5, so SwiGLU's clamps at 7 act on a few values in a thousand.

#include "checkpoint/synthetic/parts.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/fail.h"
#include "checkpoint/formats/format.h"

namespace sluice::checkpoint {
namespace {

constexpr int64_t kMaxRoutedExperts = 1 << 16;  // nine times the release's; the tensors' list takes memory

constexpr double kNormSpread = 0.4;
constexpr double kQueryKeyNormCentre = 0.7;  // scores have a deviation of about (1 + this)^2
constexpr double kMlpInputDeviation = 2.5;
constexpr double kSwigluRms = 4.7;        // of SwiGLU's output, for such inputs
constexpr double kAttentionVariance = 2;  // summed over the layers, if each head attended to a single key
constexpr double kLogitDeviation = 2;

class RandomTensor final : public ListedTensor {
 public:
  RandomTensor(TensorHeader header, ByteSource source) : ListedTensor(std::move(header)), source_(std::move(source)) {}

 private:
  std::string place() const override { return "the synthetic checkpoint"; }
  void read_within_bounds(uint64_t offset, std::span<std::byte> out) const override { source_(offset, out); }

  ByteSource source_;
};

// The deviation of a module's outputs, for inputs of unit variance.
double gain(const ModelConfig& config, ModuleRole role) {
  const auto layers = static_cast<double>(config.layers.size());
  const double mlp_output = 1 / (kSwigluRms * std::sqrt(layers));
  switch (role) {
    case ModuleRole::kHead:
      return kLogitDeviation;
    case ModuleRole::kAttentionOutput:
      return std::sqrt(kAttentionVariance / layers);
    case ModuleRole::kDenseInput:
    case ModuleRole::kSharedInput:
    case ModuleRole::kExpertInput:
      return kMlpInputDeviation;
    case ModuleRole::kDenseOutput:
      return mlp_output;
    case ModuleRole::kSharedOutput:
      return mlp_output / std::numbers::sqrt2;
    case ModuleRole::kExpertOutput:  // the picks' weights are about equal and add up to routed_scale
      return mlp_output / std::numbers::sqrt2 * std::sqrt(config.experts_per_token) / config.routed_scale;
    default:
      return 1;
  }
}

struct Range {
  double centre;
  double spread;
};

Range range_of(const ModelConfig& config, const TensorHeader& header, ModuleRole role) {
  switch (role) {
    case ModuleRole::kQueryKeyNorm:
      return {kQueryKeyNormCentre, kNormSpread};
    case ModuleRole::kVisionNorm:  // applied as w, where the text model's are applied as 1 + w
      return {1, kNormSpread};
    case ModuleRole::kRouterBias:  // with fewer picks the best scores lie closer, so a bias skews the load more
      return {0, std::min(0.06, 0.3 * config.experts_per_token / config.experts)};
    case ModuleRole::kRouter:
    case ModuleRole::kPatchEmbedding: {  // outputs of unit variance
      const uint64_t inputs = header.bytes() / sizeof(float) / header.shape.front();
      return {0, std::sqrt(3 / static_cast<double>(inputs))};
    }
    default:
      return {0, kNormSpread};
  }
}

class RandomFiller final : public LayoutVisitor {
 public:
  RandomFiller(const ModelConfig& config, CheckpointFormat format, uint64_t seed, TensorTable& tensors)
      : config_(&config), format_(format), seed_(seed), tensors_(&tensors) {}

  const Tensor* tensor(const TensorHeader& header, ModuleRole role) override {
    const auto [centre, spread] = range_of(*config_, header, role);
    const auto uniform = header.dtype == "F32" ? uniform_f32 : uniform_bf16;
    tensors_->add(std::make_unique<RandomTensor>(
        header, uniform(random_key(seed_, header.name), centre - spread, centre + spread)));
    return nullptr;
  }

  StoredLinear linear(const Module& module) override {
    const Coding coding = module_coding(format_, module, *config_);
    const double deviation =
        module.role == ModuleRole::kEmbedding ? 1 : gain(*config_, module.role) / std::sqrt(module.columns);
    const std::vector<Part> parts = coding.format->parts(module.rows, module.columns, coding);
    std::vector<ByteSource> sources = coding.format->random_parts(random_key(seed_, module.name), deviation, coding);
    for (size_t part = 0; part < parts.size(); ++part) {
      tensors_->add(std::make_unique<RandomTensor>(module.header(parts[part]), std::move(sources[part])));
    }
    return {};
  }

 private:
  const ModelConfig* config_;
  CheckpointFormat format_;
  uint64_t seed_;
  TensorTable* tensors_;
};

}  // namespace

TensorTable make_random_tensors(const ModelConfig& config, const std::optional<VisionConfig>& vision,
                                CheckpointFormat format, uint64_t seed) {
  const int64_t experts = std::ranges::count(config.layers, true, &LayerKind::moe) * config.experts;
  if (experts > kMaxRoutedExperts) {
    fail("a synthetic checkpoint may have {} experts over all its layers, not {}", kMaxRoutedExperts, experts);
  }
  if (format == CheckpointFormat::kExl3 && config.vocabulary % kWidthMultiple != 0) {
    fail("an EXL3 head needs a vocabulary that is a multiple of {}, not {}", kWidthMultiple, config.vocabulary);
  }
  for (const int width : {config.hidden_width, config.dense_width, config.expert_width, config.shared_width}) {
    if (width % least_expert_width(format) == 0) continue;
    fail("GGUF's types need widths that are multiples of {}, not {}", kSuperblockColumns, width);
  }
  return make_random_tensors(config, format, seed, [&](LayoutVisitor& filler) {
    visit_text_model(config, naming_of(format), filler);
    if (vision) visit_vision_tower(*vision, config.hidden_width, filler);
  });
}

TensorTable make_random_tensors(const ModelConfig& config, CheckpointFormat format, uint64_t seed,
                                const std::function<void(LayoutVisitor&)>& walk) {
  TensorTable tensors("the synthetic checkpoint");
  RandomFiller filler(config, format, seed, tensors);
  walk(filler);
  return tensors;
}

}  // namespace sluice::checkpoint
