#include "model/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "base/cutter.h"
#include "base/log.h"
#include "model/loader.h"
#include "ops/route.h"

namespace sluice {
namespace {

// The modules have one format and one input, and go one below the other.
MatrixShape shape_of(std::span<const StoredLinear* const> modules) {
  MatrixShape shape{modules.front()->format, 0, modules.front()->columns};
  for (size_t index = 0; index < modules.size(); ++index) {
    shape.rows += round_up(modules[index]->rows, kWidthMultiple);
    if (shape.format == WeightFormat::kTrellis) shape.modules.at(index) = {modules[index]->rows, modules[index]->bits};
  }
  return shape;
}

MatrixShape gated_shape_of(const StoredMlp& mlp) { return shape_of(std::array{&mlp.gate, &mlp.up}); }

ExpertShape expert_shape_of(const StoredMlp& mlp) { return {gated_shape_of(mlp), shape_of(std::array{&mlp.down})}; }

void add_experts(Loader& loader, const Checkpoint& checkpoint, std::span<const ExpertRead> reads) {
  for (const ExpertRead& read : reads) {
    const StoredMlp& mlp = checkpoint.weights().layers[read.layer].experts[read.expert];
    loader.add_expert(mlp, expert_shape_of(mlp), read.place, read.on_host);
  }
}

void log_notices(const StoredModel& model) {
  if (!model.lossy_formats.empty()) {
    log_warning(fmt::format(
        "this checkpoint is a lossy conversion ({}), so its replies differ from those of MiniMax's own weights",
        fmt::join(model.lossy_formats, ", ")));
  }
  if (!model.drafters.empty()) {
    log_info(fmt::format("drafters in the checkpoint, which are not loaded: {}", fmt::join(model.drafters, ", ")));
  }
}

// Lays the dense weights out in one buffer and lists their loading. With no buffer and no loader it only counts.
class Placer {
 public:
  Placer(const ModelConfig& config, std::byte* memory, Loader* loader)
      : config_(config), cutter_(memory), loader_(loader) {}

  uint64_t used() const { return cutter_.used(); }

  DenseWeights model(const StoredModel& stored) {
    DenseWeights weights;
    if (stored.embedding_scales == nullptr) {
      weights.embedding = copied<Bf16>(*stored.embedding);
    } else {
      weights.affine_embedding = {
          copied<uint8_t>(*stored.embedding), copied<Bf16>(*stored.embedding_scales),
          copied<Bf16>(*stored.embedding_biases),
          static_cast<int>(stored.embedding->bytes() * sizeof(Bf16) / stored.embedding_scales->bytes())};
    }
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
      auto end = std::find_if(first, modules.end(),
                              [&](const StoredLinear* next) { return next->format != (*first)->format; });
      if ((*first)->format == WeightFormat::kTrellis)
        end = first + std::min<ptrdiff_t>(end - first, kMaxTrellisModules);
      const MatrixShape shape = shape_of({first, end});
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

  template <typename T>
  const T* copied(const Tensor& tensor) {
    std::byte* place = take(tensor.bytes());
    if (loader_ != nullptr) loader_->add_bytes(tensor, place);
    return reinterpret_cast<const T*>(place);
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

}  // namespace

uint64_t Weights::dense_bytes(const Checkpoint& checkpoint) {
  Placer counter(checkpoint.config(), nullptr, nullptr);
  counter.model(checkpoint.weights());
  return counter.used();
}

Weights::Weights(Device& device, const Checkpoint& checkpoint, std::span<const ExpertRead> experts, int threads,
                 const Progress& progress)
    : memory_(device.allocate(dense_bytes(checkpoint))) {
  log_notices(checkpoint.weights());
  Loader loader(device, threads);
  dense_ = Placer(checkpoint.config(), memory_.get(), &loader).model(checkpoint.weights());
  add_experts(loader, checkpoint, experts);
  loader.run(progress);
}

ExpertLayout expert_layout(const Checkpoint& checkpoint) {
  ExpertLayout layout{.experts = checkpoint.config().experts, .picks_per_row = checkpoint.config().experts_per_token};
  for (const StoredLayer& layer : checkpoint.weights().layers) {
    layout.layers.push_back(layer.experts.empty() ? ExpertShape{} : expert_shape_of(layer.experts.front()));
  }
  return layout;
}

ExpertReader make_expert_reader(const Checkpoint& checkpoint, int threads, Progress progress) {
  struct Shared {
    std::mutex mutex;
    std::unique_ptr<Device> host = open_cpu_device();
    std::optional<Loader> loader;  // most servers never read again, and need none of its threads
  };
  return [&checkpoint, threads, progress = std::move(progress),
          shared = std::make_shared<Shared>()](std::span<const ExpertRead> reads) {
    const std::lock_guard lock(shared->mutex);
    Loader& loader = shared->loader ? *shared->loader : shared->loader.emplace(*shared->host, threads);
    add_experts(loader, checkpoint, reads);
    loader.run(progress);
  };
}

}  // namespace sluice
