#pragma once

// Checkpoints with random weights, in a published layout. A tensor's bytes are a pure function of the spec, its
// name and the offset, and are made as they are read, so a checkpoint of any size takes no storage.

#include <optional>
#include <set>
#include <string>

#include "base/progress.h"
#include "checkpoint/schema/bound_checkpoint.h"
#include "checkpoint/synthetic/spec.h"

namespace sluice::checkpoint {

// "synthetic:tiny" has SyntheticSpec's default sizes, "synthetic:full" the release's, and "synthetic:slice" the
// release's with one dense and 13 MoE layers. "synthetic:narrow" has every layer, and 48 experts in each. A colon and
// one of all_formats() may follow.
SyntheticSpec named_synthetic_spec(const std::string& name);

std::unique_ptr<Checkpoint> make_synthetic_checkpoint(const SyntheticSpec& spec);

inline constexpr uint64_t kDefaultShardBytes = 5'000'000'000;

// Writes the same checkpoint into a new or empty folder. A shard is larger than `shard_bytes` only if its one tensor
// is. After a failure or an interruption, what was written is removed.
void write_synthetic_checkpoint(const SyntheticSpec& spec, const std::filesystem::path& folder,
                                uint64_t shard_bytes = kDefaultShardBytes, const Progress& progress = {});

CheckpointSource synthetic_source(const SyntheticSpec& spec);

}  // namespace sluice::checkpoint
