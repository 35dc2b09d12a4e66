#include "checkpoint/gguf/tensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "base/fail.h"

namespace sluice::checkpoint::gguf {
namespace {

// A module's two names. `#` stands for a layer's number, and `*` for an expert's.
struct Rename {
  std::string_view stored;
  std::string_view published;
};

constexpr std::string_view kTextRoot = "language_model.";
constexpr auto kTextNames = std::to_array<Rename>({
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},
    {"blk.#.attn_norm", "model.layers.#.input_layernorm"},
    {"blk.#.attn_q", "model.layers.#.self_attn.q_proj"},
    {"blk.#.attn_k", "model.layers.#.self_attn.k_proj"},
    {"blk.#.attn_v", "model.layers.#.self_attn.v_proj"},
    {"blk.#.attn_output", "model.layers.#.self_attn.o_proj"},
    {"blk.#.attn_q_norm", "model.layers.#.self_attn.q_norm"},
    {"blk.#.attn_k_norm", "model.layers.#.self_attn.k_norm"},
    {"blk.#.indexer.q_proj", "model.layers.#.self_attn.index_q_proj"},
    {"blk.#.indexer.k_proj", "model.layers.#.self_attn.index_k_proj"},
    {"blk.#.indexer.q_norm", "model.layers.#.self_attn.index_q_norm"},
    {"blk.#.indexer.k_norm", "model.layers.#.self_attn.index_k_norm"},
    {"blk.#.ffn_norm", "model.layers.#.post_attention_layernorm"},
    {"blk.#.ffn_gate", "model.layers.#.mlp.gate_proj"},
    {"blk.#.ffn_up", "model.layers.#.mlp.up_proj"},
    {"blk.#.ffn_down", "model.layers.#.mlp.down_proj"},
    {"blk.#.ffn_gate_inp", "model.layers.#.block_sparse_moe.gate"},
    {"blk.#.exp_probs_b.bias", "model.layers.#.block_sparse_moe.e_score_correction_bias"},
    {"blk.#.ffn_gate_shexp", "model.layers.#.block_sparse_moe.shared_experts.gate_proj"},
    {"blk.#.ffn_up_shexp", "model.layers.#.block_sparse_moe.shared_experts.up_proj"},
    {"blk.#.ffn_down_shexp", "model.layers.#.block_sparse_moe.shared_experts.down_proj"},
    {"blk.#.ffn_gate_exps", "model.layers.#.block_sparse_moe.experts.*.w1"},
    {"blk.#.ffn_up_exps", "model.layers.#.block_sparse_moe.experts.*.w3"},
    {"blk.#.ffn_down_exps", "model.layers.#.block_sparse_moe.experts.*.w2"},
});

constexpr auto kVisionNames = std::to_array<Rename>({
    {"v.pre_ln", "vision_tower.vision_model.pre_layrnorm"},
    {"v.blk.#.ln1", "vision_tower.vision_model.encoder.layers.#.layer_norm1"},
    {"v.blk.#.ln2", "vision_tower.vision_model.encoder.layers.#.layer_norm2"},
    {"v.blk.#.attn_q", "vision_tower.vision_model.encoder.layers.#.self_attn.q_proj"},
    {"v.blk.#.attn_k", "vision_tower.vision_model.encoder.layers.#.self_attn.k_proj"},
    {"v.blk.#.attn_v", "vision_tower.vision_model.encoder.layers.#.self_attn.v_proj"},
    {"v.blk.#.attn_out", "vision_tower.vision_model.encoder.layers.#.self_attn.out_proj"},
    {"v.blk.#.ffn_up", "vision_tower.vision_model.encoder.layers.#.mlp.fc1"},
    {"v.blk.#.ffn_down", "vision_tower.vision_model.encoder.layers.#.mlp.fc2"},
    {"mm.#", "multi_modal_projector.linear_#"},
    {"mm.merger.fc#", "patch_merge_mlp.linear_#"},
});

constexpr std::string_view kDrafterRoot = "language_model.model.dspark.";
constexpr auto kDrafterNames = std::to_array<Rename>({
    {"fc", "fc"},
    {"enc.output_norm", "hidden_norm"},
    {"output_norm", "final_norm"},
    {"markov_w#", "markov_head.markov_w#"},
    {"conf_proj", "confidence_head.proj"},
    {"blk.#.attn_norm", "layers.#.decoder_layer.input_layernorm"},
    {"blk.#.ffn_norm", "layers.#.decoder_layer.post_attention_layernorm"},
    {"blk.#.attn_q", "layers.#.decoder_layer.self_attn.q_proj"},
    {"blk.#.attn_k", "layers.#.decoder_layer.self_attn.k_proj"},
    {"blk.#.attn_v", "layers.#.decoder_layer.self_attn.v_proj"},
    {"blk.#.attn_output", "layers.#.decoder_layer.self_attn.o_proj"},
    {"blk.#.attn_q_norm", "layers.#.decoder_layer.self_attn.q_norm"},
    {"blk.#.attn_k_norm", "layers.#.decoder_layer.self_attn.k_norm"},
    {"blk.#.ffn_gate", "layers.#.decoder_layer.mlp.gate_proj"},
    {"blk.#.ffn_up", "layers.#.decoder_layer.mlp.up_proj"},
    {"blk.#.ffn_down", "layers.#.decoder_layer.mlp.down_proj"},
});

// If `name` is that of a tensor of the module `from`, gives it as one of `to`, with any `*` left in place.
std::optional<std::string> rename_module(std::string_view name, std::string_view from, std::string_view to) {
  std::string_view layer;
  for (const char letter : from) {
    const bool is_number = letter == '#' || letter == '*';
    const size_t length =
        is_number ? std::min(name.find_first_not_of("0123456789"), name.size()) : name.starts_with(letter);
    if (length == 0) return std::nullopt;
    if (letter == '#') layer = name.substr(0, length);
    name.remove_prefix(length);
  }
  if (!name.empty() && name.front() != '.') return std::nullopt;
  std::string renamed(to);
  if (const size_t place = renamed.find('#'); place != std::string::npos) renamed.replace(place, 1, layer);
  return renamed.append(name);
}

std::string published_name(const RawTensor& tensor, std::span<const Rename> names, std::string_view root = {}) {
  for (const auto& [stored, published] : names) {
    if (const auto name = rename_module(tensor.header.name, stored, published)) return std::string(root) + *name;
  }
  return tensor.header.name;
}

std::string place_of(const RawTensor& tensor) {
  return fmt::format("{} (there {})", tensor.file->path().string(), tensor.header.name);
}

// Some or all of a tensor's bytes, as they are.
class FileTensor final : public ListedTensor, public Stamped {
 public:
  FileTensor(TensorHeader header, std::shared_ptr<const RawTensor> whole, uint64_t start)
      : ListedTensor(std::move(header)), whole_(std::move(whole)), start_(start) {}

