#include "checkpoint/schema/layout.h"

#include <fmt/format.h>

#include <utility>

#include "checkpoint/io/tensor_window.h"

namespace sluice::checkpoint {
namespace {

const Tensor* visit_norm(LayoutVisitor& visitor, const std::string& module, int width,
                         ModuleRole role = ModuleRole::kNorm) {
  return visitor.tensor({module + ".weight", "BF16", {width}}, role);
}

// Hands out the rows of stacked modules in order.
class Stack {
 public:
  Stack(const StoredLinear& whole, int copies, StoredModel& owner)
      : whole_(whole), all_rows_(int64_t{whole.rows} * copies), owner_(&owner) {}

  StoredLinear take(int rows) {
    StoredLinear part = whole_;
    part.rows = rows;
    for (const Tensor** tensor : {&part.codes, &part.scales, &part.biases}) {
      if (*tensor == nullptr) continue;
      const uint64_t row_bytes = (*tensor)->bytes() / all_rows_;
      const uint64_t bytes = rows * row_bytes;
      const TensorWindow::Place place{.start = taken_ * row_bytes, .width = bytes, .stride = bytes, .rows = 1};
      *tensor = owner_->slices.emplace_back(std::make_shared<TensorWindow>(**tensor, place)).get();
    }
    taken_ += rows;
    return part;
  }

 private:
  StoredLinear whole_;
  int64_t all_rows_;
  int64_t taken_ = 0;
  StoredModel* owner_;
};

class LayerWalk {
 public:
  LayerWalk(const ModelConfig& config, Naming naming, LayoutVisitor& visitor, StoredModel& model)
      : config_(&config),
        visitor_(&visitor),
        model_(&model),
        stacked_(naming == Naming::kStacked),
        index_(static_cast<int>(model.layers.size())) {}

  StoredLayer visit(const std::string& prefix) {
    const LayerKind kind = config_->layers[index_];
    const int hidden = config_->hidden_width;
    layer_.input_norm = visit_norm(*visitor_, prefix + "input_layernorm", hidden);
    attention(prefix + "self_attn.", kind.sparse_attention);
    layer_.post_attention_norm = visit_norm(*visitor_, prefix + "post_attention_layernorm", hidden);
    if (kind.moe) {
      moe(prefix + (stacked_ ? "mlp." : "block_sparse_moe."));
    } else {
      layer_.mlp = mlp(prefix + "mlp.", config_->dense_width, ModuleRole::kDenseInput, ModuleRole::kDenseOutput);
    }
    return std::move(layer_);
  }

 private:
  StoredLinear linear(std::string name, ModuleRole role, int rows, int columns, int stacked_experts = 0) {
    return visitor_->linear({std::move(name), role, rows, columns, index_, stacked_experts});
  }

  StoredMlp mlp(const std::string& prefix, int width, ModuleRole input, ModuleRole output) {
    const int hidden = config_->hidden_width;
    if (stacked_) {
      Stack gate_up(linear(prefix + "gate_up_proj", input, 2 * width, hidden), 1, *model_);
      return {gate_up.take(width), gate_up.take(width), linear(prefix + "down_proj", output, hidden, width)};
    }
    return {.gate = linear(prefix + "gate_proj", input, width, hidden),
            .up = linear(prefix + "up_proj", input, width, hidden),
            .down = linear(prefix + "down_proj", output, hidden, width)};
  }

  void attention(const std::string& prefix, bool sparse) {
    const int hidden = config_->hidden_width;
    const int heads = config_->query_heads();
    const int kv_heads = config_->kv_heads;
    const int all_heads = heads + (2 * kv_heads) + (sparse ? kv_heads + 1 : 0);
    Stack stack(stacked_ ? linear(prefix + "qkv_proj", ModuleRole::kAttentionInput, all_heads * kHeadWidth, hidden)
                         : StoredLinear{},
                1, *model_);
    const auto project = [&](const char* name, int count, ModuleRole role = ModuleRole::kAttentionInput) {
      const int rows = count * kHeadWidth;
      return stacked_ ? stack.take(rows) : linear(prefix + name, role, rows, hidden);
    };
    layer_.query = project("q_proj", heads);
    layer_.key = project("k_proj", kv_heads);
    layer_.value = project("v_proj", kv_heads);
    layer_.output = linear(prefix + "o_proj", ModuleRole::kAttentionOutput, hidden, heads * kHeadWidth);
    layer_.query_norm = visit_norm(*visitor_, prefix + "q_norm", kHeadWidth, ModuleRole::kQueryKeyNorm);
    layer_.key_norm = visit_norm(*visitor_, prefix + "k_norm", kHeadWidth, ModuleRole::kQueryKeyNorm);
    if (!sparse) return;
    layer_.index_query = project("index_q_proj", kv_heads, ModuleRole::kIndexer);
    layer_.index_key = project("index_k_proj", 1, ModuleRole::kIndexer);
    layer_.index_query_norm = visit_norm(*visitor_, prefix + "index_q_norm", kHeadWidth);
    layer_.index_key_norm = visit_norm(*visitor_, prefix + "index_k_norm", kHeadWidth);
  }

