#pragma once

#include <functional>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "checkpoint/io/safetensors.h"

namespace sluice::checkpoint {

// Where a checkpoint's files and tensors come from: a folder, or a generator.
struct CheckpointSource {
  std::string name;
  std::string place;  // what messages put before a file's name
  std::function<std::optional<std::string>(const std::string& file_name)> read_file;
  // Called once the config has been accepted, so that another model is refused as such.
  std::function<Shards(const ModelConfig& config)> open_tensors;
  std::optional<std::string> folder;
};

// The one implementation of Checkpoint, so every source passes the same checks.
class BoundCheckpoint final : public Checkpoint {
 public:
  explicit BoundCheckpoint(CheckpointSource source);

  const std::string& name() const override { return source_.name; }
  bool has_random_weights() const override { return shards_.has_random_weights; }
  const ModelConfig& config() const override { return config_; }
  const GenerationDefaults& generation_defaults() const override { return defaults_; }
  const StoredModel& weights() const override { return weights_; }
  std::optional<std::string> read_file(const std::string& file) const override { return source_.read_file(file); }
  std::optional<std::string> folder() const override { return source_.folder; }

  const TensorTable& tensors() const { return shards_.tensors; }

 private:
  std::string config_text() const;
  GenerationDefaults read_generation_defaults() const;
  std::shared_ptr<const StoredTower> read_tower() const;

  CheckpointSource source_;
  ModelConfig config_;
  GenerationDefaults defaults_;
  Shards shards_;
  StoredModel weights_;
};

// ORG/NAME for .../models--ORG--NAME/snapshots/REVISION in the Hugging Face cache.
std::optional<std::string> repository_of(const std::filesystem::path& snapshot);

CheckpointSource folder_source(const std::filesystem::path& folder);
std::unique_ptr<BoundCheckpoint> open_folder(const std::filesystem::path& folder);

}  // namespace sluice::checkpoint
