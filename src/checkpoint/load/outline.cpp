#include "checkpoint/load/outline.h"

#include <filesystem>
#include <map>

#include "base/error.h"
#include "base/input_file.h"
#include "checkpoint/config/json.h"
#include "checkpoint/io/file.h"
#include "checkpoint/load/open.h"
#include "checkpoint/schema/bound_checkpoint.h"
#include "checkpoint/schema/publications.h"
#include "checkpoint/synthetic/parts.h"

namespace sluice::checkpoint {
namespace {

// Each lists its experts' modules with their bits: mix34 has 4 in nearly half of its layers, and mix256k in three.
std::string mlx_format_in(const JsonValue& quantization) {
  std::map<int, int> modules_by_bits;
  quantization.for_each_member([&](const std::string& key, const JsonValue& module) {
    if (key.find("switch_mlp") != std::string::npos) ++modules_by_bits[module["bits"].integer(1, 8)];
  });
  return 4 * modules_by_bits[4] < modules_by_bits[3] ? "mix256k" : "mix34";
}

std::string published_format_in(const JsonValue& root) {
  const JsonValue quantization = root["quantization_config"];
  if (root["quantization"]) return mlx_format_in(root["quantization"]);
  if (!quantization) return "bf16";
  const JsonValue method = quantization["quant_method"];
  if (method.string() == "mxfp8") return quantization["moe_quant_algo"] ? "release" : "mxfp8";
  if (method.string() == "modelopt" || method.string() == "exl3") return method.string();
  if (method.string() == "quark") return "mxfp4";
  if (method.string() == "compressed-tensors" && quantization["format"].string() == "float-quantized") return "fp8";
  method.refuse("no published checkpoint has that, so the weights' headers are needed");
}

CheckpointSource lone_config_source(const std::filesystem::path& file) {
  return {.name = file,
          .place = file.filename() == "config.json" ? (file.parent_path() / "").string() : file.string() + " as ",
          .read_file =
              [text = read_text_file(file)](const std::string& file_name) {
                return file_name == "config.json" ? std::optional(text) : std::nullopt;
              },
          .open_tensors = [](const ModelConfig& /*config*/) -> Shards { throw Error("only a config was given"); }};
}

}  // namespace

Outline open_outline(const std::string& model, const ConfigOverrides& overrides) {
  std::error_code ignored;
  const bool is_config = model.ends_with(".json") && std::filesystem::is_regular_file(model, ignored);
  CheckpointSource source = overridden(is_config ? lone_config_source(model) : find_source(model), overrides);
  const std::optional<std::string> text = source.read_file("config.json");
  const std::string file_name = source.place + "config.json";
  Outline outline;
  try {
    outline.checkpoint = std::make_unique<BoundCheckpoint>(source);
    return outline;
  } catch (const Error& error) {
    if (!text || (source.folder && !std::filesystem::is_directory(*source.folder))) throw;  // a GGUF has its headers
    outline.why_no_headers = error.what();
  }
  parse_model_config(*text, file_name);  // so that another model is refused as such
  outline.assumed_format = published_format_in(JsonFile(*text, file_name).root());
  outline.has_dspark = source.folder && is_present(std::filesystem::path(*source.folder) / "dspark");
  source.folder.reset();
  source.open_tensors = [vision = parse_vision_config(*text, file_name),
                         format = checkpoint_formats().at(outline.assumed_format)](const ModelConfig& config) {
    return Shards{.tensors = make_random_tensors(config, vision, format, 0), .has_random_weights = true};
  };
  outline.checkpoint = std::make_unique<BoundCheckpoint>(source);
  return outline;
}

}  // namespace sluice::checkpoint
