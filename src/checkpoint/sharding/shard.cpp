#include "checkpoint/sharding/shard.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "checkpoint/io/tensor_window.h"
#include "checkpoint/schema/tower.h"

namespace sluice::checkpoint {
namespace {

constexpr int kTrellisBlockSide = 16;

// One of `parts` nearly equal portions, each of whole units but for the last. The first is never empty.
Portion portion_of(int total, int unit, int parts, int index) {
  const auto start = [&](int part) { return std::min(ceil_div(ceil_div(total, unit) * part, parts) * unit, total); };
  return {start(index), start(index + 1) - start(index)};
}

Portion width_of(int width, const RankShard& shard) {
  return portion_of(width, shard.width_unit, shard.layout.tensor, shard.place());
}

Portion computed_width_of(int width, const RankShard& shard) {
  const Portion own = width_of(width, shard);
  return own.count > 0 ? own : Portion{0, std::min(width, shard.width_unit)};
}

Portion values_of(Portion heads) { return {heads.first * kHeadWidth, heads.count * kHeadWidth}; }

Portion kv_heads_of(const RankShard& shard) {
  return {shard.query_heads.first / kQueriesPerKvHead, ceil_div(shard.query_heads.count, kQueriesPerKvHead)};
}

uint64_t stored_bytes(const StoredLinear& linear) {
  uint64_t bytes = 0;
  for (const Tensor* tensor : {linear.codes, linear.scales, linear.biases}) {
    if (tensor != nullptr) bytes += tensor->bytes();
  }
  return bytes;
}

uint64_t stored_bytes(const StoredLayer& layer) {
  const auto of_mlp = [](const StoredMlp& mlp) {
    return stored_bytes(mlp.gate) + stored_bytes(mlp.up) + stored_bytes(mlp.down);
  };
  return stored_bytes(layer.query) + stored_bytes(layer.output) + of_mlp(layer.mlp) +
         (layer.experts.empty() ? 0 : layer.experts.size() * of_mlp(layer.experts.front()));
}

// Stages of about equal bytes, counting the embedding, the tower and the head, which only the first has.
std::vector<Portion> divide_layers(const StoredModel& model, const RankLayout& layout) {
  uint64_t own_to_rank_0 = model.embedding->bytes();
  if (model.tower != nullptr) {
    for (const Tensor* tensor : model.tower->tensors) own_to_rank_0 += tensor->bytes();
  }
  std::vector<uint64_t> before{own_to_rank_0 * layout.tensor + stored_bytes(model.head)};  // bytes before each layer
  for (const StoredLayer& layer : model.layers) before.push_back(before.back() + stored_bytes(layer));

  const auto layers = static_cast<int>(model.layers.size());
  std::vector<Portion> stages;
  for (int stage = 1, first = 0; stage <= layout.pipeline; ++stage) {
    const uint64_t goal = before.back() / layout.pipeline * stage;
    int end = first + 1;
    while (end < layers - (layout.pipeline - stage) && std::midpoint(before[end], before[end + 1]) < goal) ++end;
    stages.push_back({first, end - first});
    first = end;
  }
  return stages;
}

class ShardView final : public Checkpoint {
 public:
  ShardView(const Checkpoint& whole, const RankShard& shard) : whole_(whole), shard_(shard), config_(whole.config()) {
    const StoredModel& model = whole.weights();
    const Portion layers = shard.stages[shard.stage()];
    config_.layers.assign(whole.config().layers.begin() + layers.first, whole.config().layers.begin() + layers.end());
    config_.kv_heads = kv_heads_of(shard).count;
    config_.dense_width = inner_width(config_.dense_width).count;
    config_.shared_width = inner_width(config_.shared_width).count;
    if (!shard.layout.expert_parallel) config_.expert_width = inner_width(config_.expert_width).count;

    if (shard.rank == 0) {
      weights_ = model;
      weights_.layers.clear();
    }
    weights_.final_norm = model.final_norm;
    weights_.head = {};
    if (shard.stage() == 0 && shard.vocabulary[shard.rank].count > 0) {
      weights_.head = rows_of(model.head, shard.vocabulary[shard.rank]);
    }
    for (int layer = layers.first; layer < layers.end(); ++layer) weights_.layers.push_back(cut(model.layers[layer]));
  }

  const std::string& name() const override { return whole_.name(); }
  bool has_random_weights() const override { return whole_.has_random_weights(); }
  const ModelConfig& config() const override { return config_; }
  const GenerationDefaults& generation_defaults() const override { return whole_.generation_defaults(); }
  const StoredModel& weights() const override { return weights_; }
  std::optional<std::string> read_file(const std::string& file) const override { return whole_.read_file(file); }
  std::optional<std::string> folder() const override { return whole_.folder(); }

 private:
  Portion inner_width(int width) const { return computed_width_of(width, shard_); }

  StoredLayer cut(StoredLayer layer) {
    layer.query = rows_of(layer.query, values_of(shard_.query_heads));
    layer.output = columns_of(layer.output, values_of(shard_.query_heads));
    for (StoredLinear* linear : {&layer.key, &layer.value, &layer.index_query}) {
      if (linear->codes != nullptr) *linear = rows_of(*linear, values_of(kv_heads_of(shard_)));
    }
    layer.mlp = cut(layer.mlp);
    if (!shard_.layout.expert_parallel) {
      for (StoredMlp& expert : layer.experts) expert = cut(expert);
    } else if (!layer.experts.empty()) {
      layer.experts.resize(shard_.experts.end());
      layer.experts.erase(layer.experts.begin(), layer.experts.begin() + shard_.experts.first);
    }
    return layer;
  }

