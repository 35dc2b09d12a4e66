// Files: those of a checkpoint, of the hub and of the disk cache, routing traces, and pictures.

#include <algorithm>
#include <bit>

#include "api/wire.h"
#include "base/error.h"
#include "base/units.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/io/manifest.h"
#include "checkpoint/io/writer.h"
#include "checkpoint/load/open.h"
#include "checkpoint/lora/settings.h"
#include "checkpoint/schema/drafter.h"
#include "checkpoint/synthetic/synthetic.h"
#include "experts/routing_trace.h"
#include "fuzz/targets.h"
#include "hub/listing.h"
#include "media/file_type.h"
#include "media/formats/formats.h"
#include "media/image.h"
#include "memory/disk_store.h"
#include "support/files.h"
#include "text/utf8.h"

namespace sluice {
namespace {

using Seeds = std::vector<std::string>;

std::vector<checkpoint::TensorHeader> few_tensors() {
  return {{"a", "BF16", {2, 3}}, {"b.c", "F32", {}}, {"d", "U8", {0, 5}}};
}

std::string few_tensors_file() {
  return checkpoint::encode_shard_header(few_tensors(), {}) + std::string(checkpoint::total_bytes(few_tensors()), '\1');
}

void read_every_tensor(const std::filesystem::path& folder, uint64_t file_bytes) {
  const checkpoint::Shards shards = checkpoint::open_shards(folder);
  for (const auto& tensor : shards.tensors.all()) {
    promise(tensor->bytes() <= file_bytes, "a tensor lies within its file", tensor->label());
    std::vector<std::byte> bytes(tensor->bytes());
    tensor->read(0, bytes);
  }
}

// A whole file, or a header alone, which the JSON mutator can work on.
void parse_safetensors(std::string_view input) {
  static const TempFolder folder;
  std::string file(input);
  if (input.starts_with("{\"")) {
    const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{input.size()});
    file = std::string(length.begin(), length.end()) + file + std::string(checkpoint::total_bytes(few_tensors()), '\1');
  }
  write_bytes(folder.path() / "model.safetensors", file);
  read_every_tensor(folder.path(), file.size());
}

Seeds safetensors_seeds() { return {few_tensors_file(), checkpoint::encode_shard_header(few_tensors(), {}).substr(8)}; }

void parse_shard_index(std::string_view input) {
  static const TempFolder folder;
  const std::string shard = few_tensors_file();
  write_bytes(folder.path() / "1.safetensors", shard);
  write_bytes(folder.path() / checkpoint::kIndexFileName, input);
  read_every_tensor(folder.path(), shard.size());
}

Seeds shard_index_seeds() { return {checkpoint::encode_index({{"1.safetensors", few_tensors()}})}; }

// Every way of renaming is tried on the file's tensors.
void parse_gguf(std::string_view input) {
  static const TempFolder folder;
  write_bytes(folder.path() / "a.gguf", input);
  const checkpoint::gguf::Container file(folder.path() / "a.gguf");
  checkpoint::TensorTable tensors("a.gguf");
  const std::string architecture = file.key("general.architecture").string();
  if (architecture == "clip") {
    checkpoint::gguf::add_vision_tensors(file.tensors(), 2, tensors);
  } else {
    (architecture == "dflash" ? checkpoint::gguf::add_drafter_tensors : checkpoint::gguf::add_text_tensors)(
        file.tensors(), tensors);
  }
  for (const auto& tensor : tensors.all()) {
    promise(tensor->bytes() <= 4 * input.size(), "a tensor comes from its file", tensor->label());
    std::vector<std::byte> bytes(tensor->bytes());
    tensor->read(0, bytes);
  }
}

Seeds gguf_seeds() {
  const auto file = [](const char* architecture, const std::vector<checkpoint::TensorHeader>& tensors) {
    const Json keys{{"general.architecture", architecture}, {"a", {1, 2}}, {"b", {"c"}}, {"d", 0.5}, {"e", true}};
    std::string bytes = checkpoint::gguf::encode_header(keys, tensors);
    for (const auto& tensor : tensors)
      bytes.append(round_up(tensor.bytes(), checkpoint::gguf::kDefaultAlignment), '\0');
    return bytes;
  };
  return {file("minimax-m3", {{"blk.0.attn_norm.weight", "F32", {4}},
                              {"blk.0.ffn_up_exps.weight", "IQ1_S", {2, 1, 256}},
                              {"blk.0.ffn_down_exps.weight", "F16", {2, 1, 3}}}),
          file("clip", {{"v.patch_embd.weight", "F32", {1, 3, 2, 2}},
                        {"v.patch_embd.weight.1", "F32", {1, 3, 2, 2}},
                        {"v.blk.0.attn_q.weight", "BF16", {16, 2}}}),
          file("dflash", {{"fc.weight", "Q8_0", {2, 32}}, {"conf_proj.weight", "F32", {3}}})};
}

// A small checkpoint with both drafters, whose JSON files are replaced one at a time.
class ConfiguredFolder {
 public:
  static ConfiguredFolder& shared() {
    static ConfiguredFolder folder;
    return folder;
  }