  FileStamp file_stamp() const override { return whole_->file->stamp(); }

 private:
  std::string place() const override { return place_of(*whole_); }
  void read_within_bounds(uint64_t offset, std::span<std::byte> out) const override {
    whole_->read(start_ + offset, out);
  }

  std::shared_ptr<const RawTensor> whole_;
  uint64_t start_;
};

bool is_float(const TensorHeader& header) {
  return header.dtype == "F32" || header.dtype == "F16" || header.dtype == "BF16";
}

// Of a tensor of floats or of Q8_0.
void read_values(const RawTensor& tensor, uint64_t first, std::span<float> out) {
  const std::string& type = tensor.header.dtype;
  if (type == "F32") return tensor.read(first * sizeof(float), std::as_writable_bytes(out));
  if (type == "Q8_0") {
    struct Block {
      uint16_t scale;
      std::array<int8_t, 32> codes;
    };
    const uint64_t skipped = first % 32;
    std::vector<Block> blocks(ceil_div<uint64_t>(skipped + out.size(), 32));
    tensor.read(first / 32 * sizeof(Block), std::as_writable_bytes(std::span(blocks)));
    for (uint64_t index = skipped; float& value : out) {
      const Block& block = blocks[index / 32];
      value = half_to_float(block.scale) * static_cast<float>(block.codes[index++ % 32]);
    }
    return;
  }
  std::vector<uint16_t> bits(out.size());
  tensor.read(first * sizeof(uint16_t), std::as_writable_bytes(std::span(bits)));
  const bool is_half = type == "F16";
  std::ranges::transform(bits, out.begin(),
                         [&](uint16_t one) { return is_half ? half_to_float(one) : to_float(Bf16{one}); });
}

// Adds tensors that come from one in a file.
class Adder {
 public:
  Adder(const RawTensor& tensor, TensorTable& table) : raw_(std::make_shared<RawTensor>(tensor)), table_(&table) {}

  void computed(TensorHeader header, ComputedTensor::Values values, bool exact = true) const {
    table_->add(std::make_unique<ComputedTensor>(std::move(header), place_of(*raw_), raw_->file->stamp(),
                                                 std::move(values), exact));
  }

