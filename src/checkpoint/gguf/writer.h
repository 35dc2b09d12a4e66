#pragma once

#include <filesystem>

#include "base/progress.h"
#include "checkpoint/schema/bound_checkpoint.h"

namespace sluice::checkpoint::gguf {

// Writes the text model of a random checkpoint as model.gguf, or as parts with up to `part_bytes` of tensors each. What
// write_checkpoint() says of the folder holds here too.
void write_set(const BoundCheckpoint& checkpoint, const std::filesystem::path& folder, uint64_t part_bytes,
               const Progress& progress);

}  // namespace sluice::checkpoint::gguf