  std::string original(const std::string& file) const {
    return std::filesystem::exists(path() / file) ? read_bytes(path() / file) : "{}";
  }

  void open_with(const std::string& file, std::string_view text, const std::string& drafter = "none") const {
    const std::string before = original(file);
    write_bytes(path() / file, text);
    const std::shared_ptr<void> restore(nullptr, [&](void*) { write_bytes(path() / file, before); });
    const std::unique_ptr<checkpoint::Checkpoint> checkpoint = checkpoint::open_checkpoint(path());
    if (drafter != "none") checkpoint::open_drafter(path() / drafter, *checkpoint);
    if (!checkpoint->weights().tower_fault.empty()) throw Error(checkpoint->weights().tower_fault);
    for (const float frequency : checkpoint->config().rope.frequencies) {
      promise(std::isfinite(frequency * checkpoint->config().rope.amplitude), "RoPE's table is finite");
    }
  }

 private:
  ConfiguredFolder() {
    checkpoint::write_synthetic_checkpoint(
        {.layers = 2,
         .hidden_width = 128,
         .kv_heads = 1,
         .experts = 2,
         .experts_per_token = 1,
         .dense_width = 128,
         .drafters = {checkpoint::DrafterKind::kDspark, checkpoint::DrafterKind::kDflash2}},
        path());
  }

  std::filesystem::path path() const { return folder_.path() / "model"; }

  TempFolder folder_;
};

void parse_config(std::string_view input) { ConfiguredFolder::shared().open_with("config.json", input); }

Seeds config_seeds() {
  const Json published = text::parse_json(ConfiguredFolder::shared().original("config.json"), "");
  Json resaved = published;
  resaved["text_config"].update(text::parse_json(R"({
    "layer_types": ["minimax_m3_sparse", "minimax_m3_sparse"], "mlp_layer_types": ["dense", "sparse"],
    "index_n_heads": 1, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16, "eos_token_id": [1, 2],
    "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096, "beta_fast": 32,
                     "beta_slow": 1, "truncate": true, "attention_factor": 1.1}})",
                                                 ""));
  return {api::to_text(published), api::to_text(resaved)};
}

void parse_generation_config(std::string_view input) {
  ConfiguredFolder::shared().open_with("generation_config.json", input);
}

Seeds generation_config_seeds() { return {ConfiguredFolder::shared().original("generation_config.json")}; }

void parse_preprocessor_config(std::string_view input) {
  ConfiguredFolder::shared().open_with("preprocessor_config.json", input);
}

Seeds preprocessor_config_seeds() { return {R"({"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]})"}; }

void parse_drafter(std::string_view input) {
  const std::string drafter = input.find("DFlash2") == std::string_view::npos ? "dspark" : "dflash2";
  ConfiguredFolder::shared().open_with(drafter + "/config.json", input, drafter);
}

Seeds drafter_seeds() {
  const ConfiguredFolder& folder = ConfiguredFolder::shared();
  return {folder.original("dspark/config.json"), folder.original("dflash2/config.json")};
}

void parse_adapter_config(std::string_view input) {
  const checkpoint::LoraSettings settings(input, "adapter_config.json");
  for (const char* module : {"lm_head", "model.language_model.layers.11.self_attn.v_proj"}) {
    promise(settings.rank_of(module) >= 1 && std::isfinite(settings.scale_of(module)), "a module can be scaled",
            module);
  }
}

Seeds adapter_config_seeds() {
  return {R"({"peft_type": "LORA", "peft_version": "0.19.0", "bias": "none", "r": 8, "lora_alpha": 16,
              "rank_pattern": {"layers.[0-9]+.self_attn.v_proj": 4}, "alpha_pattern": {"^lm_head": 2.5},
              "use_rslora": true, "use_dora": false, "modules_to_save": null, "init_lora_weights": true})"};
}

void parse_manifest(std::string_view input) {
  static const TempFolder folder;
  const auto rewritten = [](std::string_view text) {
    write_bytes(folder.path() / checkpoint::kManifestFileName, text);
    return checkpoint::read_manifest(folder.path())->text();
  };
  const std::string text = rewritten(input);
  promise(Json::accept(text) && rewritten(text) == text, "a manifest that is written reads back the same", text);
}

Seeds manifest_seeds() {
  return {
      checkpoint::Manifest{"Org/Name", "main", "4 bits", true, {{"a/b.safetensors", {12, to_hex(Digest{})}}}}.text()};
}

