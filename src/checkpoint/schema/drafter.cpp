#include "checkpoint/schema/drafter.h"

#include <utility>

#include "base/fail.h"
#include "checkpoint/io/tensor_window.h"
#include "checkpoint/schema/binding.h"

namespace sluice::checkpoint {
namespace {

class Walk {
 public:
  Walk(const DrafterConfig& config, LayoutVisitor& visitor)
      : config_(config),
        visitor_(visitor),
        hidden_(config.hidden_width),
        root_(config.is_dspark() ? "language_model.model.dspark." : "") {}

  StoredDrafter drafter() {
    StoredDrafter stored;
    stored.fusion = linear("fc", ModuleRole::kHead, hidden_, hidden_ * static_cast<int>(config_.taps.size()));
    stored.context_norm = norm("hidden_norm", hidden_);
    for (int index = 0; index < config_.layers; ++index) {
      stored.layers.push_back(layer(fmt::format("layers.{}.{}", index, config_.is_dspark() ? "decoder_layer." : "")));
    }
    stored.final_norm = norm(config_.is_dspark() ? "final_norm" : "norm", hidden_);
    const Shape table{config_.vocabulary, config_.rank};
    if (config_.is_dspark()) {
      stored.predecessors = tensor("markov_head.markov_w1.weight", table);
      stored.successors = tensor("markov_head.markov_w2.weight", table);
    } else {
      stored.predecessors = tensor("candidate_selector.predecessor_codebook", table);
      stored.successors = tensor("candidate_selector.successor_codebook", table);
      stored.selector_gate = linear("candidate_selector.hidden_projection", ModuleRole::kHead, config_.rank, hidden_);
    }
    if (config_.confidence_head) {
      stored.confidence_weights =
          tensor("confidence_head.proj.weight", {1, hidden_ + config_.rank}, ModuleRole::kRouter);
      stored.confidence_bias = tensor("confidence_head.proj.bias", {1});
    }
    return stored;
  }

 private:
  StoredDrafterLayer layer(const std::string& name) {
    const int queries = config_.query_heads * kHeadWidth;
    const int keys = config_.kv_heads * kHeadWidth;
    StoredDrafterLayer stored;
    StoredLayer& body = stored.body;
    body.input_norm = norm(name + "input_layernorm", hidden_);
    body.post_attention_norm = norm(name + "post_attention_layernorm", hidden_);
    body.query_norm = norm(name + "self_attn.q_norm", kHeadWidth);
    body.key_norm = norm(name + "self_attn.k_norm", kHeadWidth);
    body.query = linear(name + "self_attn.q_proj", ModuleRole::kAttentionInput, queries, hidden_);
    body.key = linear(name + "self_attn.k_proj", ModuleRole::kAttentionInput, keys, hidden_);
    body.value = linear(name + "self_attn.v_proj", ModuleRole::kAttentionInput, keys, hidden_);
    body.output = linear(name + "self_attn.o_proj", ModuleRole::kAttentionInput, hidden_, queries);
    body.mlp.gate = linear(name + "mlp.gate_proj", ModuleRole::kDenseInput, config_.mlp_width, hidden_);
    body.mlp.up = linear(name + "mlp.up_proj", ModuleRole::kDenseInput, config_.mlp_width, hidden_);
    body.mlp.down = linear(name + "mlp.down_proj", ModuleRole::kDenseOutput, hidden_, config_.mlp_width);
    if (config_.is_dspark()) return stored;
    stored.attention_convolution = convolution(name + "attention_conv");
    stored.mlp_convolution = convolution(name + "mlp_conv");
    return stored;
  }

  StoredConvolution convolution(const std::string& name) {
    return {tensor(name + ".base_kernel", {2, 2, hidden_}),
            linear(name + ".kernel_projection", ModuleRole::kAttentionInput, 4 * hidden_ / config_.convolution_group,
                   hidden_)};
  }

  // DFlash2's are applied as w, like the vision tower's.
  const Tensor* norm(const std::string& name, int width) {
    return tensor(name + ".weight", {width}, config_.is_dspark() ? ModuleRole::kNorm : ModuleRole::kVisionNorm);
  }
  const Tensor* tensor(const std::string& name, Shape shape, ModuleRole role = ModuleRole::kNorm) {
    return visitor_.tensor({root_ + name, "BF16", std::move(shape)}, role);
  }
  StoredLinear linear(const std::string& name, ModuleRole role, int rows, int columns) {
    return visitor_.linear({root_ + name, role, rows, columns});
  }

  const DrafterConfig& config_;
  LayoutVisitor& visitor_;
  int hidden_;
  std::string root_;
};

void check_formats(const StoredDrafter& stored) {
  for (const Tensor* tensor : {stored.fusion.codes, stored.predecessors, stored.successors}) {
    if (tensor->dtype() != Dtype::kBf16) fail("{} must be BF16", tensor->label());
  }
  const auto check = [](const StoredLinear& linear) {
    if (linear.format == WeightFormat::kBf16 || linear.format == WeightFormat::kMxfp8 || is_ggml(linear.format)) return;
    fail("{} is {}, but a drafter must be BF16, MXFP8 or one of ggml's types", linear.codes->label(),
         name_of(linear.format));
  };
  check(stored.selector_gate);
  for (const auto& [body, attention, mlp] : stored.layers) {
    for (const auto& linear : {body.query, body.output, body.mlp.gate, body.mlp.down}) check(linear);
    for (const auto& linear : {attention.projection, mlp.projection}) check(linear);
    for (const auto& linear : {body.key, body.value}) require_same_format(linear, body.query);
    require_same_format(body.mlp.up, body.mlp.gate);
  }
}

}  // namespace

StoredDrafter visit_drafter(const DrafterConfig& config, LayoutVisitor& visitor) {
  return Walk(config, visitor).drafter();
}

DrafterCheckpoint::DrafterCheckpoint(std::string name, std::string config_text, DrafterConfig config,
                                     TensorTable tensors)
    : name_(std::move(name)),
      config_text_(std::move(config_text)),
      config_(std::move(config)),
      tensors_(std::move(tensors)) {
  bind_all(tensors_, [this](LayoutVisitor& binder) { weights_ = visit_drafter(config_, binder); });
  check_formats(weights_);
  const int width = config_.hidden_width;
  const uint64_t bytes = width * sizeof(Bf16);
  for (size_t tap = 0; tap < config_.taps.size(); ++tap) {
    const TensorWindow::Place place{tap * bytes, bytes, config_.taps.size() * bytes, static_cast<uint64_t>(width)};
    fusion_slices_.push_back(std::make_shared<TensorWindow>(*weights_.fusion.codes, place));
    fusion_parts_.push_back({.rows = width, .columns = width, .codes = fusion_slices_.back().get()});
  }
}

}  // namespace sluice::checkpoint
