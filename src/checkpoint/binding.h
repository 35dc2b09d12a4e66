#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_table.h"
#include "checkpoint/tower.h"

namespace sluice {

// Finds each tensor that the config calls for and checks its dtype and shape. A text tensor that is left over is
// refused too: an unused scale means that a format was misread, and the model would run and give noise.
StoredModel bind_text_model(const ModelConfig& config, const TensorTable& tensors);

// The same for one module that is not stacked.
StoredLinear bind_linear(const TensorTable& tensors, const std::string& module, int rows, int columns);

// Leaves the settings to the caller.
StoredTower bind_tower(const VisionConfig& sizes, int text_width, const TensorTable& tensors);

}  // namespace sluice
