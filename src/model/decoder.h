#pragma once

#include "base/cutter.h"
#include "experts/expert_store.h"
#include "memory/kv_cache.h"
#include "model/pass.h"
#include "model/weights.h"

namespace sluice {

// The text model's layers, written once against the operations. Calls queue work, and wait only for experts that
// a prompt needs.
class Decoder {
 public:
  static uint64_t bytes_needed(const ModelConfig& config, int max_rows);
  Decoder(Backend& backend, const ModelConfig& config, const DenseWeights& weights, ExpertStore& experts,
          const KvCache& cache, int max_rows, uint64_t least_bytes = 0);

  // At least `least_bytes`, which others may use between layers.
  std::span<std::byte> scratch() const { return {memory_.data(), memory_.size()}; }

  void embed(const Tile& tile);
  // Only needed again if some of the embeddings were replaced.
  void norm_embeddings(const Tile& tile);
  void run_layer(const Tile& tile, int layer);

 private:
  // What lives only within a layer.
  struct Activations {
    Bf16* projections = nullptr;
    int32_t* selection = nullptr;
    Bf16* attended = nullptr;
    Bf16* inner = nullptr;
    float* router_terms = nullptr;
    int32_t* picks = nullptr;
    float* pick_weights = nullptr;
    Bf16* pick_outputs = nullptr;
    Bf16* delta = nullptr;
  };
  static Activations lay_out(const ModelConfig& config, int max_rows, Cutter& cutter);

  void attend(const Tile& tile, int layer);
  void feed_forward(const Tile& tile, int layer);
  void linear(const Tile& tile, const Bf16* input, const Matrix& weights, LinearOutput output, void* out, int stride,
              bool beside_routing = false);
  void add_norm(const Tile& tile, const Bf16* delta, int picks_per_row, const float* weight);

  Backend& backend_;
  const ModelConfig& config_;
  const DenseWeights& weights_;
  ExpertStore& experts_;
  const KvCache& cache_;
  DeviceArray<std::byte> memory_;
  Activations activations_;
};

}  // namespace sluice
