#pragma once

#include "ops/cpu/workspace.h"
#include "ops/vision.h"

namespace sluice::cpu {

// A plane is [patch][kPatchHeadWidth].
class CpuVision final : public VisionOps {
 public:
  CpuVision(const Kernels& kernels, ThreadPool& pool) : work_{kernels, pool} {}

  void cut_patches(const CutPatchesArgs& args) override;
  void layer_norm(const LayerNormArgs& args) override;
  void add_bias(const AddBiasArgs& args) override;
  void prepare_heads(const PreparePatchHeadsArgs& args) override;
  void attention(const PatchAttentionArgs& args) override;

 private:
  Workspace work_;
};

}  // namespace sluice::cpu
