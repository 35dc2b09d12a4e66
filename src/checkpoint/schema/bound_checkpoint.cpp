#include "checkpoint/schema/bound_checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/input_file.h"
#include "base/log.h"
#include "checkpoint/formats/format.h"
#include "checkpoint/io/file.h"
#include "checkpoint/schema/binding.h"
#include "checkpoint/schema/layout.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

// Says what was given instead, for the likely mistakes.
void require_checkpoint_folder(const fs::path& folder) {
  const auto refuse_gguf = [](const fs::path& file) {
    if (file.extension() == ".gguf") fail("{} is GGUF, but this command needs safetensors", file.string());
  };
  std::error_code error;
  const fs::file_status status = fs::status(folder, error);
  if (error) fail("cannot open the model folder '{}': {}", folder.string(), error.message());
  if (!fs::is_directory(status)) {
    refuse_gguf(folder);
    fail("{} is a file: give the folder that holds config.json and the weights, or a GGUF file", folder.string());
  }
  if (is_present(folder / kJournalFileName)) {
    fail("{} is an unfinished conversion: run the same `sluice convert` again", folder.string());
  }
  if (is_present(folder / "config.json")) return;
  if (is_present(folder / "snapshots")) {
    fail("{} is a Hugging Face cache entry: give one of the folders in its snapshots folder", folder.string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) refuse_gguf(entry.path());
}

}  // namespace

BoundCheckpoint::BoundCheckpoint(CheckpointSource source)
    : source_(std::move(source)),
      config_(parse_model_config(config_text(), source_.place + "config.json")),
      defaults_(read_generation_defaults()),
      shards_(source_.open_tensors(config_)),
      weights_(bind_text_model(config_, shards_.tensors)) {
  config_.trellis = weights_.lossy_formats.contains(std::string(kExl3Format.name));
  // A conversion may have changed the tower in any way, and is still good for text.
  try {
    weights_.tower = read_tower();
  } catch (const Error& error) {
    weights_.tower_fault = error.what();
  }
}

std::shared_ptr<const StoredTower> BoundCheckpoint::read_tower() const {
  const auto is_vision = [](const auto& tensor) { return is_vision_tensor(tensor->name()); };
  if (std::ranges::none_of(tensors().all(), is_vision)) return nullptr;
  const std::string text = config_text();
  const std::optional<VisionConfig> sizes = parse_vision_config(text, source_.place + "config.json");
  if (!sizes) fail("{}config.json has no vision_config", source_.place);
  auto tower = std::make_shared<StoredTower>(bind_tower(*sizes, config_.hidden_width, tensors()));
  tower->settings = parse_tower_settings(text, read_file("preprocessor_config.json"), source_.place, *sizes, config_);
  return tower;
}

std::string BoundCheckpoint::config_text() const {
  std::optional<std::string> text = source_.read_file("config.json");
  if (!text) fail("{}config.json is missing", source_.place);
  return *std::move(text);
}

GenerationDefaults BoundCheckpoint::read_generation_defaults() const {
  const std::string file_name = "generation_config.json";
  const std::optional<std::string> text = source_.read_file(file_name);
  GenerationDefaults defaults =
      text ? parse_generation_defaults(*text, source_.place + file_name) : GenerationDefaults{};
  if (defaults.stop_tokens.empty()) {
    defaults.stop_tokens = parse_stop_tokens(config_text(), source_.place + "config.json");
  }
  // transformers writes the release's id into a config of any size.
  std::erase_if(defaults.stop_tokens, [&](TokenId token) {
    if (token < config_.vocabulary) return false;
    log_warning(fmt::format("{}: eos_token_id {} is beyond the vocabulary of {}, and is ignored", source_.name, token,
                            config_.vocabulary));
    return true;
  });
  return defaults;
}

std::optional<std::string> repository_of(const fs::path& snapshot) {
  constexpr std::string_view kCachePrefix = "models--";
  std::string name = snapshot.parent_path().parent_path().filename();
  if (snapshot.parent_path().filename() != "snapshots" || !name.starts_with(kCachePrefix)) return std::nullopt;
  name.erase(0, kCachePrefix.size());
  const size_t split = name.find("--");
  return split == std::string::npos ? name : fmt::format("{}/{}", name.substr(0, split), name.substr(split + 2));
}

CheckpointSource folder_source(const fs::path& folder) {
  require_checkpoint_folder(folder);
  const fs::path whole_path = (fs::absolute(folder) / "").lexically_normal().parent_path();
  return {
      .name = repository_of(whole_path).value_or(whole_path.filename()),
      .place = folder / "",
      .read_file = [folder](const std::string& file_name) -> std::optional<std::string> {
        if (!is_present(folder / file_name)) return std::nullopt;
        return read_text_file(folder / file_name);
      },
      .open_tensors = [folder](const ModelConfig& /*config*/) { return open_shards(folder); },
      .folder = folder,
  };
}

std::unique_ptr<BoundCheckpoint> open_folder(const fs::path& folder) {
  return std::make_unique<BoundCheckpoint>(folder_source(folder));
}

}  // namespace sluice::checkpoint