  // The `index`-th run of as many values as the header has, converted if its type differs.
  void part(TensorHeader header, uint64_t index = 0, bool exact = true) const {
    const uint64_t bytes = header.bytes();
    if (header.dtype == raw_->header.dtype) {
      return table_->add(std::make_unique<FileTensor>(std::move(header), raw_, index * bytes));
    }
    const uint64_t start = index * bytes / (header.dtype == "F32" ? sizeof(float) : sizeof(Bf16));
    computed(
        std::move(header),
        [raw = raw_, start](uint64_t first, std::span<float> out) { read_values(*raw, start + first, out); }, exact);
  }

  // Subtracting 1 from what the converter made of 1 + w does not round.
  void norm(const std::string& name) const {
    computed({name, "F32", raw_->header.shape}, [raw = raw_](uint64_t first, std::span<float> out) {
      read_values(*raw, first, out);
      for (float& value : out) value -= 1;
    });
  }

  // What a quantised module's outputs are multiplied by, where the file gives nothing.
  void unit_scale(const std::string& weight_name) const {
    computed({weight_name.substr(0, weight_name.rfind('.')) + ".scale", "F32", {}},
             [](uint64_t /*first*/, std::span<float> out) { std::ranges::fill(out, 1.0F); });
  }

 private:
  std::shared_ptr<const RawTensor> raw_;
  TensorTable* table_;
};

constexpr int64_t kMostStackedExperts = 1 << 18;  // over all the tensors: the release has 43,776, with its scales

// The converter moves the second halves of the rotated pairs, of each of the three axes, next to their first halves.
int64_t stored_head_row(int64_t row, int64_t head_width) {
  const int64_t pairs = head_width / 2 / 3;
  const int64_t own = row % head_width;
  if (own >= 6 * pairs) return row;
  return row - own + own % (3 * pairs) / pairs * 2 * pairs + own / (3 * pairs) * pairs + own % pairs;
}

// Gives `out` in runs that are neighbours in the file too. locate(run) is the tensor and the first value of each.
template <typename Locate>
ComputedTensor::Values in_runs(uint64_t run_length, const Locate& locate) {
  return [=](uint64_t first, std::span<float> out) {
    while (!out.empty()) {
      const size_t count = std::min<uint64_t>(out.size(), run_length - first % run_length);
      const auto [tensor, start] = locate(first / run_length);
      read_values(*tensor, start + first % run_length, out.first(count));
      out = out.subspan(count);
      first += count;
    }
  };
}

// The converter cuts [outputs, channels, frames, side, side] into a tensor for each frame.
void add_patch_embedding(std::span<const RawTensor> tensors, TensorTable& table) {
  std::vector<RawTensor> frames;
  for (std::string name = "v.patch_embd.weight"; const RawTensor* frame = find_tensor(tensors, name);
       name = fmt::format("v.patch_embd.weight.{}", frames.size())) {
    const Shape& shape = frames.emplace_back(*frame).header.shape;
    if (!is_float(frame->header) || shape.size() != 4 || shape != frames.front().header.shape) {
      fail("{}: tensor {} is {}, which is no frame of a patch embedding", frame->file->path().string(), name,
           frame->header.type_and_shape());
    }
  }
  if (frames.empty()) return;
  Shape shape = frames.front().header.shape;
  const uint64_t pixels = shape[2] * shape[3];
  shape.insert(shape.begin() + 2, std::ssize(frames));
  Adder(frames.front(), table)
      .computed({"vision_tower.vision_model.embeddings.patch_embedding.weight", "F32", shape},
                in_runs(pixels, [frames, pixels](uint64_t run) {
                  return std::pair(&frames[run % frames.size()], run / frames.size() * pixels);
                }));
}

}  // namespace

void ComputedTensor::read_within_bounds(uint64_t offset, std::span<std::byte> out) const {
  if (out.empty()) return;
  const uint64_t size = dtype() == Dtype::kF32 ? sizeof(float) : sizeof(Bf16);
  std::vector<float> values(ceil_div<uint64_t>(offset % size + out.size(), size));
  values_(offset / size, values);
  std::vector<Bf16> narrowed;
  if (dtype() != Dtype::kF32) {
    for (const float value : values) {
      if (to_float(narrowed.emplace_back(to_bf16(value))) == value || !exact_) continue;
      fail("{} holds {}, which BF16 cannot hold exactly", label(), value);
    }
  }
  const auto bytes = narrowed.empty() ? std::as_bytes(std::span(values)) : std::as_bytes(std::span(narrowed));
  std::memcpy(out.data(), &bytes[offset % size], out.size());
}

