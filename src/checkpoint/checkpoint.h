#pragma once

// A model as it is stored. Opening one (load/) reads config.json (config/) and the safetensors headers (io/), and binds
// each tensor that the config calls for (schema/) to a weight format (formats/). The result is a StoredModel of Tensors
// that read on demand, so a wrong or damaged download is refused before any weight is loaded.
//
// The layers above see only this interface. Behind it may be a folder, GGUF files (gguf/), random weights (synthetic/)
// or one rank's shard of any (sharding/). convert/ writes a checkpoint in another format.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/config/config.h"
#include "types/architecture.h"
#include "types/weight_format.h"

namespace sluice::checkpoint {

enum class Dtype { kBf16, kF16, kF32, kF8E4m3, kU8, kOther };

// A tensor as it is stored: row-major and little-endian. It lives as long as its Checkpoint.
class Tensor {
 public:
  virtual ~Tensor() = default;
  virtual const std::string& name() const = 0;
  // For messages: the name, and the file where there is one.
  virtual std::string label() const { return "tensor " + name(); }
  virtual Dtype dtype() const = 0;
  virtual uint64_t bytes() const = 0;
  // Fills `out` from byte `offset` on. Any number of threads may read at once.
  virtual void read(uint64_t offset, std::span<std::byte> out) const = 0;
};

// A linear module of `rows` outputs and `columns` inputs. Each file in formats/ gives one format's tensors.
struct StoredLinear {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;
  const Tensor* codes = nullptr;
  const Tensor* scales = nullptr;             // of blocks, of groups or of rows; null if `codes` has them
  const Tensor* global_scale = nullptr;       // divides the outputs
  const Tensor* global_multiplier = nullptr;  // or multiplies them
  const Tensor* biases = nullptr;
  const Tensor* input_factors = nullptr;
  const Tensor* codebook = nullptr;
  int bits = 0;   // of an affine or a trellis code
  int group = 0;  // the columns that share an affine scale and bias
};

// What a module's outputs are multiplied by: its global scale or the reciprocal, for kNvfp4, and otherwise
// 1. Reads the file, and refuses a global scale that is not a positive, finite number.
float read_output_scale(const StoredLinear& linear);

// The values of a BF16 or F32 tensor.
std::vector<float> read_floats(const Tensor& tensor);

// Gate and up have one format.
struct StoredMlp {
  StoredLinear gate, up, down;
};

struct StoredLayer {
  const Tensor* input_norm = nullptr;
  const Tensor* post_attention_norm = nullptr;
  const Tensor* query_norm = nullptr;
  const Tensor* key_norm = nullptr;
  StoredLinear query, key, value, output;

  // With sparse attention only.
  const Tensor* index_query_norm = nullptr;
  const Tensor* index_key_norm = nullptr;
  StoredLinear index_query, index_key;

  StoredMlp mlp;  // the dense MLP, or the shared expert

  // With experts only. All of a layer's experts have the same formats and widths.
  const Tensor* router = nullptr;       // F32 or BF16 [experts, hidden]
  const Tensor* router_bias = nullptr;  // [experts]
  std::vector<StoredMlp> experts;
};

struct StoredTower;  // in checkpoint/schema/tower.h

struct StoredModel {
  const Tensor* embedding =
      nullptr;  // [vocabulary, hidden]: BF16, or 8-bit affine codes with the scales and biases below
  const Tensor* embedding_scales = nullptr;
  const Tensor* embedding_biases = nullptr;
  const Tensor* final_norm = nullptr;
  StoredLinear head;
  std::vector<StoredLayer> layers;

  std::shared_ptr<const StoredTower> tower;  // or null
  std::string tower_fault;                   // why there is none, where there are tensors of one

  std::vector<std::shared_ptr<const Tensor>> slices;  // owns the parts of stacked tensors that modules point to
  std::set<std::string> lossy_formats;                // by name
  std::set<std::string> drafters;                     // whose tensors are among the shards

  StoredLinear ggml_embedding;  // `embedding` as a module, if it has one of ggml's types
};

// A model whose config and tensor headers have been read and checked against each other. No weight has been read.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;
  virtual const std::string& name() const = 0;  // the default served name
  virtual bool has_random_weights() const = 0;
  virtual const ModelConfig& config() const = 0;
  virtual const GenerationDefaults& generation_defaults() const = 0;
  virtual const StoredModel& weights() const = 0;
  // The text of a file beside the weights, such as "tokenizer.json", as it is stored.
  virtual std::optional<std::string> read_file(const std::string& file_name) const = 0;
  // Or the first of its GGUF files. A synthetic one has none.
  virtual std::optional<std::string> folder() const { return std::nullopt; }
};

}  // namespace sluice::checkpoint
