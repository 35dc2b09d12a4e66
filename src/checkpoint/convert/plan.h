#pragma once

// What a conversion will write, worked out from headers alone.

#include <filesystem>
#include <list>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/bound_checkpoint.h"
#include "checkpoint/convert/convert.h"
#include "checkpoint/writer.h"

namespace sluice {

// A tensor that is copied, or modules whose rows are coded anew, one below the other, into a format's tensors.
struct Recipe {
  std::vector<TensorHeader> tensors;
  const Tensor* copied = nullptr;
  std::vector<StoredLinear> sources;
  Coding coding;
};

Recipe copy_as(const ListedTensor& tensor, std::string name);
Recipe encode_as(std::vector<StoredLinear> sources, const Module& module, const Coding& coding);

struct ConversionPlan {
  std::string description;
  bool lossy = false;
  std::map<std::string, std::string> metadata;        // of every shard
  std::map<std::string, std::vector<Recipe>> shards;  // these two by the new file's name
  std::map<std::string, std::filesystem::path> copies;
  std::string config;
  std::list<Shards> drafters;  // which recipes point into
};

// `source` must outlive the plan.
ConversionPlan plan_conversion(const BoundCheckpoint& source, const Conversion& conversion);

}  // namespace sluice
