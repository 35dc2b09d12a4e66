#include "checkpoint/load/open.h"

#include "base/fail.h"
#include "base/input_file.h"
#include "base/log.h"
#include "checkpoint/gguf/source.h"
#include "checkpoint/io/file.h"
#include "checkpoint/synthetic/drafter.h"
#include "checkpoint/synthetic/synthetic.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

std::unique_ptr<DrafterCheckpoint> open_drafter_folder(const fs::path& folder, const ModelConfig& target) {
  const fs::path config_file = folder / "config.json";
  std::string text = read_text_file(config_file);
  DrafterConfig config = parse_drafter_config(text, config_file, target);
  return std::make_unique<DrafterCheckpoint>(folder, std::move(text), std::move(config), open_shards(folder).tensors);
}

}  // namespace

CheckpointSource find_source(const std::string& model) {
  if (model.starts_with("synthetic:")) return synthetic_source(named_synthetic_spec(model));
  const std::optional<gguf::FileSet> set = gguf::find_set(model);
  return set ? gguf::source_of(*set) : folder_source(model);
}

std::unique_ptr<Checkpoint> open_checkpoint(const std::string& model) {
  return std::make_unique<BoundCheckpoint>(find_source(model));
}

std::unique_ptr<Checkpoint> open_checkpoint(const std::string& model, const ConfigOverrides& overrides) {
  return std::make_unique<BoundCheckpoint>(overridden(find_source(model), overrides));
}

std::unique_ptr<DrafterCheckpoint> open_drafter(const std::string& choice, const Checkpoint& model) {
  const std::optional<std::string> folder = model.folder();
  if (choice == "none" || (choice == "auto" && !folder)) return nullptr;
  if (choice == "synthetic:dspark" || (choice == "dspark" && !folder)) {
    return make_synthetic_drafter(DrafterKind::kDspark, model.config());
  }
  if (choice == "synthetic:dflash2") return make_synthetic_drafter(DrafterKind::kDflash2, model.config());
  if (choice != "auto" && choice != "dspark") {
    if (std::error_code error; fs::is_directory(choice, error)) return open_drafter_folder(choice, model.config());
    if (choice.ends_with(".gguf")) return gguf::open_drafter_file(choice, model.config());
    fail("there is no drafter '{}': --drafter takes auto, none, dspark, or a drafter's folder or GGUF file", choice);
  }
  const bool is_gguf = !fs::is_directory(*folder);
  const fs::path own = (is_gguf ? fs::path(*folder).parent_path() : fs::path(*folder)) / "dspark";
  if (is_gguf && !is_present(own)) {
    const std::optional<fs::path> file = gguf::find_side_file(gguf::set_of(*folder), gguf::FileKind::kDrafter);
    if (!file && choice == "dspark") fail("--drafter dspark: there is no dspark-*.gguf beside {}", *folder);
    try {
      return file ? gguf::open_drafter_file(*file, model.config()) : nullptr;
    } catch (const Error& error) {
      if (choice == "dspark") throw;
      log_warning(fmt::format("the drafter's file is left out: {}", error.what()));  // it may be another model's
      return nullptr;
    }
  }
  if (!is_present(own)) {
    if (choice == "auto") return nullptr;
    fail("--drafter dspark: {} has no dspark folder", *folder);
  }
  try {
    return open_drafter_folder(own, model.config());
  } catch (const Error& error) {
    fail("{} (--drafter none starts without the drafter)", error.what());
  }
}

}  // namespace sluice::checkpoint
