#include "model/load/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/log.h"
#include "model/load/placer.h"
#include "ops/route.h"

namespace sluice::model {
namespace {

ops::ExpertShape expert_shape_of(const checkpoint::StoredMlp& mlp) {
  return {gated_shape_of(mlp), shape_of(std::array{&mlp.down})};
}

void add_experts(Loader& loader, const checkpoint::Checkpoint& checkpoint, std::span<const experts::ExpertRead> reads) {
  for (const experts::ExpertRead& read : reads) {
    const checkpoint::StoredMlp& mlp = checkpoint.weights().layers[read.layer].experts[read.expert];
    loader.add_expert(mlp, expert_shape_of(mlp), read.place, read.on_host);
  }
}

void log_notices(const checkpoint::StoredModel& model) {
  if (!model.lossy_formats.empty()) {
    log_warning(fmt::format(
        "this checkpoint is a lossy conversion ({}), so its replies differ from those of MiniMax's own weights",
        fmt::join(model.lossy_formats, ", ")));
  }
  if (!model.drafters.empty()) {
    log_info(fmt::format("drafters in the checkpoint, which are not loaded: {}", fmt::join(model.drafters, ", ")));
  }
}

class DensePlacer : public Placer {
 public:
  using Placer::Placer;

  // This placer takes the device's weights, and `host` the others.
  DenseWeights model(const checkpoint::Checkpoint& checkpoint, DensePlacer& host, const HostWeights& on_host) {
    const checkpoint::ModelConfig& config = checkpoint.config();
    const checkpoint::StoredModel& stored = checkpoint.weights();
    DenseWeights weights;
    (on_host.embedding ? host : *this).embedding(stored, weights);
    for (size_t index = 0; index < stored.layers.size(); ++index) {
      weights.layers.push_back(layer(config, stored.layers[index], config.layers[index]));
    }
    weights.final_norm = floats(*stored.final_norm, config.hidden_width);
    if (stored.head.codes != nullptr) weights.head = (on_host.head ? host : *this).head(stored.head);
    return weights;
  }

 private:
  ops::Matrix head(const checkpoint::StoredLinear& stored) {
    ops::MatrixShape shape = shape_of(std::array{&stored});
    if (shape.format == WeightFormat::kBf16) shape.format = WeightFormat::kSplitBf16;
    std::byte* place = take(shape.bytes());
    if (loader_ != nullptr) loader_->add_linear(stored, shape, place, 0);
    return {shape, place};
  }

  void embedding(const checkpoint::StoredModel& stored, DenseWeights& weights) {
    if (stored.ggml_embedding.codes != nullptr) {
      weights.ggml_embedding = matrix(stored.ggml_embedding);
    } else if (stored.embedding_scales != nullptr) {
      weights.affine_embedding = {
          copied<uint8_t>(*stored.embedding), copied<Bf16>(*stored.embedding_scales),
          copied<Bf16>(*stored.embedding_biases),
          static_cast<int>(stored.embedding->bytes() * sizeof(Bf16) / stored.embedding_scales->bytes())};
    } else if (stored.embedding != nullptr) {
      weights.embedding = copied<Bf16>(*stored.embedding);
    }
  }

  LayerWeights layer(const checkpoint::ModelConfig& config, const checkpoint::StoredLayer& stored,
                     checkpoint::LayerKind kind) {
    LayerWeights weights;
    weights.input_norm = floats(*stored.input_norm, config.hidden_width);
    weights.post_attention_norm = floats(*stored.post_attention_norm, config.hidden_width);
    weights.query_norm = floats(*stored.query_norm, kHeadWidth);
    weights.key_norm = floats(*stored.key_norm, kHeadWidth);
    std::vector projections{&stored.query, &stored.key, &stored.value};
    if (kind.sparse_attention) {
      weights.index_query_norm = floats(*stored.index_query_norm, kHeadWidth);
      weights.index_key_norm = floats(*stored.index_key_norm, kHeadWidth);
      projections.insert(projections.end(), {&stored.index_query, &stored.index_key});
    }
    weights.projections = joined(projections);
    weights.output = matrix(stored.output);
    weights.gate_up = gated(stored.mlp);
    weights.down = matrix(stored.mlp.down);
    if (kind.moe) {
      const int width = config.hidden_width;
      weights.router = terms(*stored.router, {width, ops::kRouterTerms, ops::kRouterTerms * width},
                             {WeightFormat::kBf16, ops::router_rows(config.experts), width});
      weights.router_bias = floats(*stored.router_bias, config.experts);
    }
    return weights;
  }
};

struct DenseSizes {
  DenseSizes(const checkpoint::Checkpoint& checkpoint, const HostWeights& on_host) {
    device.model(checkpoint, host, on_host);
  }

