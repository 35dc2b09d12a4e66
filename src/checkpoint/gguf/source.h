#pragma once

// A set of GGUF files as a checkpoint: its keys become MiniMax's JSON files (metadata.h), and its tensors take their
// names (tensors.h), so that all else is as for safetensors.

#include "checkpoint/gguf/file_names.h"
#include "checkpoint/schema/bound_checkpoint.h"
#include "checkpoint/schema/drafter.h"

namespace sluice::checkpoint::gguf {

// Its `folder` is the path of the first part.
CheckpointSource source_of(const FileSet& set);

std::unique_ptr<DrafterCheckpoint> open_drafter_file(const std::filesystem::path& path, const ModelConfig& target);

// Refuses a first part that is damaged, or of another architecture.
void check_first_part(const std::filesystem::path& path);

}  // namespace sluice::checkpoint::gguf
