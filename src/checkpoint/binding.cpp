#include "checkpoint/binding.h"

#include <unordered_set>

#include "base/fail.h"
#include "checkpoint/formats/format.h"
#include "checkpoint/layout.h"

namespace sluice {
namespace {

// A single number may be stored with rank 0 or rank 1.
bool has_shape(const TensorHeader& header, const Shape& shape) {
  return header.shape == shape || (shape.empty() && header.shape == Shape{1});
}

bool is_left_alone(std::string_view name) { return is_vision_tensor(name) || name.find("mtp.") != std::string::npos; }

class Binder final : public LayoutVisitor {
 public:
  explicit Binder(const TensorTable& tensors) : tensors_(&tensors) { used_.reserve(tensors.all().size()); }

  // These are small and are read as floats, and conversions store them either way.
  const Tensor* tensor(const TensorHeader& header, Role /*role*/) override {
    TensorHeader expected = header;
    const ListedTensor* found = tensors_->find(header.name);
    if (found != nullptr && (found->dtype() == Dtype::kBf16 || found->dtype() == Dtype::kF32)) {
      expected.dtype = found->header().dtype;
    }
    return take(expected);
  }

  StoredLinear linear(const std::string& module, Role role, int rows, int columns) override {
    const Format& format = role == Role::kEmbedding ? embedding_format(module) : recognise_format(*tensors_, module);
    StoredLinear linear{.format = format.id, .rows = rows, .columns = columns};
    for (const Part& part : format.parts(rows, columns)) {
      const TensorHeader expected = part.header(module);
      if (part.member != nullptr) {
        linear.*part.member = take(expected);
      } else if (const Tensor* unused = tensors_->find(expected.name)) {
        used_.insert(unused);
      }
    }
    return linear;
  }

  void refuse_leftovers() const {
    for (const auto& tensor : tensors_->all()) {
      if (used_.contains(tensor.get()) || is_left_alone(tensor->name())) continue;
      fail("{} is unexpected: neither config.json nor its module's format has a use for it", tensor->label());
    }
  }

 private:
  const Tensor* take(const TensorHeader& expected) {
    const ListedTensor* tensor = tensors_->find(expected.name);
    if (tensor == nullptr) fail("{}: tensor {} is missing", tensors_->source(), expected.name);
    if (tensor->header().dtype != expected.dtype || !has_shape(tensor->header(), expected.shape)) {
      fail("{} is {}, but should be {}", tensor->label(), tensor->header().type_and_shape(), expected.type_and_shape());
    }
    used_.insert(tensor);
    return tensor;
  }

  // The embedding is visited first, so this is where a checkpoint with other names is recognised.
  const Format& embedding_format(const std::string& module) const {
    for (const std::string other : {"model.embed_tokens", "model.language_model.embed_tokens"}) {
      const ListedTensor* tensor = tensors_->find(other + ".weight");
      if (tensor == nullptr) continue;
      recognise_format(*tensors_, other);
      fail("{} has the name that transformers uses in memory. Sluice reads the published names, such as {}.weight",
           tensor->label(), module);
    }
    recognise_format(*tensors_, module);
    return kBf16Format;
  }

  const TensorTable* tensors_;
  std::unordered_set<const Tensor*> used_;
};

void require_same_format(const StoredLinear& linear, const StoredLinear& model) {
  if (linear.format == model.format) return;
  fail("{} is {}, but must have the format of {}, which is {}", linear.codes->label(), format_of(linear.format).name,
       model.codes->name(), format_of(model.format).name);
}

// Gate and up are computed as one product, and a layer's experts share slots of one size.
void check_formats_agree(const StoredLayer& layer) {
  require_same_format(layer.mlp.up, layer.mlp.gate);
  for (const StoredMlp& expert : layer.experts) {
    require_same_format(expert.gate, layer.experts.front().gate);
    require_same_format(expert.up, expert.gate);
    require_same_format(expert.down, layer.experts.front().down);
  }
}

}  // namespace

StoredModel bind_text_model(const ModelConfig& config, const TensorTable& tensors) {
  Binder binder(tensors);
  StoredModel model = visit_text_model(config, binder);
  binder.refuse_leftovers();
  for (const StoredLayer& layer : model.layers) check_formats_agree(layer);
  return model;
}

}  // namespace sluice
