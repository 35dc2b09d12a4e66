#pragma once

// A safetensors file is the length of its header in 8 bytes, the header in JSON, and then the tensors' bytes, end to
// end. A sharded checkpoint has an index, whose `weight_map` gives each tensor's file.

#include <filesystem>
#include <string_view>

#include "checkpoint/io/tensor_table.h"

namespace sluice::checkpoint {

inline constexpr std::string_view kIndexFileName = "model.safetensors.index.json";
// Marks a folder that a conversion has not finished.
inline constexpr std::string_view kJournalFileName = "sluice-conversion.unfinished";
// A key of a shard's `__metadata__`. It travels with the weights, so the config can be the release's own.
inline constexpr std::string_view kRandomWeightsKey = "sluice_random_weights";

struct Shards {
  TensorTable tensors;
  bool has_random_weights = false;
};

// Whether a relative path, as an index gives it, stays inside its folder.
bool names_a_file_within(const std::filesystem::path& name);

// Reads and checks the headers of the shards that the folder's index names, or of its one model.safetensors. The
// files stay open while their tensors live.
Shards open_shards(const std::filesystem::path& folder);
// The same for one file of any name.
TensorTable open_safetensors(const std::filesystem::path& path);

}  // namespace sluice::checkpoint
