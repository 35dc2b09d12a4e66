#pragma once

// The names and shapes of a model's tensors, written once. Opening a checkpoint, listing what it should hold and
// making a random one are three visitors of the same walk.

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_table.h"

namespace sluice {

inline constexpr std::string_view kEmbeddingModule = "language_model.model.embed_tokens";

enum class Role {
  // Plain tensors.
  kNorm,
  kQueryKeyNorm,
  kRouter,
  kRouterBias,
  kVisionNorm,
  kVisionBias,
  kPatchEmbedding,
  // Linear modules.
  kEmbedding,
  kHead,
  kAttentionInput,
  kAttentionOutput,
  kMlpInput,  // of a dense MLP or a shared expert
  kDenseOutput,
  kSharedOutput,
  kExpertInput,
  kExpertOutput,
  kVisionLinear,
};

// What the visitor returns is put in its place in the StoredModel.
class LayoutVisitor {
 public:
  virtual ~LayoutVisitor() = default;
  // `header` has the dtype that the release uses.
  virtual const Tensor* tensor(const TensorHeader& header, Role role) = 0;
  virtual StoredLinear linear(const std::string& module, Role role, int rows, int columns) = 0;
};

StoredModel visit_text_model(const ModelConfig& config, LayoutVisitor& visitor);
void visit_vision_tower(const VisionConfig& vision, int text_width, LayoutVisitor& visitor);
bool is_vision_tensor(std::string_view name);

// The formats of MiniMax's three publications. In each, the embedding, the head and the vision tower are BF16.
enum class CheckpointFormat {
  kRelease,  // M3.1-Flash: NVFP4 routed experts, and MXFP8 for the other linear modules
  kMxfp8,
  kBf16,
};

WeightFormat module_format(CheckpointFormat format, Role role);

std::vector<TensorHeader> expected_tensors(const ModelConfig& config, const std::optional<VisionConfig>& vision,
                                           CheckpointFormat format);

}  // namespace sluice