  void moe(const std::string& prefix) {
    const int hidden = config_->hidden_width;
    const int width = config_->expert_width;
    const int experts = config_->experts;
    layer_.router = visitor_->tensor({prefix + "gate.weight", "F32", {experts, hidden}}, ModuleRole::kRouter);
    layer_.router_bias =
        visitor_->tensor({prefix + "e_score_correction_bias", "F32", {experts}}, ModuleRole::kRouterBias);
    layer_.mlp =
        mlp(prefix + "shared_experts.", config_->shared_width, ModuleRole::kSharedInput, ModuleRole::kSharedOutput);
    if (stacked_) {
      Stack gate_up(linear(prefix + "switch_mlp.gate_up_proj", ModuleRole::kExpertInput, 2 * width, hidden, experts),
                    experts, *model_);
      Stack down(linear(prefix + "switch_mlp.down_proj", ModuleRole::kExpertOutput, hidden, width, experts), experts,
                 *model_);
      for (int index = 0; index < experts; ++index) {
        layer_.experts.push_back({gate_up.take(width), gate_up.take(width), down.take(hidden)});
      }
      return;
    }
    for (int index = 0; index < experts; ++index) {
      const std::string expert = fmt::format("{}experts.{}.", prefix, index);
      layer_.experts.push_back({.gate = linear(expert + "w1", ModuleRole::kExpertInput, width, hidden),
                                .up = linear(expert + "w3", ModuleRole::kExpertInput, width, hidden),
                                .down = linear(expert + "w2", ModuleRole::kExpertOutput, hidden, width)});
    }
  }

  const ModelConfig* config_;
  LayoutVisitor* visitor_;
  StoredModel* model_;
  bool stacked_;
  int index_;
  StoredLayer layer_;
};

std::string root_of(Naming naming) { return naming == Naming::kStacked ? "" : "language_model."; }

}  // namespace

TensorHeader Module::header(const Part& part) const {
  TensorHeader header = part.header(name);
  if (stacked_experts > 0) header.shape.insert(header.shape.begin(), stacked_experts);
  return header;
}

StoredModel visit_text_model(const ModelConfig& config, Naming naming, LayoutVisitor& visitor) {
  const int hidden = config.hidden_width;
  const std::string root = root_of(naming);
  const StoredLinear embedding =
      visitor.linear({root + "model.embed_tokens", ModuleRole::kEmbedding, config.vocabulary, hidden});
  StoredModel model{embedding.codes, embedding.scales, embedding.biases};
  if (is_ggml(embedding.format)) model.ggml_embedding = embedding;
  for (int index = 0; index < std::ssize(config.layers); ++index) {
    model.layers.push_back(
        LayerWalk(config, naming, visitor, model).visit(fmt::format("{}model.layers.{}.", root, index)));
  }
  model.final_norm = visit_norm(visitor, root + "model.norm", hidden);
  model.head = visitor.linear({root + "lm_head", ModuleRole::kHead, config.vocabulary, hidden});
  return model;
}

StoredTower visit_vision_tower(const VisionConfig& vision, int text_width, LayoutVisitor& visitor) {
  StoredTower stored{vision};
  const int hidden = vision.hidden_width;
  const auto noted = [&](const Tensor* tensor) { return stored.tensors.emplace_back(tensor); };
  const auto with_bias = [&](const Tensor* weight, const std::string& module, int rows) {
    return StoredBiased{noted(weight),
                        noted(visitor.tensor({module + ".bias", "BF16", {rows}}, ModuleRole::kVisionBias))};
  };
  const auto norm = [&](const std::string& module) {
    return with_bias(visit_norm(visitor, module, hidden, ModuleRole::kVisionNorm), module, hidden);
  };
  const auto linear = [&](const std::string& module, int rows, int columns) {
    return with_bias(visitor.linear({module, ModuleRole::kVisionLinear, rows, columns}).codes, module, rows);
  };

  const std::string tower = "vision_tower.vision_model.";
  const Shape patches{hidden, vision.channels, vision.patch_frames, vision.patch_side, vision.patch_side};
  stored.patch_embedding =
      noted(visitor.tensor({tower + "embeddings.patch_embedding.weight", "F32", patches}, ModuleRole::kPatchEmbedding));
  stored.first_norm = norm(tower + "pre_layrnorm");  // spelled so
  for (int index = 0; index < vision.layers; ++index) {
    const std::string layer = fmt::format("{}encoder.layers.{}.", tower, index);
    const auto projection = [&](const char* name) { return linear(layer + "self_attn." + name, hidden, hidden); };
    stored.layers.push_back({norm(layer + "layer_norm1"), projection("q_proj"), projection("k_proj"),
                             projection("v_proj"), projection("out_proj"), norm(layer + "layer_norm2"),
                             linear(layer + "mlp.fc1", vision.mlp_width, hidden),
                             linear(layer + "mlp.fc2", hidden, vision.mlp_width)});
  }
  const int inner = vision.projector_width;
  stored.projector_up = linear("multi_modal_projector.linear_1", inner, hidden);
  stored.projector_down = linear("multi_modal_projector.linear_2", text_width, inner);
  stored.merger_up = linear("patch_merge_mlp.linear_1", inner, text_width * vision.merge_side * vision.merge_side);
  stored.merger_down = linear("patch_merge_mlp.linear_2", text_width, inner);
  return stored;
}

bool is_vision_tensor(std::string_view name) {
  return name.starts_with("vision_tower.") || name.starts_with("multi_modal_projector.") ||
         name.starts_with("patch_merge_mlp.");
}

}  // namespace sluice::checkpoint
