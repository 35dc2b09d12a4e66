#include "checkpoint/lora/names.h"

#include <algorithm>
#include <charconv>

#include "checkpoint/schema/tower.h"

namespace sluice::checkpoint {
namespace {

struct ModuleSpelling {
  std::string_view name;
  LoraTarget target;
  bool with_up = false;
};

constexpr auto kAttentionSpellings = std::to_array<ModuleSpelling>({
    {"q_proj", LoraTarget::kQuery},
    {"k_proj", LoraTarget::kKey},
    {"v_proj", LoraTarget::kValue},
    {"o_proj", LoraTarget::kOutput},
    {"indexer.q_proj", LoraTarget::kIndexQuery},
    {"indexer.k_proj", LoraTarget::kIndexKey},
    {"index_q_proj", LoraTarget::kIndexQuery},
    {"index_k_proj", LoraTarget::kIndexKey},
});
constexpr auto kMlpSpellings = std::to_array<ModuleSpelling>({
    {"gate_up_proj", LoraTarget::kGate, true},
    {"gate_proj", LoraTarget::kGate},
    {"up_proj", LoraTarget::kUp},
    {"down_proj", LoraTarget::kDown},
});
constexpr auto kExpertSpellings = std::to_array<ModuleSpelling>({
    {"gate_up_proj", LoraTarget::kExpertGate, true},
    {"gate_proj", LoraTarget::kExpertGate},
    {"up_proj", LoraTarget::kExpertUp},
    {"down_proj", LoraTarget::kExpertDown},
    {"w1", LoraTarget::kExpertGate},
    {"w3", LoraTarget::kExpertUp},
    {"w2", LoraTarget::kExpertDown},
});
constexpr auto kTowerSpellings = std::to_array<ModuleSpelling>({
    {"self_attn.q_proj", LoraTarget::kTowerQuery},
    {"self_attn.k_proj", LoraTarget::kTowerKey},
    {"self_attn.v_proj", LoraTarget::kTowerValue},
    {"self_attn.out_proj", LoraTarget::kTowerOutput},
    {"mlp.fc1", LoraTarget::kTowerUp},
    {"mlp.fc2", LoraTarget::kTowerDown},
});
constexpr auto kLoneSpellings = std::to_array<ModuleSpelling>({
    {"embed_tokens", LoraTarget::kEmbedding},
    {"lm_head", LoraTarget::kHead},
    {"multi_modal_projector.linear_1", LoraTarget::kProjectorUp},
    {"multi_modal_projector.linear_2", LoraTarget::kProjectorDown},
    {"multi_modal_projector.merge_linear_1", LoraTarget::kMergerUp},
    {"multi_modal_projector.merge_linear_2", LoraTarget::kMergerDown},
    {"patch_merge_mlp.linear_1", LoraTarget::kMergerUp},
    {"patch_merge_mlp.linear_2", LoraTarget::kMergerDown},
});

// Reads a dotted name from its start.
class NameReader {
 public:
  explicit NameReader(std::string_view name) : rest_(name) {}

  bool take(std::string_view start) {
    if (!rest_.starts_with(start)) return false;
    rest_.remove_prefix(start.size());
    return true;
  }

  // A number and its dot.
  std::optional<int> take_index() {
    int index = -1;
    const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), index).ptr;
    rest_.remove_prefix(end - rest_.data());
    return index >= 0 && take(".") ? std::optional(index) : std::nullopt;
  }

  std::optional<NamedModule> as_one_of(std::span<const ModuleSpelling> spellings, int layer = 0) const {
    const auto found = std::ranges::find(spellings, rest_, &ModuleSpelling::name);
    if (found == spellings.end()) return std::nullopt;
    return NamedModule{found->target, layer, found->with_up};
  }

 private:
  std::string_view rest_;
};

