#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/tensor_table.h"

namespace sluice {

// Finds each tensor that the config calls for and checks its dtype and shape. A text tensor that is left over is
// refused too: an unused scale means that a format was misread, and the model would run and give noise.
StoredModel bind_text_model(const ModelConfig& config, const TensorTable& tensors);

}  // namespace sluice
