#include "checkpoint/synthetic/synthetic.h"

#include <fmt/ranges.h>

#include <ranges>

#include "base/fail.h"
#include "checkpoint/gguf/writer.h"
#include "checkpoint/io/file.h"
#include "checkpoint/io/writer.h"
#include "checkpoint/schema/bound_checkpoint.h"
#include "checkpoint/synthetic/drafter.h"
#include "checkpoint/synthetic/parts.h"

namespace sluice::checkpoint {
namespace {

CheckpointSource source_of_files(const SyntheticSpec& spec, const TextFiles& files) {
  const auto vision = parse_vision_config(files.at("config.json"), spec.config ? spec.config->name : "config.json");
  return {
      .name = spec.name,
      .place = spec.name + "/",
      .read_file = [files](const std::string& file_name) -> std::optional<std::string> {
        const auto found = files.find(file_name);
        if (found == files.end()) return std::nullopt;
        return found->second;
      },
      .open_tensors =
          [vision, format = spec.format, seed = spec.seed](const ModelConfig& config) {
            return Shards{.tensors = make_random_tensors(config, vision, format, seed), .has_random_weights = true};
          },
  };
}

}  // namespace

CheckpointSource synthetic_source(const SyntheticSpec& spec) { return source_of_files(spec, make_text_files(spec)); }

SyntheticSpec named_synthetic_spec(const std::string& name) {
  const size_t split = name.find(':', name.find(':') + 1);
  const std::string size = name.substr(0, split);
  const auto format = all_formats().find(split == std::string::npos ? "release" : name.substr(split + 1));
  if (format == all_formats().end()) {
    fail("there is no model '{}': the formats are {}", name, fmt::join(std::views::keys(all_formats()), ", "));
  }
  if (size == "synthetic:tiny")
    return {.expert_width = least_expert_width(format->second), .format = format->second, .name = name};
  const bool full = size == "synthetic:full" || size == "synthetic:narrow";
  if (!full && size != "synthetic:slice") {
    fail("there is no model '{}': choose synthetic:tiny, synthetic:slice, synthetic:narrow or synthetic:full", name);
  }
  return {.layers = full ? 60 : 14,
          .dense_layers = full ? 3 : 1,
          .hidden_width = 6144,
          .kv_heads = 4,
          .experts = size == "synthetic:narrow" ? 48 : 128,
          .expert_width = 3072,
          .dense_width = 12288,
          .vocabulary = 200064,
          .format = format->second,
          .full_size_tower = true,
          .name = name};
}

std::unique_ptr<Checkpoint> make_synthetic_checkpoint(const SyntheticSpec& spec) {
  return std::make_unique<BoundCheckpoint>(synthetic_source(spec));
}

void write_synthetic_checkpoint(const SyntheticSpec& spec, const std::filesystem::path& folder, uint64_t shard_bytes,
                                const Progress& progress) {
  const TextFiles files = make_text_files(spec);
  const auto checkpoint = std::make_unique<BoundCheckpoint>(source_of_files(spec, files));
  const ShardOptions options{.max_bytes = shard_bytes,
                             .metadata = {{std::string(kRandomWeightsKey), fmt::format("seed {}", spec.seed)}}};
  const bool was_there = is_present(folder);
  if (is_gguf(spec.format)) {
    gguf::write_set(*checkpoint, folder, shard_bytes, progress);
  } else {
    write_checkpoint(folder, checkpoint->tensors(), files, options, progress);
  }
  try {
    for (const DrafterKind kind : spec.drafters) {
      write_synthetic_drafter(kind, checkpoint->config(), spec.seed,
                              folder / (kind == DrafterKind::kDspark ? "dspark" : "dflash2"), progress);
    }
  } catch (const Error&) {
    std::error_code ignored;  // the folder was empty, so all that it holds was written here
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) remove_all(entry.path(), ignored);
    if (!was_there) remove(folder, ignored);
    throw;
  }
}

}  // namespace sluice::checkpoint
