#include "checkpoint/layout.h"

#include <fmt/format.h>

#include "checkpoint/formats/format.h"

namespace sluice {
namespace {

const Tensor* visit_norm(LayoutVisitor& visitor, const std::string& module, int width, Role role = Role::kNorm) {
  return visitor.tensor({module + ".weight", "BF16", {width}}, role);
}

StoredMlp visit_mlp(LayoutVisitor& visitor, const std::string& prefix, int hidden, int width, Role output_role) {
  return {.gate = visitor.linear(prefix + "gate_proj", Role::kMlpInput, width, hidden),
          .up = visitor.linear(prefix + "up_proj", Role::kMlpInput, width, hidden),
          .down = visitor.linear(prefix + "down_proj", output_role, hidden, width)};
}

void visit_attention(LayoutVisitor& visitor, const std::string& prefix, const ModelConfig& config, bool sparse,
                     StoredLayer& layer) {
  const auto project = [&](const char* name, int heads) {
    return visitor.linear(prefix + name, Role::kAttentionInput, heads * kHeadWidth, config.hidden_width);
  };
  layer.query = project("q_proj", config.query_heads());
  layer.key = project("k_proj", config.kv_heads);
  layer.value = project("v_proj", config.kv_heads);
  layer.output =
      visitor.linear(prefix + "o_proj", Role::kAttentionOutput, config.hidden_width, config.query_heads() * kHeadWidth);
  layer.query_norm = visit_norm(visitor, prefix + "q_norm", kHeadWidth, Role::kQueryKeyNorm);
  layer.key_norm = visit_norm(visitor, prefix + "k_norm", kHeadWidth, Role::kQueryKeyNorm);
  if (!sparse) return;
  layer.index_query = project("index_q_proj", config.kv_heads);
  layer.index_key = project("index_k_proj", 1);
  layer.index_query_norm = visit_norm(visitor, prefix + "index_q_norm", kHeadWidth);
  layer.index_key_norm = visit_norm(visitor, prefix + "index_k_norm", kHeadWidth);
}

void visit_moe(LayoutVisitor& visitor, const std::string& prefix, const ModelConfig& config, StoredLayer& layer) {
  const int hidden = config.hidden_width;
  layer.router = visitor.tensor({prefix + "gate.weight", "F32", {config.experts, hidden}}, Role::kRouter);
  layer.router_bias = visitor.tensor({prefix + "e_score_correction_bias", "F32", {config.experts}}, Role::kRouterBias);
  layer.mlp = visit_mlp(visitor, prefix + "shared_experts.", hidden, config.shared_width, Role::kSharedOutput);
  for (int index = 0; index < config.experts; ++index) {
    const std::string expert = fmt::format("{}experts.{}.", prefix, index);
    layer.experts.push_back({.gate = visitor.linear(expert + "w1", Role::kExpertInput, config.expert_width, hidden),
                             .up = visitor.linear(expert + "w3", Role::kExpertInput, config.expert_width, hidden),
                             .down = visitor.linear(expert + "w2", Role::kExpertOutput, hidden, config.expert_width)});
  }
}

class Lister final : public LayoutVisitor {
 public:
  Lister(CheckpointFormat format, std::vector<TensorHeader>& list) : format_(format), list_(&list) {}

  const Tensor* tensor(const TensorHeader& header, Role /*role*/) override {
    list_->push_back(header);
    return nullptr;
  }

  StoredLinear linear(const std::string& module, Role role, int rows, int columns) override {
    for (const Part& part : format_of(module_format(format_, role)).parts(rows, columns)) {
      list_->push_back(part.header(module));
    }
    return {};
  }

