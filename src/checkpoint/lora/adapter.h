#pragma once

// A LoRA adapter as PEFT stores it: adapter_config.json and adapter_model.safetensors. Opening one reads the config and
// the header, and binds every tensor to a module of the model, so what cannot be applied is refused before any weight
// is read. The tensors say which modules are adapted; the config's lists of targets are not needed.

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/io/tensor_table.h"

namespace sluice::checkpoint {

inline constexpr std::array<std::string_view, 2> kAdapterFileNames{"adapter_config.json", "adapter_model.safetensors"};
inline constexpr int kMaxLoraRank = 512;

// clang-format off
enum class LoraTarget {
  kQuery, kKey, kValue, kIndexQuery, kIndexKey, kOutput,
  kGate, kUp, kDown,  // of the dense MLP, or of the shared expert
  kRouter, kExpertGate, kExpertUp, kExpertDown,
  kEmbedding, kHead,
  kTowerQuery, kTowerKey, kTowerValue, kTowerOutput, kTowerUp, kTowerDown,
  kProjectorUp, kProjectorDown, kMergerUp, kMergerDown,
};
// clang-format on

// Both are 0 if the model has no such module. `layer` is 0 outside the layers.
struct ModuleWidths {
  int inputs = 0;
  int outputs = 0;
};
ModuleWidths widths_of(const Checkpoint& model, LoraTarget target, int layer);

// y += scale * B * A * x, where A is [rank][inputs] and B is [outputs][rank].
struct LoraModule {
  struct Pair {
    const ListedTensor* a = nullptr;
    const ListedTensor* b = nullptr;
  };

  int rank = 0;
  float scale = 0;
  // How many experts share a pair. Expert e has A's rows from e * rank on, and B's columns e, e + stacked, and so on.
  int stacked = 1;
  int first_output = 0;     // its first row of B, where gate and up share a pair
  std::vector<Pair> pairs;  // one, or one for each expert, which is null if that expert is not adapted
};

class LoraAdapter {
 public:
  // `config` is the text of adapter_config.json, which errors call `config_name`.
  LoraAdapter(const Checkpoint& model, std::string_view config, const std::string& config_name, TensorTable tensors);

  const LoraModule* find(LoraTarget target, int layer) const;  // or null

 private:
  TensorTable tensors_;
  std::map<std::pair<LoraTarget, int>, LoraModule> modules_;
};

// `source` is a folder, or a name that synthetic_adapter() takes. `model` is the whole model, and not a rank's shard.
LoraAdapter open_adapter(const std::string& source, const Checkpoint& model);

// Random weights. "synthetic:RANK" adapts attention and the routed experts, and "synthetic:RANK:all" every module of
// the text model.
LoraAdapter synthetic_adapter(const std::string& name, const Checkpoint& model);

// Reads values from index `first` on, each rounded to the nearest bf16. Refuses one that is not finite then.
void read_as_bf16(const ListedTensor& tensor, int64_t first, std::span<Bf16> out);

}  // namespace sluice::checkpoint
