#include "checkpoint/gguf/metadata.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/schema/config_writer.h"

namespace sluice::checkpoint::gguf {
namespace {

using nlohmann::json;

enum class TokenType { kOrdinary = 1, kSpecial = 3, kAdded = 4, kFiller = 5 };

constexpr double kFlashRopeBase = 1e7;
constexpr double kUsualSwigluAlpha = 1.702;
constexpr double kUsualSwigluLimit = 7;
constexpr int kSigmoidGating = 2;

// A key of the model's, and the place in config.json of the same number.
struct NumberKey {
  std::string_view key;
  std::string_view pointer;
  bool is_whole = true;
};

constexpr auto kNumberKeys = std::to_array<NumberKey>({
    {"block_count", "/num_hidden_layers"},
    {"context_length", "/max_position_embeddings"},
    {"embedding_length", "/hidden_size"},
    {"expert_count", "/num_local_experts"},
    {"expert_used_count", "/num_experts_per_tok"},
    {"expert_feed_forward_length", "/intermediate_size"},
    {"expert_shared_count", "/n_shared_experts"},
    {"expert_weights_scale", "/routed_scaling_factor", false},
    {"rope.freq_base", "/rope_theta", false},
    {"rope.dimension_count", "/rotary_dim"},
    {"attention.head_count", "/num_attention_heads"},
    {"attention.head_count_kv", "/num_key_value_heads"},
    {"attention.key_length", "/head_dim"},
    {"attention.layer_norm_rms_epsilon", "/rms_norm_eps", false},
    {"attention.indexer.head_count", "/sparse_attention_config/sparse_num_index_heads"},
    {"attention.indexer.key_length", "/sparse_attention_config/sparse_index_dim"},
    {"attention.indexer.top_k", "/sparse_attention_config/sparse_topk_blocks"},
    {"attention.indexer.block_size", "/sparse_attention_config/sparse_block_size"},
    {"attention.indexer.local_blocks", "/sparse_attention_config/sparse_local_block"},
});

std::string own_key(std::string_view name) { return fmt::format("{}.{}", kArchitecture, name); }
std::string compact(const json& root) { return root.dump(-1, ' ', false, json::error_handler_t::replace); }

int whole_in(const JsonValue& value) { return value.integer(0, kMaxPositions); }
double real_in(const JsonValue& value) { return value.number(0, 1e12); }
double real_in(const JsonValue& value, double absent) { return value ? real_in(value) : absent; }

// The outputs of a matrix. A model without such a matrix may give it any width.
int64_t rows_of(std::span<const RawTensor> tensors, std::string_view name_end) {
  for (const RawTensor& tensor : tensors) {
    if (tensor.header.name.ends_with(name_end) && !tensor.header.shape.empty()) return tensor.header.shape.front();
  }
  return kWidthMultiple;
}

std::vector<int> layers_with(std::span<const RawTensor> tensors, int layers, std::string_view leaf) {
  std::vector<int> flags(layers);
  for (int layer = 0; layer < layers; ++layer)
    flags[layer] = find_tensor(tensors, fmt::format("blk.{}.{}", layer, leaf)) != nullptr;
  return flags;
}

// Without them the model would run, attend to everything and give other replies.
void require_indexers(const Container& first, const std::vector<int>& sparse, const std::vector<int>& moe) {
  if (std::ranges::count(sparse, 1) == 0 && (is_flash(first) || std::ranges::count(moe, 1) > 0)) {
    fail(
        "{} has no indexer tensors, as the GGUFs of June 2026 had none. Download a newer set, such as "
        "unsloth/MiniMax-M3.1-Flash-GGUF:UD-Q2_K_XL",
        first.path().string());
  }
  for (size_t layer = 0; layer < sparse.size(); ++layer) {
    if (sparse[layer] == 1 || (moe[layer] == 0 && !is_flash(first))) continue;
    fail(
        "{} lacks the indexer tensors of layer {}. Maya's sets keep them in a file *-maya-indexers.bin: download it to "
        "the same folder",
        first.path().string(), layer);
  }
}

JsonValue token_list(const Container& first) { return first.key("tokenizer.ggml.tokens").list(); }

int token_id(const Container& first, const std::vector<JsonValue>& tokens, std::string_view text) {
  for (size_t id = tokens.size(); id-- > 0;) {
    if (tokens[id].string() == text) return static_cast<int>(id);
  }
  fail("{} lacks MiniMax's token {}", first.path().string(), text);
}

void add_tokenizer_keys(const Checkpoint& checkpoint, nlohmann::ordered_json& keys) {
  const json tokenizer = json::parse(checkpoint.read_file("tokenizer.json").value());
  std::vector<std::string> tokens(checkpoint.config().vocabulary);
  std::vector types(tokens.size(), TokenType::kFiller);
  for (size_t id = 0; id < tokens.size(); ++id) tokens[id] = fmt::format("[PAD{}]", id);
  for (const auto& [text, id] : tokenizer["model"]["vocab"].items()) {
    tokens.at(id) = text;
    types[id] = TokenType::kOrdinary;
  }
  for (const json& token : tokenizer["added_tokens"]) {
    tokens.at(token["id"]) = token["content"];
    types[token["id"]] = token.value("special", false) ? TokenType::kSpecial : TokenType::kAdded;
  }
  std::vector<std::string> merges;
  for (const json& merge : tokenizer["model"]["merges"]) {
    merges.push_back(merge.is_string() ? merge.get<std::string>()
                                       : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>());
  }
  keys["tokenizer.ggml.model"] = "gpt2";
  keys["tokenizer.ggml.pre"] = "minimax-m2";
  keys["tokenizer.ggml.tokens"] = tokens;
  keys["tokenizer.ggml.token_type"] = types;
  keys["tokenizer.ggml.merges"] = merges;
  keys["tokenizer.ggml.eos_token_id"] = checkpoint.generation_defaults().stop_tokens.at(0);
  keys["tokenizer.chat_template"] = checkpoint.read_file("chat_template.jinja").value();
}

}  // namespace

bool is_flash(const Container& first) { return real_in(first.key(own_key("rope.freq_base"))) == kFlashRopeBase; }

std::string model_config(const Container& first, std::span<const RawTensor> tensors) {
  const auto key = [&](std::string_view name) { return first.key(own_key(name)); };
  const int layers = key("block_count").integer(1, kMaxLayers);
  const std::vector<int> sparse = layers_with(tensors, layers, "indexer.k_norm.weight");
  const std::vector<int> moe = layers_with(tensors, layers, "ffn_gate_inp.weight");
  require_indexers(first, sparse, moe);
  allow_only_number(key("expert_gating_func"), kSigmoidGating);
  allow_only_flag(key("expert_weights_norm"), true);

  json text;
  for (const auto& [name, pointer, is_whole] : kNumberKeys) {
    text[json::json_pointer(std::string(pointer))] = is_whole ? json(whole_in(key(name))) : json(real_in(key(name)));
  }
  text["vocab_size"] = rows_of(tensors, "token_embd.weight");
  text["dense_intermediate_size"] = rows_of(tensors, ".ffn_gate.weight");
  text["shared_intermediate_size"] = rows_of(tensors, ".ffn_gate_shexp.weight");
  text["swiglu_alpha"] = real_in(key("swiglu_alpha"), kUsualSwigluAlpha);
  text["swiglu_limit"] = real_in(key("swiglu_limit"), kUsualSwigluLimit);
  text["moe_layer_freq"] = moe;
  text["sparse_attention_config"]["sparse_attention_freq"] = sparse;
  if (const JsonValue scaling = key("rope.scaling.type"); scaling && scaling.string() != "none") {
    text["rope_scaling"] = {{"rope_type", scaling.string()},
                            {"factor", real_in(key("rope.scaling.factor"))},
                            {"original_max_position_embeddings",
                             whole_in(key("rope.scaling.original_context_length").or_else(key("context_length")))}};
  }
  return compact({{"model_type", "minimax_m3_vl"}, {"text_config", text}});
}

// The converter stores neither the tower's RoPE base nor the length of a video's segments, so they are the release's.
std::string with_vision_config(const std::string& config, const Container& first, const Container& vision) {
  const auto key = [&](std::string_view name) { return vision.key(fmt::format("clip.vision.{}", name)); };
  const auto is_frame = [](const RawTensor& tensor) { return tensor.header.name.starts_with("v.patch_embd.weight"); };
  json root = json::parse(config);
  root["vision_config"] = {{"num_hidden_layers", whole_in(key("block_count"))},
                           {"hidden_size", whole_in(key("embedding_length"))},
                           {"intermediate_size", whole_in(key("feed_forward_length"))},
                           {"num_attention_heads", whole_in(key("attention.head_count"))},
                           {"layer_norm_eps", real_in(key("attention.layer_norm_epsilon"))},
                           {"patch_size", whole_in(key("patch_size"))},
                           {"spatial_merge_size", whole_in(key("spatial_merge_size"))},
                           {"temporal_patch_size", std::ranges::count_if(vision.tensors(), is_frame)},
                           {"num_channels", 3},
                           {"rope_theta", 10000},
                           {"vision_segment_max_frames", 4}};
  root["projector_hidden_size"] = rows_of(vision.tensors(), "mm.1.weight");
  const std::vector<JsonValue> tokens = token_list(first).items();
  root["image_token_index"] = token_id(first, tokens, "]<]image[>[");
  root["video_token_index"] = token_id(first, tokens, "]<]video[>[");
  return compact(root);
}

std::string preprocessor_config(const Container& vision) {
  json root = json::object();
  for (const std::string name : {"image_mean", "image_std"}) {
    for (const JsonValue& value : vision.key("clip.vision." + name).items())
      root[name].push_back(value.number(-1e3, 1e3));
  }
  return compact(root);
}

// Older files have no sampling keys, and then get the release's values.
std::string generation_config(const Container& first) {
  json root{{"temperature", real_in(first.key("general.sampling.temp"), 1)},
            {"top_p", real_in(first.key("general.sampling.top_p"), 0.95)},
            {"min_p", real_in(first.key("general.sampling.min_p"), 0)},
            {"repetition_penalty", real_in(first.key("general.sampling.penalty_repeat"), 1)},
            {"eos_token_id", whole_in(first.key("tokenizer.ggml.eos_token_id"))}};
  if (const JsonValue top_k = first.key("general.sampling.top_k")) root["top_k"] = top_k.integer(-1, kMaxVocabulary);
  return compact(root);
}

// GGUF names the pipeline, and stores only the vocabulary and the merges.
std::string tokenizer_json(const Container& first) {
  allow_only_text(first.key("tokenizer.ggml.model"), "gpt2");
  allow_only_text(first.key("tokenizer.ggml.pre"), "minimax-m2");
  const std::vector<JsonValue> tokens = token_list(first).items();
  const JsonValue type_list = first.key("tokenizer.ggml.token_type").list();
  if (type_list.size() != tokens.size()) type_list.refuse(fmt::format("there are {} tokens", tokens.size()));
  std::vector<TokenType> types;
  size_t ordinary_end = 0;
  for (const JsonValue& type : type_list.items()) {
    if (types.emplace_back(static_cast<TokenType>(type.integer(1, 6))) == TokenType::kOrdinary)
      ordinary_end = types.size();
  }

  json root = json::parse(empty_tokenizer());
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (id < ordinary_end) root["model"]["vocab"][tokens[id].string()] = id;
    if (types[id] != TokenType::kSpecial && types[id] != TokenType::kAdded) continue;
    root["added_tokens"].push_back(
        {{"id", id}, {"content", tokens[id].string()}, {"special", types[id] == TokenType::kSpecial}});
  }
  json& merges = root["model"]["merges"];
  for (const JsonValue& merge : first.key("tokenizer.ggml.merges").list().items()) merges.push_back(merge.string());
  return compact(root);
}