// The hub's pages are lists, which go under `page` here for the JSON mutator's sake.
void parse_listing(std::string_view input) {
  const Json given = text::parse_json(input, "");
  const std::vector<hub::HubFile> files = given.contains("page")
                                              ? hub::parse_listing_page(api::to_text(given["page"]), "the hub")
                                              : hub::parse_stored_listing(input, "the cache");
  const std::string stored = hub::stored_listing(files);
  promise(Json::accept(stored), "a listing is stored as JSON", stored);
  for (const hub::HubFile& file : files) {
    const std::string place = ("/snapshot" / std::filesystem::path(file.path)).lexically_normal();
    promise(place == "/snapshot/" + file.path, "a listed file lies within its snapshot", file.path);
  }
}

Seeds listing_seeds() {
  const std::string sha1(40, 'a');
  const std::string sha256(64, 'b');
  const Json entry = {{"type", "file"}, {"path", "a/b"}, {"size", 1}, {"oid", sha1}, {"lfs", {{"oid", sha256}}}};
  return {hub::stored_listing({{"a/b", 1, sha1, sha256, sha256}}), api::to_text({{"page", Json::array({entry})}})};
}

constexpr Digest kRecordName{1, 2, 3};

std::filesystem::path record_path(const TempFolder& folder) { return folder.path() / "records" / to_hex(kRecordName); }

std::string record_of(std::span<const std::byte> payload) {
  const TempFolder folder;
  memory::DiskStore(folder.path(), kMiB).write(kRecordName, payload);
  return read_bytes(record_path(folder));
}

void parse_cache_file(std::string_view input) {
  static const TempFolder folder;
  write_bytes(record_path(folder), input);
  std::vector<std::byte> payload(input.size() - std::min<size_t>(input.size(), memory::DiskStore::kHeaderBytes));
  memory::DiskStore store(folder.path(), kMiB);
  if (store.read(kRecordName, payload)) return promise(record_of(payload) == input, "only an exact record is read");
  promise(store.bytes() == 0 && !store.contains(kRecordName), "a damaged record is discarded");
  throw Error("the record was discarded");
}

Seeds cache_file_seeds() { return {record_of(std::vector(40, std::byte{7}))}; }

void parse_exif(std::string_view input) { media::read_orientation(input); }

void parse_document(std::string_view input) {
  const media::FileType type = media::type_of_file(input);
  promise(type.name.empty() == (type.reader == media::FileType::Reader::kUnknown), "a known type has a name");
  const std::optional<std::string> text = media::text_of_file(input);
  if (!text) return;
  promise(text->size() <= 2 * input.size() && text->find('\0') == std::string::npos, "a text is small and has no NUL");
  if (!text::find_invalid_utf8(input)) promise(input.ends_with(*text), "UTF-8 stays as it is");
}

Seeds document_seeds() {
  using namespace std::string_literals;
  return {"\uFEFFa note\n", "\xFF\xFEh\0=\xD8\0\xDE"s, " %PDF-1.7", "<?xml?><svg/>", std::string(1600, 'G')};
}

void parse_image(std::string_view input) {
  constexpr int64_t kMostPixels = 1 << 16;
  const media::PictureSize size = media::image_size(input);
  if (size.pixels() > kMostPixels) return;
  const media::Picture picture = media::decode_image(input);
  promise(picture.size() == size, "the headers give a picture's size");
}

void parse_routing_trace(std::string_view input) {
  static const TempFolder folder;
  write_bytes(folder.path() / "trace", std::string(input));
  experts::TraceReader reader(folder.path() / "trace");
  for (experts::TraceRecord record; reader.read(record);) {
    promise(record.layer < reader.shape().layers && std::ranges::max(record.picks) < reader.shape().experts,
            "a record names only experts that the trace has");
  }
}

Seeds routing_trace_seeds() {
  const TempFolder folder;
  experts::TraceWriter writer(folder.path() / "trace", {2, 3, 1});
  writer.write({ops::RowKind::kPrefill, 0, 1, {0, 2}, std::vector<Bf16>(6)});
  writer.write({ops::RowKind::kDecode, 1, 1, {1}, std::vector<Bf16>(3)});
  return {read_bytes(folder.path() / "trace")};
}

}  // namespace

std::vector<FuzzTarget> file_fuzz_targets() {
  return {{"safetensors", parse_safetensors, safetensors_seeds},
          {"shard_index", parse_shard_index, shard_index_seeds},
          {"gguf", parse_gguf, gguf_seeds},
          {"config", parse_config, config_seeds},
          {"generation_config", parse_generation_config, generation_config_seeds},
          {"preprocessor_config", parse_preprocessor_config, preprocessor_config_seeds},
          {"drafter_config", parse_drafter, drafter_seeds},
          {"adapter_config", parse_adapter_config, adapter_config_seeds},
          {"manifest", parse_manifest, manifest_seeds},
          {"listing", parse_listing, listing_seeds},
          {"cache_file", parse_cache_file, cache_file_seeds},
          {"routing_trace", parse_routing_trace, routing_trace_seeds},
          {"document", parse_document, document_seeds},
          {"exif", parse_exif},
          {"image", parse_image}};
}

}  // namespace sluice