 private:
  CheckpointFormat format_;
  std::vector<TensorHeader>* list_;
};

}  // namespace

StoredModel visit_text_model(const ModelConfig& config, LayoutVisitor& visitor) {
  const int hidden = config.hidden_width;
  StoredModel model;
  model.embedding = visitor.linear(std::string(kEmbeddingModule), Role::kEmbedding, config.vocabulary, hidden).codes;
  for (const LayerKind& kind : config.layers) {
    const std::string prefix = fmt::format("language_model.model.layers.{}.", model.layers.size());
    StoredLayer& layer = model.layers.emplace_back();
    layer.input_norm = visit_norm(visitor, prefix + "input_layernorm", hidden);
    visit_attention(visitor, prefix + "self_attn.", config, kind.sparse_attention, layer);
    layer.post_attention_norm = visit_norm(visitor, prefix + "post_attention_layernorm", hidden);
    if (kind.moe) {
      visit_moe(visitor, prefix + "block_sparse_moe.", config, layer);
    } else {
      layer.mlp = visit_mlp(visitor, prefix + "mlp.", hidden, config.dense_width, Role::kDenseOutput);
    }
  }
  model.final_norm = visit_norm(visitor, "language_model.model.norm", hidden);
  model.head = visitor.linear("language_model.lm_head", Role::kHead, config.vocabulary, hidden);
  return model;
}

void visit_vision_tower(const VisionConfig& vision, int text_width, LayoutVisitor& visitor) {
  const int hidden = vision.hidden_width;
  const auto norm = [&](const std::string& module) {
    visit_norm(visitor, module, hidden, Role::kVisionNorm);
    visitor.tensor({module + ".bias", "BF16", {hidden}}, Role::kVisionBias);
  };
  const auto linear = [&](const std::string& module, int rows, int columns) {
    visitor.linear(module, Role::kVisionLinear, rows, columns);
    visitor.tensor({module + ".bias", "BF16", {rows}}, Role::kVisionBias);
  };

  const std::string tower = "vision_tower.vision_model.";
  const Shape patches{hidden, vision.channels, vision.patch_frames, vision.patch_side, vision.patch_side};
  visitor.tensor({tower + "embeddings.patch_embedding.weight", "F32", patches}, Role::kPatchEmbedding);
  norm(tower + "pre_layrnorm");  // spelled so
  for (int index = 0; index < vision.layers; ++index) {
    const std::string layer = fmt::format("{}encoder.layers.{}.", tower, index);
    norm(layer + "layer_norm1");
    for (const char* name : {"q", "k", "v", "out"}) linear(layer + "self_attn." + name + "_proj", hidden, hidden);
    norm(layer + "layer_norm2");
    linear(layer + "mlp.fc1", vision.mlp_width, hidden);
    linear(layer + "mlp.fc2", hidden, vision.mlp_width);
  }
  linear("multi_modal_projector.linear_1", vision.projector_width, hidden);
  linear("multi_modal_projector.linear_2", text_width, vision.projector_width);
  linear("patch_merge_mlp.linear_1", vision.projector_width, text_width * vision.merge_side * vision.merge_side);
  linear("patch_merge_mlp.linear_2", text_width, vision.projector_width);
}

bool is_vision_tensor(std::string_view name) {
  return name.starts_with("vision_tower.") || name.starts_with("multi_modal_projector.") ||
         name.starts_with("patch_merge_mlp.");
}

WeightFormat module_format(CheckpointFormat format, Role role) {
  const bool never_quantised = role == Role::kEmbedding || role == Role::kHead || role == Role::kVisionLinear;
  if (never_quantised || format == CheckpointFormat::kBf16) return WeightFormat::kBf16;
  const bool routed = role == Role::kExpertInput || role == Role::kExpertOutput;
  return routed && format == CheckpointFormat::kRelease ? WeightFormat::kNvfp4 : WeightFormat::kMxfp8;
}

std::vector<TensorHeader> expected_tensors(const ModelConfig& config, const std::optional<VisionConfig>& vision,
                                           CheckpointFormat format) {
  std::vector<TensorHeader> list;
  Lister lister(format, list);
  visit_text_model(config, lister);
  if (vision) visit_vision_tower(*vision, config.hidden_width, lister);
  return list;
}

}  // namespace sluice