std::string tokenizer_config(const Container& first) {
  const std::vector<JsonValue> tokens = token_list(first).items();
  json root = json::object();
  for (const auto& [name, key] : {std::pair{"bos_token", "bos"}, {"eos_token", "eos"}, {"pad_token", "padding"}}) {
    const JsonValue id = first.key(fmt::format("tokenizer.ggml.{}_token_id", key));
    if (id) root[name] = tokens[id.integer(0, static_cast<int>(tokens.size()) - 1)].string();
  }
  return compact(root);
}

std::string drafter_config(const Container& drafter, const ModelConfig& target) {
  constexpr int kUsualWindow = 4096;
  const auto key = [&](std::string_view name) { return drafter.key(fmt::format("dflash.{}", name)); };
  const RawTensor* markov = find_tensor(drafter.tensors(), "markov_w1.weight");
  if (markov == nullptr || markov->header.shape.size() != 2) {
    fail("{} has no Markov head, so it is not DSpark, the only drafter that Sluice reads from GGUF",
         drafter.path().string());
  }
  allow_only_flag(key("sample_from_anchor"), true);
  std::vector<int> taps;
  for (const JsonValue& layer : key("target_layers").list().items()) taps.push_back(layer.integer(1, kMaxLayers) - 1);
  const JsonValue window = key("attention.sliding_window");
  const json text{{"hidden_size", whole_in(key("embedding_length"))},
                  {"vocab_size", markov->header.shape[0]},
                  {"num_hidden_layers", whole_in(key("block_count"))},
                  {"num_attention_heads", whole_in(key("attention.head_count"))},
                  {"num_key_value_heads", whole_in(key("attention.head_count_kv"))},
                  {"sliding_window", window ? whole_in(window) : kUsualWindow},
                  {"rms_norm_eps", real_in(key("attention.layer_norm_rms_epsilon"))},
                  {"rope_theta", real_in(key("rope.freq_base"))},
                  {"swiglu_alpha", target.swiglu_alpha},
                  {"swiglu_limit", target.swiglu_limit},
                  {"dspark_ffn_hidden_size", rows_of(drafter.tensors(), ".ffn_gate.weight")},
                  {"dspark_block_size", whole_in(key("block_size"))},
                  {"dspark_noise_token_id", whole_in(drafter.key("tokenizer.ggml.mask_token_id"))},
                  {"dspark_target_layer_ids", taps},
                  {"dspark_markov_rank", markov->header.shape[1]},
                  {"enable_confidence_head", find_tensor(drafter.tensors(), "conf_proj.weight") != nullptr}};
  return compact({{"architectures", json::array({"DSparkMiniMaxDraftModel"})}, {"text_config", text}});
}

