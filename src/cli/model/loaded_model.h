#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/served_model.h"
#include "checkpoint/load/overrides.h"
#include "cli/model/adapters.h"
#include "engine/startup/start.h"

namespace sluice::cli {

struct ModelOptions {
  std::optional<std::string> model;  // by default the pocket model
  checkpoint::ConfigOverrides overrides;
  std::vector<std::string> served_names;  // the first is the one that replies give
  std::optional<std::string> config_file;
  std::optional<std::string> template_path;
  std::string template_variables = "{}";
  std::optional<std::string> effort;
  int max_queued = api::kDefaultMaxQueued;
  text::RepetitionRule repetition;
  media::MediaOptions media;
  RolloutOptions rollout;
  engine::EngineOptions engine;

  bool takes_media() const { return media.most_images > 0 || media.most_videos > 0; }
};

// Runs a rank other than 0, in place of a LoadedModel, until rank 0 stops.
void run_as_worker(const ModelOptions& options);

// A model that is ready for the APIs. The members are made in order, so whatever is wrong with the small files shows
// before the weights are read. A stop signal abandons the load.
struct LoadedModel {
  explicit LoadedModel(const ModelOptions& options);

  // Says so if it has random weights, or is the pocket model.
  void warn_if_not_real() const;

  std::string folder;
  std::unique_ptr<checkpoint::Checkpoint> checkpoint;
  text::Tokenizer tokenizer;
  text::ChatTemplate chat_template;
  RolloutPlan rollouts;
  std::unique_ptr<engine::Generator> generator;
  api::ServedModel served;
};

}  // namespace sluice::cli
