#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/progress.h"
#include "checkpoint/io/tensor_table.h"

namespace sluice::checkpoint {

// Contents by file name.
using TextFiles = std::map<std::string, std::string>;

struct ShardOptions {
  uint64_t max_bytes = 0;                       // of tensor data, unless one tensor is larger
  std::map<std::string, std::string> metadata;  // for every shard's header
  std::string only_name;                        // if there is just one shard, and it has a name of its own
  bool indexed = true;
};

// Each shard's tensors, in order, by its file's name.
using ShardContents = std::map<std::string, std::vector<TensorHeader>>;

uint64_t total_bytes(const std::vector<TensorHeader>& tensors);
// With its length in front. The `format` in the metadata is "pt" unless it is given.
std::string encode_shard_header(const std::vector<TensorHeader>& tensors, std::map<std::string, std::string> metadata);
std::string encode_index(const ShardContents& shards);

// A file that is some text and then some tensors.
struct FilePlan {
  std::string file_name;
  std::string header;
  std::vector<const Tensor*> tensors;
};

// Writes them in order. `folder` must be new or empty and have room. If this throws, what it wrote is removed.
void write_files(const std::filesystem::path& folder, const std::vector<FilePlan>& files, const Progress& progress);

// Writes the shards, the text files and last of all the index, so a folder that was cut short never opens.
void write_checkpoint(const std::filesystem::path& folder, const TensorTable& tensors, const TextFiles& files,
                      const ShardOptions& options, const Progress& progress);

}  // namespace sluice::checkpoint