  StoredMlp cut(const StoredMlp& mlp) {
    const Portion inner = inner_width(mlp.gate.rows);
    return {rows_of(mlp.gate, inner), rows_of(mlp.up, inner), columns_of(mlp.down, inner)};
  }

  // EXL3 stores its input axis first. Portions end at multiples of 128, so no block, group or rotation is cut.
  StoredLinear rows_of(StoredLinear linear, Portion rows) {
    narrow(linear.codes, is_trellis(linear.format) ? linear.columns / kTrellisBlockSide : 1, linear.rows, rows);
    narrow(linear.scales, 1, linear.rows, rows);
    narrow(linear.biases, 1, linear.rows, rows);
    linear.rows = rows.count;
    return linear;
  }

  StoredLinear columns_of(StoredLinear linear, Portion columns) {
    narrow(linear.codes, is_trellis(linear.format) ? 1 : linear.rows, linear.columns, columns);
    if (traits_of(linear.format).block_scale_bytes > 0) narrow(linear.scales, linear.rows, linear.columns, columns);
    narrow(linear.biases, linear.rows, linear.columns, columns);
    narrow(linear.input_factors, 1, linear.columns, columns);
    linear.columns = columns.count;
    return linear;
  }

  // Takes the tensor as `runs` runs, each of which is evenly spread over `length` values.
  void narrow(const Tensor*& tensor, uint64_t runs, int length, Portion kept) {
    if (tensor == nullptr || kept.count == length) return;
    const uint64_t stride = tensor->bytes() / runs;
    const TensorWindow::Place place{stride * kept.first / length, stride * kept.count / length, stride, runs};
    tensor = weights_.slices.emplace_back(std::make_shared<TensorWindow>(*tensor, place)).get();
  }

  const Checkpoint& whole_;
  RankShard shard_;
  ModelConfig config_;
  StoredModel weights_;
};

}  // namespace

RankShard shard_of(const Checkpoint& whole, const RankLayout& layout, int rank) {
  const ModelConfig& config = whole.config();
  const int tensor = layout.tensor;
  if (layout.ranks() > kMaxRanks)
    fail("these flags ask for {} ranks, and a job may have {}", layout.ranks(), kMaxRanks);
  if (layout.pipeline > std::ssize(config.layers)) {
    fail("--pipeline-parallel-size {} is more than the model's {} layers", layout.pipeline, config.layers.size());
  }
  if (config.kv_heads % tensor != 0 && tensor % config.kv_heads != 0) {
    fail("--tensor-parallel-size {} cannot divide the model's {} KV heads", tensor, config.kv_heads);
  }

  RankShard shard{.layout = layout, .rank = rank, .stages = divide_layers(whole.weights(), layout)};
  const auto has_superblocks = [](const StoredLayer& layer) {
    return is_ggml(layer.mlp.down.format) || (!layer.experts.empty() && is_ggml(layer.experts.front().down.format));
  };
  if (std::ranges::any_of(whole.weights().layers, has_superblocks)) shard.width_unit = kSuperblockColumns;
  const bool too_narrow = config.expert_width < tensor * shard.width_unit;
  shard.layout.expert_parallel =
      tensor > 1 && std::ranges::any_of(config.layers, &LayerKind::moe) && (layout.expert_parallel || too_narrow);
  if (shard.layout.expert_parallel) {
    if (config.experts < tensor) {
      fail("--tensor-parallel-size {} cannot divide the model's {} experts", tensor, config.experts);
    }
    shard.experts = portion_of(config.experts, 1, tensor, shard.place());
  }
  for (int place = 0; place < tensor; ++place) {
    shard.vocabulary.push_back(portion_of(config.vocabulary, kWidthMultiple, tensor, place));
  }
  shard.query_heads = portion_of(config.query_heads(), 1, tensor, shard.place());
  shard.adds_dense_mlp = width_of(config.dense_width, shard).count > 0;
  shard.adds_shared_expert = width_of(config.shared_width, shard).count > 0;
  return shard;
}

std::unique_ptr<Checkpoint> view_shard(const Checkpoint& whole, const RankShard& shard) {
  return std::make_unique<ShardView>(whole, shard);
}

ShardChannels channels_of(const ModelConfig& whole, const RankShard& shard) {
  const bool is_divided = shard.layout.tensor > 1;
  return {values_of(is_divided ? shard.query_heads : Portion{0, whole.query_heads()}),
          values_of(is_divided ? kv_heads_of(shard) : Portion{0, whole.kv_heads}),
          computed_width_of(whole.dense_width, shard), computed_width_of(whole.shared_width, shard),
          shard.layout.expert_parallel ? Portion{0, whole.expert_width} : computed_width_of(whole.expert_width, shard)};
}

std::string describe_shard(const ModelConfig& whole, const RankShard& shard) {
  const auto range = [](Portion portion) { return fmt::format("{} to {}", portion.first, portion.end() - 1); };
  std::string text = fmt::format("layers {}", range(shard.stages[shard.stage()]));
  if (shard.layout.tensor == 1) return text;
  text += fmt::format(", query heads {}", range(shard.query_heads));
  if (shard.layout.expert_parallel) return text + fmt::format(", experts {}", range(shard.experts));
  if (std::ranges::none_of(whole.layers, &LayerKind::moe)) return text;
  return text + fmt::format(", channels {} of every expert", range(width_of(whole.expert_width, shard)));
}

}  // namespace sluice::checkpoint
