#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/config/drafter_config.h"
#include "checkpoint/io/safetensors.h"
#include "checkpoint/schema/layout.h"

namespace sluice::checkpoint {

struct StoredConvolution {
  const Tensor* base = nullptr;  // [side][tap][hidden]
  StoredLinear projection;       // to [side][tap][group]
};

// Its modules are BF16, MXFP8, or one of ggml's types with a scale of 1. Query, key and value have one format.
struct StoredDrafterLayer {
  StoredLayer body;                                          // with no indexer and no experts
  StoredConvolution attention_convolution, mlp_convolution;  // DFlash2's
};

struct StoredDrafter {
  StoredLinear fusion;  // BF16, from the taps side by side
  const Tensor* context_norm = nullptr;
  const Tensor* final_norm = nullptr;
  std::vector<StoredDrafterLayer> layers;
  // BF16 [vocabulary, rank]: DSpark's Markov head, or DFlash2's codebooks.
  const Tensor* predecessors = nullptr;
  const Tensor* successors = nullptr;
  StoredLinear selector_gate;                  // DFlash2's
  const Tensor* confidence_weights = nullptr;  // DSpark's, if it has that head
  const Tensor* confidence_bias = nullptr;
};

// The names and shapes of a drafter's tensors, as checkpoint/schema/layout.h has the model's.
StoredDrafter visit_drafter(const DrafterConfig& config, LayoutVisitor& visitor);

// A drafter whose config and tensor headers have been checked against each other and against the model.
class DrafterCheckpoint {
 public:
  DrafterCheckpoint(std::string name, std::string config_text, DrafterConfig config, TensorTable tensors);

  const std::string& name() const { return name_; }  // its folder, for messages
  const std::string& config_text() const { return config_text_; }
  const DrafterConfig& config() const { return config_; }
  const TensorTable& tensors() const { return tensors_; }
  const StoredDrafter& weights() const { return weights_; }
  // The columns of `fusion` that read one tap.
  const StoredLinear& fusion_of(int tap) const { return fusion_parts_[tap]; }

 private:
  std::string name_;
  std::string config_text_;
  DrafterConfig config_;
  TensorTable tensors_;
  StoredDrafter weights_;
  std::vector<std::shared_ptr<const Tensor>> fusion_slices_;
  std::vector<StoredLinear> fusion_parts_;
};

}  // namespace sluice::checkpoint