nlohmann::ordered_json model_keys(const Checkpoint& checkpoint) {
  const ModelConfig& config = checkpoint.config();
  const json root = json::parse(checkpoint.read_file("config.json").value());
  const json text = root.value("text_config", root);
  if (config.initial_blocks > 0 || text.value("rope_scaling", json()).is_object()) {
    fail("a GGUF is not written with sparse_init_block or rope_scaling");
  }
  nlohmann::ordered_json keys{{"general.architecture", kArchitecture}};
  for (const auto& [name, pointer, is_whole] : kNumberKeys) {
    const json value = text.value(json::json_pointer(std::string(pointer)), json());
    if (!value.is_number()) fail("a GGUF is written only from a config with MiniMax's key {}", pointer.substr(1));
    keys[own_key(name)] =
        is_whole ? nlohmann::ordered_json(value.get<int>()) : nlohmann::ordered_json(value.get<double>());
  }
  keys[own_key("feed_forward_length")] = config.dense_width;
  keys[own_key("leading_dense_block_count")] =
      std::ranges::find_if(config.layers, &LayerKind::moe) - config.layers.begin();
  keys[own_key("attention.value_length")] = kHeadWidth;
  keys[own_key("expert_gating_func")] = kSigmoidGating;
  keys[own_key("expert_weights_norm")] = true;
  keys[own_key("swiglu_alpha")] = config.swiglu_alpha;
  keys[own_key("swiglu_limit")] = config.swiglu_limit;
  add_tokenizer_keys(checkpoint, keys);
  return keys;
}

}  // namespace sluice::checkpoint::gguf