const RawTensor* find_tensor(std::span<const RawTensor> tensors, std::string_view name) {
  const auto found =
      std::ranges::find(tensors, name, [](const RawTensor& one) -> std::string_view { return one.header.name; });
  return found == tensors.end() ? nullptr : &*found;
}

std::string stored_name(std::string_view published) {
  for (const Rename& names : kTextNames) {
    if (auto name = rename_module(published.substr(kTextRoot.size()), names.published, names.stored)) return *name;
  }
  fail("GGUF has no name for tensor {}", published);
}

void add_text_tensors(std::span<const RawTensor> tensors, TensorTable& table) {
  std::set<std::string_view> names;
  for (const RawTensor& tensor : tensors) names.insert(tensor.header.name);
  int64_t stacked = 0;
  for (const RawTensor& tensor : tensors) {
    const std::string& stored = tensor.header.name;
    if (stored.ends_with(".input_scale")) continue;  // for 4-bit activations
    TensorHeader header{published_name(tensor, kTextNames, kTextRoot), tensor.header.dtype, tensor.header.shape};
    if (stored == "token_embd.scale") header.name = stored;  // which the look-up would not apply
    const Adder add(tensor, table);
    if (is_norm(stored) && is_float(header)) {
      add.norm(header.name);
      continue;
    }
    const bool is_linear = stored.ends_with(".weight") && !stored.ends_with("ffn_gate_inp.weight");
    const bool needs_scale =
        is_linear && !is_float(header) && !names.contains(stored.substr(0, stored.rfind('.')) + ".scale");
    if (is_float(header)) header.dtype = is_linear ? "BF16" : "F32";

    const size_t star = header.name.find('*');
    const bool is_stack = star != std::string::npos && !header.shape.empty();
    const int64_t count = is_stack ? header.shape.front() : 1;
    if (is_stack) header.shape.erase(header.shape.begin());
    stacked += count;
    if (stacked > kMostStackedExperts) fail("{} has too many experts", tensor.file->path().string());
    for (int64_t index = 0; index < count; ++index) {
      TensorHeader own = header;
      if (is_stack) own.name.replace(star, 1, std::to_string(index));
      if (needs_scale) add.unit_scale(own.name);
      add.part(std::move(own), index);
    }
  }
}

void add_vision_tensors(std::span<const RawTensor> tensors, int heads, TensorTable& table) {
  add_patch_embedding(tensors, table);
  for (const RawTensor& tensor : tensors) {
    const std::string& stored = tensor.header.name;
    if (stored.starts_with("v.patch_embd.weight")) continue;
    TensorHeader header{published_name(tensor, kVisionNames), tensor.header.dtype, tensor.header.shape};
    if (header.name == stored || !is_float(header) || header.shape.empty()) {
      fail("{}: tensor {} is {}, but the tower must be MiniMax's, in BF16, F16 or F32", tensor.file->path().string(),
           stored, header.type_and_shape());
    }
    header.dtype = header.shape.size() == 1 ? "F32" : "BF16";
    const Adder add(tensor, table);
    if (stored.find(".attn_q.") == std::string::npos && stored.find(".attn_k.") == std::string::npos) {
      add.part(std::move(header));
      continue;
    }
    const uint64_t columns = header.shape.size() == 1 ? 1 : header.shape.back();
    const int64_t head_width = std::max<int64_t>(header.shape.front() / heads, 1);
    add.computed(std::move(header), in_runs(columns, [tensor, columns, head_width](uint64_t row) {
                   return std::pair(&tensor, stored_head_row(static_cast<int64_t>(row), head_width) * columns);
                 }));
  }
}

// A drafter only proposes, so the tensors that its kernels take in BF16 are rounded to that.
void add_drafter_tensors(std::span<const RawTensor> tensors, TensorTable& table) {
  for (const RawTensor& tensor : tensors) {
    const std::string& stored = tensor.header.name;
    if (stored == "token_embd.weight" || stored == "output.weight") continue;  // it borrows the model's
    TensorHeader header{published_name(tensor, kDrafterNames, kDrafterRoot), tensor.header.dtype, tensor.header.shape};
    const Adder add(tensor, table);
    if (is_norm(stored) && is_float(header)) {
      add.norm(header.name);
      continue;
    }
    if (is_float(header) || (header.dtype == "Q8_0" && !stored.starts_with("blk."))) {
      header.dtype = stored.starts_with("conf_proj.") ? "F32" : "BF16";
    } else {
      add.unit_scale(header.name);
    }
    if (stored == "conf_proj.weight" && header.shape.size() == 1) header.shape.insert(header.shape.begin(), 1);
    add.part(std::move(header), 0, /*exact=*/false);
  }
}

}  // namespace sluice::checkpoint::gguf
