#pragma once

#include "checkpoint/load/overrides.h"
#include "checkpoint/schema/bound_checkpoint.h"
#include "checkpoint/schema/drafter.h"

namespace sluice::checkpoint {

// `model` is a folder, a GGUF file, or "synthetic:tiny", "synthetic:slice" or "synthetic:full", whose random weights
// are made as they are read. These may end in a format's name, as in "synthetic:slice:mxfp4".
CheckpointSource find_source(const std::string& model);
std::unique_ptr<Checkpoint> open_checkpoint(const std::string& model);
std::unique_ptr<Checkpoint> open_checkpoint(const std::string& model, const ConfigOverrides& overrides);

// `choice` is a value of --drafter: "auto", "none", "dspark", a folder, a GGUF file, or "synthetic:dspark" or
// "synthetic:dflash2" for random weights. Returns null if that leaves the model with no drafter.
std::unique_ptr<DrafterCheckpoint> open_drafter(const std::string& choice, const Checkpoint& model);

}  // namespace sluice::checkpoint