std::optional<NamedModule> read_layer_module(NameReader name, const ModelConfig& config) {
  const int layer = name.take_index().value_or(kMaxLayers);
  if (layer >= std::ssize(config.layers)) return std::nullopt;
  if (name.take("self_attn.")) return name.as_one_of(kAttentionSpellings, layer);
  if (!name.take("mlp.") && !name.take("block_sparse_moe.")) return std::nullopt;
  if (!config.layers[layer].moe || name.take("shared_experts.")) return name.as_one_of(kMlpSpellings, layer);
  if (!name.take("experts.")) return name.as_one_of(std::array{ModuleSpelling{"gate", LoraTarget::kRouter}}, layer);
  const std::optional<int> expert = name.take_index();
  std::optional<NamedModule> module = name.as_one_of(kExpertSpellings, layer);
  if (!module || expert >= config.experts) return std::nullopt;
  module->stacked = !expert;
  module->expert = expert;
  return module;
}

std::optional<NamedModule> read_module(NameReader name, const ModelConfig& config) {
  while (name.take("model.") || name.take("language_model.")) {
  }
  if (name.take("layers.")) return read_layer_module(name, config);
  if (!name.take("vision_tower.")) return name.as_one_of(kLoneSpellings);
  name.take("vision_model.encoder.");
  const std::optional<int> layer = name.take("layers.") ? name.take_index() : std::nullopt;
  return layer ? name.as_one_of(kTowerSpellings, *layer) : std::nullopt;
}

ModuleWidths tower_widths_of(const VisionConfig& sizes, int text_width, LoraTarget target, int layer) {
  using enum LoraTarget;
  if (layer >= (target < kProjectorUp ? sizes.layers : 1)) return {};
  const int width = sizes.hidden_width;
  if (target == kTowerUp) return {width, sizes.mlp_width};
  if (target == kTowerDown) return {sizes.mlp_width, width};
  if (target == kProjectorUp) return {width, sizes.projector_width};
  if (target == kMergerUp) return {text_width * sizes.merge_side * sizes.merge_side, sizes.projector_width};
  if (target == kProjectorDown || target == kMergerDown) return {sizes.projector_width, text_width};
  return {width, width};
}

}  // namespace

ModuleWidths widths_of(const Checkpoint& model, LoraTarget target, int layer) {
  using enum LoraTarget;
  const ModelConfig& config = model.config();
  const int hidden = config.hidden_width;
  if (target >= kTowerQuery) {
    const StoredTower* tower = model.weights().tower.get();
    return tower == nullptr ? ModuleWidths{} : tower_widths_of(tower->sizes, hidden, target, layer);
  }
  if (layer >= (target < kEmbedding ? std::ssize(config.layers) : 1)) return {};
  const LayerKind kind = config.layers[layer];
  if (!kind.sparse_attention && (target == kIndexQuery || target == kIndexKey)) return {};
  if (!kind.moe && target >= kRouter && target <= kExpertDown) return {};
  const int queries = config.query_heads() * kHeadWidth;
  const int mlp = kind.moe ? config.shared_width : config.dense_width;
  switch (target) {
      // clang-format off
    case kQuery: return {hidden, queries};
    case kIndexKey: return {hidden, kHeadWidth};
    case kOutput: return {queries, hidden};
    case kGate: case kUp: return {hidden, mlp};
    case kDown: return {mlp, hidden};
    case kRouter: return {hidden, config.experts};
    case kExpertGate: case kExpertUp: return {hidden, config.expert_width};
    case kExpertDown: return {config.expert_width, hidden};
    case kEmbedding: return {config.vocabulary, hidden};
    case kHead: return {hidden, config.vocabulary};
    default: return {hidden, config.kv_heads * kHeadWidth};
      // clang-format on
  }
}

std::optional<NamedModule> find_module(std::string_view name, const Checkpoint& model) {
  const std::optional<NamedModule> module = read_module(NameReader(name), model.config());
  return module && widths_of(model, module->target, module->layer).inputs > 0 ? module : std::nullopt;
}

}  // namespace sluice::checkpoint
