#include "checkpoint/gguf/source.h"

#include <algorithm>

#include "base/fail.h"
#include "base/log.h"
#include "checkpoint/gguf/metadata.h"
#include "checkpoint/gguf/tensors.h"

namespace sluice::checkpoint::gguf {
namespace {

namespace fs = std::filesystem;

// One message for an unfinished download, in place of one for each attempt to start.
void refuse_missing_parts(const FileSet& set) {
  if (set.parts > kMaxParts) fail("{} is one of more than {} parts", set.part(0).string(), kMaxParts);
  std::vector<fs::path> missing;
  for (int index = 0; index < set.parts; ++index) {
    if (!is_present(set.part(index))) missing.push_back(set.part(index));
  }
  if (missing.empty()) return;
  fail("{} is missing. Of the set's {} parts, {} are present: finish the download", missing.front().string(), set.parts,
       set.parts - std::ssize(missing));
}

void check_place_in_set(const Container& part, const FileSet& set, int index) {
  const auto number = [&](std::string_view name) { return part.key(name) ? part.key(name).integer(0, kMaxParts) : 0; };
  const int count = std::max(number("split.count"), 1);
  if (count == std::max(set.parts, 1) && number("split.no") == index) return;
  fail("{} says that it is part {} of {}: give the parts their published names, which end as in -{:05}-of-{:05}.gguf",
       part.path().string(), number("split.no") + 1, count, number("split.no") + 1, count);
}

Container open_first_part(const FileSet& set) {
  refuse_missing_parts(set);
  if (kind_of(set.part(0)) != FileKind::kModel && kind_of(set.part(0)) != FileKind::kOther) {
    fail("{} is a side file: give the model's own, and this one is found beside it", set.part(0).string());
  }
  Container first(set.part(0), kArchitecture);
  check_place_in_set(first, set, 0);
  return first;
}

std::vector<RawTensor> text_tensors(const FileSet& set, const Container& first) {
  std::vector<RawTensor> tensors = first.tensors();
  for (int index = 1; index < set.parts; ++index) {
    const Container part(set.part(index));
    check_place_in_set(part, set, index);
    tensors.insert(tensors.end(), part.tensors().begin(), part.tensors().end());
  }
  if (const JsonValue count = first.key("split.tensors.count");
      count && count.integer(0, kMaxPositions) != std::ssize(tensors)) {
    count.refuse(fmt::format("the parts have {}, so they are not all of one upload", tensors.size()));
  }
  if (!is_flash(first) || find_tensor(tensors, "blk.0.indexer.k_norm.weight") != nullptr) return tensors;
  if (const std::optional<fs::path> path = find_side_file(set, FileKind::kIndexers)) {
    const Container indexers(*path);
    tensors.insert(tensors.end(), indexers.tensors().begin(), indexers.tensors().end());
  }
  return tensors;
}

struct OpenSet {
  explicit OpenSet(const FileSet& set)
      : first(open_first_part(set)), tensors(text_tensors(set, first)), config(model_config(first, tensors)) {
    const std::optional<fs::path> path = find_side_file(set, FileKind::kVision);
    try {
      if (path) open_vision(*path);
    } catch (const Error& error) {
      log_warning(fmt::format("the vision file is left out: {}", error.what()));
    }
  }

  void open_vision(const fs::path& path) {
    Container file(path, "clip");
    allow_only_text(file.key("clip.projector_type").or_else(file.key("clip.vision.projector_type")), "minimax_m3");
    heads = file.key("clip.vision.attention.head_count").integer(1, kMaxWidth);
    TensorTable trial(path);
    add_vision_tensors(file.tensors(), heads, trial);
    preprocessor = preprocessor_config(file);
    config = with_vision_config(config, first, file);
    vision = std::move(file);
  }

  std::optional<std::string> read_file(const std::string& name) const {
    if (name == "config.json") return config;
    if (name == "generation_config.json") return generation_config(first);
    if (name == "tokenizer.json") return tokenizer_json(first);
    if (name == "tokenizer_config.json") return tokenizer_config(first);
    if (name == "preprocessor_config.json") return preprocessor;
    const JsonValue chat_template = first.key("tokenizer.chat_template");
    if (name == "chat_template.jinja" && chat_template) return chat_template.string();
    return std::nullopt;
  }

  Shards shards() const {
    Shards shards{.tensors = TensorTable(first.path()), .has_random_weights = static_cast<bool>(first.key(kRandomKey))};
    add_text_tensors(tensors, shards.tensors);
    if (vision) add_vision_tensors(vision->tensors(), heads, shards.tensors);
    return shards;
  }

  Container first;
  std::vector<RawTensor> tensors;
  std::string config;
  std::optional<Container> vision;
  std::optional<std::string> preprocessor;
  int heads = 0;  // of the tower
};

// The files' name, or ORG/NAME:QUANT in the Hugging Face cache.
std::string served_name_of(const FileSet& set) {
  const fs::path folder = set.stem.parent_path();
  for (const fs::path& snapshot : {folder, folder.parent_path()}) {
    if (const auto repository = repository_of(snapshot)) return *repository + ':' + set.quantisation();
  }
  return set.stem.filename();
}

}  // namespace

CheckpointSource source_of(const FileSet& set) {
  const auto open = std::make_shared<const OpenSet>(set);
  return {.name = served_name_of(set),
          .place = set.part(0).string() + " as ",
          .read_file = [open](const std::string& name) { return open->read_file(name); },
          .open_tensors = [open](const ModelConfig& /*config*/) { return open->shards(); },
          .folder = set.part(0)};
}

std::unique_ptr<DrafterCheckpoint> open_drafter_file(const fs::path& path, const ModelConfig& target) {
  const Container file(path, "dflash");
  std::string text = drafter_config(file, target);
  DrafterConfig config = parse_drafter_config(text, path.string() + " as config.json", target);
  TensorTable tensors(path);
  add_drafter_tensors(file.tensors(), tensors);
  return std::make_unique<DrafterCheckpoint>(path, std::move(text), std::move(config), std::move(tensors));
}

void check_first_part(const fs::path& path) { const Container checked(path, kArchitecture); }

}  // namespace sluice::checkpoint::gguf