  DensePlacer device;
  DensePlacer host;
};

template <typename T>
void point_device_at(const device::Arena& host_memory, const T*& values) {
  if (values == nullptr) return;
  values = reinterpret_cast<const T*>(host_memory.on_device(reinterpret_cast<const std::byte*>(values)));
}

// A loader for each thread that is reading, so that a step's misses never wait behind a prefill's. Most servers never
// read again, and need none.
class Loaders {
 public:
  explicit Loaders(int threads) : threads_(threads) {}

  std::unique_ptr<Loader> take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return std::make_unique<Loader>(*host_, threads_, /*direct_reads=*/true);
    std::unique_ptr<Loader> loader = std::move(idle_.back());
    idle_.pop_back();
    return loader;
  }
  void give_back(std::unique_ptr<Loader> loader) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(loader));
  }

 private:
  int threads_;
  std::unique_ptr<device::Device> host_ = device::open_cpu_device();
  std::mutex mutex_;
  std::vector<std::unique_ptr<Loader>> idle_;
};

}  // namespace

uint64_t Weights::dense_bytes(const checkpoint::Checkpoint& checkpoint) {
  return DenseSizes(checkpoint, {}).device.used();
}

uint64_t Weights::host_bytes(const checkpoint::Checkpoint& checkpoint, const HostWeights& on_host) {
  return DenseSizes(checkpoint, on_host).host.used();
}

Weights::Weights(device::Device& device, const checkpoint::Checkpoint& checkpoint,
                 std::span<const experts::ExpertRead> experts, const LoadOptions& options, const Progress& progress) {
  const DenseSizes sizes(checkpoint, options.on_host);
  memory_ = {device, sizes.device.sizes()};
  if (!device.is_gpu()) memory_.spread_over_nodes();
  // The release's embedding is more than Vulkan pins at once.
  const bool can_pin =
      std::ranges::all_of(sizes.host.sizes(), [&](uint64_t bytes) { return bytes <= device.info().largest_pinning; });
  host_memory_ = (can_pin ? device::Arena::pinned : device::Arena::staged)(device, sizes.host.sizes());
  log_notices(checkpoint.weights());
  Loader loader(device, options.threads, options.direct_reads);
  DensePlacer host(host_memory_, loader);
  dense_ = DensePlacer(memory_, loader).model(checkpoint, host, options.on_host);
  if (options.on_host.embedding) {
    point_device_at(host_memory_, dense_.embedding);
    point_device_at(host_memory_, dense_.ggml_embedding.data);
    point_device_at(host_memory_, dense_.affine_embedding.codes);
    point_device_at(host_memory_, dense_.affine_embedding.scales);
    point_device_at(host_memory_, dense_.affine_embedding.biases);
  }
  if (options.on_host.head) point_device_at(host_memory_, dense_.head.data);
  add_experts(loader, checkpoint, experts);
  loader.run(progress);
}

experts::ExpertLayout expert_layout(const checkpoint::Checkpoint& checkpoint) {
  experts::ExpertLayout layout{.experts = checkpoint.config().experts,
                               .picks_per_row = checkpoint.config().experts_per_token};
  for (const checkpoint::StoredLayer& layer : checkpoint.weights().layers) {
    layout.layers.push_back(layer.experts.empty() ? ops::ExpertShape{} : expert_shape_of(layer.experts.front()));
    if (!layer.experts.empty()) layout.experts = static_cast<int>(layer.experts.size());
  }
  layout.foreign_experts = checkpoint.config().experts - layout.experts;
  return layout;
}

experts::ExpertReader make_expert_reader(const checkpoint::Checkpoint& checkpoint, int threads, Progress progress) {
  return [&checkpoint, progress = std::move(progress),
          loaders = std::make_shared<Loaders>(threads)](std::span<const experts::ExpertRead> reads) {
    std::unique_ptr<Loader> loader = loaders->take();
    add_experts(*loader, checkpoint, reads);
    loader->run(progress);
    loaders->give_back(std::move(loader));
  };
}

}  // namespace sluice::model
