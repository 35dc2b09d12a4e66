#include "model/weights.h"

#include <algorithm>
#include <optional>

#include "base/cutter.h"
#include "model/loader.h"

namespace sluice {
namespace {

MatrixShape shape_of(const StoredLinear& linear) {
  return {linear.format, round_up(linear.rows, kWidthMultiple), linear.columns};
}

MatrixShape gated_shape_of(const StoredMlp& mlp) { return {mlp.gate.format, 2 * mlp.gate.rows, mlp.gate.columns}; }

std::vector<std::optional<ExpertShape>> expert_shapes(const StoredModel& model) {
  std::vector<std::optional<ExpertShape>> shapes;
  for (const StoredLayer& layer : model.layers) {
    shapes.emplace_back();
    if (!layer.experts.empty()) shapes.back() = {gated_shape_of(layer.experts[0]), shape_of(layer.experts[0].down)};
  }
  return shapes;
}

// Lays the dense weights out in one buffer and lists their loading. With no buffer and no loader it only counts.
class Placer {
 public:
  Placer(const ModelConfig& config, std::byte* memory, Loader* loader)
      : config_(config), cutter_(memory), loader_(loader) {}

  uint64_t used() const { return cutter_.used(); }

  DenseWeights model(const StoredModel& stored) {
    DenseWeights weights;
    std::byte* embedding = take(stored.embedding->bytes());
    if (loader_ != nullptr) loader_->add_bytes(*stored.embedding, embedding);
    weights.embedding = reinterpret_cast<const Bf16*>(embedding);
    for (size_t index = 0; index < stored.layers.size(); ++index) {
      weights.layers.push_back(layer(stored.layers[index], config_.layers[index]));
    }
    weights.final_norm = floats(*stored.final_norm, config_.hidden_width);
    weights.head = joined({&stored.head}).front();
    return weights;
  }

 private:
  LayerWeights layer(const StoredLayer& stored, LayerKind kind) {
    LayerWeights weights;
    weights.input_norm = floats(*stored.input_norm, config_.hidden_width);
    weights.post_attention_norm = floats(*stored.post_attention_norm, config_.hidden_width);
    weights.query_norm = floats(*stored.query_norm, kHeadWidth);
    weights.key_norm = floats(*stored.key_norm, kHeadWidth);
    std::vector projections{&stored.query, &stored.key, &stored.value};
    if (kind.sparse_attention) {
      weights.index_query_norm = floats(*stored.index_query_norm, kHeadWidth);
      weights.index_key_norm = floats(*stored.index_key_norm, kHeadWidth);
      projections.insert(projections.end(), {&stored.index_query, &stored.index_key});
    }
    weights.projections = joined(projections);
    weights.output = joined({&stored.output}).front();
    weights.gate_up = gated(stored.mlp);
    weights.down = joined({&stored.mlp.down}).front();
    if (kind.moe) {
      weights.router = router(*stored.router);
      weights.router_bias = floats(*stored.router_bias, config_.experts);
    }
    return weights;
  }

  std::vector<Matrix> joined(const std::vector<const StoredLinear*>& modules) {
    std::vector<Matrix> matrices;
    for (auto first = modules.begin(); first != modules.end();) {
      const auto end = std::find_if(first, modules.end(),
                                    [&](const StoredLinear* next) { return next->format != (*first)->format; });
      MatrixShape shape = shape_of(**first);
      std::for_each(first + 1, end, [&](const StoredLinear* next) { shape.rows += next->rows; });
      std::byte* place = take(shape.bytes());
      for (int row = 0; first != end; row += (*first++)->rows) {
        if (loader_ != nullptr) loader_->add_linear(**first, shape, place, row);
      }
      matrices.push_back({shape, place});
    }
    return matrices;
  }

  Matrix gated(const StoredMlp& mlp) {
    const MatrixShape shape = gated_shape_of(mlp);
    std::byte* place = take(shape.bytes());
    if (loader_ != nullptr) loader_->add_gated(mlp, shape, place);
    return {shape, place};
  }

  Matrix router(const Tensor& tensor) {
    const MatrixShape shape{WeightFormat::kBf16, router_rows(config_.experts), config_.hidden_width};
    std::byte* place = take(shape.bytes());
    if (loader_ != nullptr) loader_->add_router(tensor, shape, place);
    return {shape, place};
  }

  const float* floats(const Tensor& tensor, size_t count) {
    std::byte* place = take(count * sizeof(float));
    if (loader_ != nullptr) loader_->add_floats(tensor, place);
    return reinterpret_cast<const float*>(place);
  }

  std::byte* take(uint64_t bytes) { return cutter_.take<std::byte>(bytes); }

  const ModelConfig& config_;
  Cutter cutter_;
  Loader* loader_;
};

uint64_t dense_bytes(const Checkpoint& checkpoint) {
  Placer counter(checkpoint.config(), nullptr, nullptr);
  counter.model(checkpoint.weights());
  return counter.used();
}

}  // namespace

uint64_t Weights::bytes_needed(const Checkpoint& checkpoint) {
  return dense_bytes(checkpoint) +
         ExpertStore::bytes_needed(expert_shapes(checkpoint.weights()), checkpoint.config().experts);
}

Weights::Weights(Backend& backend, const Checkpoint& checkpoint, int threads, const Progress& progress)
    : memory_(backend.device().allocate(dense_bytes(checkpoint))),
      experts_(backend, expert_shapes(checkpoint.weights()), checkpoint.config().experts) {
  const StoredModel& stored = checkpoint.weights();
  Loader loader(backend.device());
  dense_ = Placer(checkpoint.config(), memory_.get(), &loader).model(stored);
  for (size_t layer = 0; layer < stored.layers.size(); ++layer) {
    int expert = 0;
    for (const StoredMlp& mlp : stored.layers[layer].experts) {
      const ExpertShape shape{gated_shape_of(mlp), shape_of(mlp.down)};
      std::byte* place = experts_.place(static_cast<int>(layer), expert++);
      loader.add_gated(mlp, shape.gate_up, place);
      loader.add_linear(mlp.down, shape.down, place + shape.down_offset(), 0);
    }
  }
  loader.run(threads, progress);
}

}  // namespace sluice
