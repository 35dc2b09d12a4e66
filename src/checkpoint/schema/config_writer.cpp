#include "checkpoint/schema/config_writer.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace sluice::checkpoint {
namespace {

using Json = nlohmann::ordered_json;
using enum CheckpointFormat;

constexpr std::string_view kQuark = R"({
  "quant_method": "quark",
  "global_quant_config": {
    "weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": false}},
  "export": {"weight_format": "real_quantized", "pack_method": "reorder"}})";

// The fnuz label stops Gaudi's loader from halving the codes, which already fit its range.
constexpr std::string_view kPerChannelFp8 = R"({
  "quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed",
  "fp8_dtype_flavor": "float8_e4m3fnuz",
  "config_groups": {"routed_experts": {
    "targets": ["re:.*\\.experts\\.\\d+\\..*"], "format": "float-quantized",
    "weights": {"num_bits": 8, "type": "float", "symmetric": true, "strategy": "channel", "dynamic": false},
    "input_activations": {"num_bits": 8, "type": "float", "symmetric": true, "strategy": "token", "dynamic": true}}},
  "ignore": ["re:^(?!.*\\.experts(\\.|$)).*"]})";

constexpr std::string_view kExl3Pack =
    R"({"quant_method": "exl3", "version": "1.0", "codebook": "mul1", "bits": 3.06, "head_bits": 8})";

// The o200k pattern.
constexpr std::string_view kSplitPattern =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?)"
    R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

std::string text_of(const Json& config) { return config.dump(2) + "\n"; }

// Lists each module under its name, as `describe` says, unless that is null.
template <typename Describe>
void list_modules(const ModelConfig& model, CheckpointFormat format, Json& list, Describe describe) {
  struct Walk final : LayoutVisitor {
    const Tensor* tensor(const TensorHeader& /*header*/, ModuleRole /*role*/) override { return nullptr; }
    StoredLinear linear(const Module& module) override {
      modules.push_back(module);
      return {};
    }
    std::vector<Module> modules;
  } walk;
  visit_text_model(model, naming_of(format), walk);
  auto& entries = list.get_ref<Json::object_t&>();
  for (const Module& module : walk.modules) {
    Json entry = describe(module_coding(format, module, model));
    if (!entry.is_null()) entries.emplace_back(module.name, std::move(entry));  // a search would be quadratic
  }
}

Json minimax_quantization(const ModelConfig& model, CheckpointFormat format) {
  Json ignored = Json::array();
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    if (model.layers[layer].moe)
      ignored.push_back(fmt::format("language_model.model.layers.{}.block_sparse_moe.gate", layer));
  }
  for (const char* name :
       {"lm_head", "model.embed_tokens", "multi_modal_projector", "patch_merge_mlp", "vision_tower"}) {
    ignored.push_back(name);
  }
  if (format == kModelOpt) {
    Json modules = Json::object();
    list_modules(model, format, modules, [](const Coding& coding) {
      if (coding.format == &kModelOptFormat) return Json{{"quant_algo", "NVFP4"}, {"group_size", 16}};
      return coding.format == &kMxfp8Format ? Json{{"quant_algo", "MXFP8"}} : Json();
    });
    return {{"quant_algo", "MIXED_PRECISION"},
            {"kv_cache_quant_algo", nullptr},
            {"exclude_modules", ignored},
            {"quantized_layers", modules},
            {"quant_method", "modelopt"}};
  }
  Json entry{{"quant_method", "mxfp8"},
             {"activation_scheme", "dynamic"},
             {"weight_block_size", {1, 32}},
             {"ignored_layers", ignored}};
  if (format == kRelease) {
    entry.update({{"group_size", 16}, {"moe_quant_algo", "NVFP4"}, {"moe_quant_format", "nvfp4-pack-quantized"}});
  }
  return entry;
}

}  // namespace

std::string with_key(std::string_view config, const std::string& key, std::string_view json) {
  Json root = Json::parse(config);
  root[key] = Json::parse(json);
  return text_of(root);
}

std::string quantization_config(const ModelConfig& model, CheckpointFormat format) {
  if (format == kBf16 || is_gguf(format) || naming_of(format) == Naming::kStacked) return "";
  if (format == kMxfp4) return std::string(kQuark);
  if (format == kFp8) return std::string(kPerChannelFp8);
  if (format == kExl3) return std::string(kExl3Pack);
  return minimax_quantization(model, format).dump(2);
}

std::string mlx_config(std::string_view config, const ModelConfig& model, CheckpointFormat format) {
  Json nested = Json::parse(config);
  Json flat = nested.value("text_config", Json::object());
  for (const char* key : {"text_config", "auto_map", "quantization_config"}) nested.erase(key);
  flat.erase("architectures");
  for (const auto& [key, value] : nested.items()) flat.emplace(key, Json(value));
  flat["model_type"] = "minimax_m3";
  const Coding usual = affine_coding(8, 64);
  Json& quantization = flat["quantization"] = {{"bits", usual.bits}, {"group_size", usual.group}, {"mode", "affine"}};
  list_modules(model, format, quantization, [&](const Coding& coding) {
    return coding == usual ? Json() : Json{{"bits", coding.bits}, {"group_size", coding.group}};
  });
  return text_of(flat);
}

std::string empty_tokenizer() {
  auto root = Json::parse(R"({
    "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": {"type": "NFC"},
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "Split", "pattern": {}, "behavior": "Removed", "invert": true},
      {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false}]},
    "post_processor": null,
    "decoder": {"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true, "use_regex": true},
    "model": {"type": "BPE", "dropout": null, "unk_token": null, "continuing_subword_prefix": "",
              "end_of_word_suffix": "", "fuse_unk": false, "byte_fallback": false, "vocab": {}, "merges": []}})");
  root["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = kSplitPattern;
  return root.dump();
}

std::string flat_drafter_config(std::string_view config) {
  const Json root = Json::parse(config);
  Json flat = root.value("text_config", root);
  for (const char* key : {"dflash_config", "rope_parameters"}) {
    const Json nested = flat.value(key, Json::object());
    for (const auto& [name, value] : nested.items()) flat.emplace(name, Json(value));
  }
  return flat.dump();
}

}  // namespace sluice::checkpoint
