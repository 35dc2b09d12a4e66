#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/publications.h"
#include "checkpoint/tensor_table.h"

namespace sluice {

// The tensors that expected_tensors() lists, with random contents.
TensorTable make_random_tensors(const ModelConfig& config, const std::optional<VisionConfig>& vision,
                                CheckpointFormat format, uint64_t seed);

}  // namespace sluice
