#include "checkpoint/bound_checkpoint.h"

#include <string_view>
#include <utility>

#include "base/fail.h"
#include "base/log.h"
#include "checkpoint/binding.h"
#include "checkpoint/formats/format.h"

namespace sluice {

BoundCheckpoint::BoundCheckpoint(CheckpointSource source)
    : source_(std::move(source)),
      config_(parse_model_config(config_text(), source_.place + "config.json")),
      defaults_(read_generation_defaults()),
      shards_(source_.open_tensors(config_)),
      weights_(bind_text_model(config_, shards_.tensors)) {
  config_.trellis = weights_.lossy_formats.contains(std::string(kExl3Format.name));
}

std::optional<std::string> BoundCheckpoint::read_file(const std::string& file_name) const {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::optional<std::string> text = source_.read_file(file_name);
  if (text && text->starts_with(kByteOrderMark)) text->erase(0, kByteOrderMark.size());
  return text;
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

}  // namespace sluice
