#include "checkpoint/lora/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "base/fail.h"
#include "base/input_file.h"
#include "checkpoint/io/file.h"
#include "checkpoint/io/safetensors.h"
#include "checkpoint/lora/names.h"
#include "checkpoint/lora/settings.h"

namespace sluice::checkpoint {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kWrappedLayer = ".base_layer";
constexpr size_t kLongestModuleName = 256;

// The endings of A's name and of B's.
constexpr auto kFactorEndings = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{".lora_A.weight", ".lora_B.weight"}, {".lora_embedding_A", ".lora_embedding_B"}});

void require_lora_shape(const ListedTensor& tensor, const Shape& shape, int rank) {
  const Dtype type = tensor.dtype();
  if (type != Dtype::kF32 && type != Dtype::kBf16 && type != Dtype::kF16) {
    fail("{} is {}, and an adapter's tensors must be F32, BF16 or F16", tensor.label(), tensor.header().dtype);
  }
  if (tensor.header().shape == shape) return;
  fail("{} is {}, but at the config's rank of {} this model needs [{}]", tensor.label(),
       tensor.header().type_and_shape(), rank, fmt::join(shape, ", "));
}

class AdapterBinder {
 public:
  using Modules = std::map<std::pair<LoraTarget, int>, LoraModule>;

  AdapterBinder(const Checkpoint& model, const LoraSettings& settings, const TensorTable& tensors)
      : model_(model), settings_(settings), tensors_(tensors) {}

  Modules bind() && {
    for (const std::unique_ptr<ListedTensor>& tensor : tensors_.all()) take(*tensor);
    if (modules_.empty()) fail("{} has no LoRA tensors", tensors_.source());
    return std::move(modules_);
  }

 private:
  void take(const ListedTensor& tensor) {
    const std::string& name = tensor.name();
    for (const auto& [a, b] : kFactorEndings) {
      if (!name.ends_with(a) && !name.ends_with(b)) continue;
      const std::string stem = name.substr(0, name.size() - a.size());
      const LoraModule::Pair pair{&tensors_.at(stem + std::string(a)), &tensors_.at(stem + std::string(b))};
      if (pair.a == &tensor) take(stem, pair);
      return;
    }
    if (!is_copy_of_the_base(tensor)) {
      fail("{} is neither a lora_A nor a lora_B, and nothing else can be applied", tensor.label());
    }
  }

  static std::string module_name(const std::string& stem) {
    return stem.substr(stem.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0);
  }

  // PEFT saves the embedding and the head beside their adapters, in case the vocabulary has grown.
  bool is_copy_of_the_base(const ListedTensor& tensor) const {
    const std::string name = module_name(tensor.name());
    const size_t end = name.find(kWrappedLayer);
    const std::optional<NamedModule> module = find_module(name.substr(0, end), model_);
    if (!module || (module->target != LoraTarget::kEmbedding && module->target != LoraTarget::kHead)) return false;
    const ModelConfig& config = model_.config();
    if (tensor.header().shape == Shape{config.vocabulary, config.hidden_width}) return true;
    fail("{} is {}, so the adapter is not for this model, whose vocabulary has {} rows of {}", tensor.label(),
         tensor.header().type_and_shape(), config.vocabulary, config.hidden_width);
  }

  // PEFT wraps the experts' module once for each parameter, and does not name them. Gate and up are wrapped first.
  std::string with_parameter(const std::string& stem, const ListedTensor& a) const {
    std::string name = module_name(stem);
    if (name.ends_with(".experts.base_layer")) return name.substr(0, name.rfind('.')) + ".gate_up_proj";
    if (!name.ends_with(".experts")) return name;
    if (tensors_.find(stem + ".base_layer.lora_A.weight") != nullptr) return name + ".down_proj";
    // Where the two have equal inputs, B still tells them apart.
    const ModelConfig& config = model_.config();
    const Shape& a_shape = a.header().shape;
    const Shape& b_shape = tensors_.at(stem + ".lora_B.weight").header().shape;
    const bool is_down = a_shape.size() == 2 && b_shape.size() == 2 && a_shape[1] == config.expert_width &&
                         b_shape[0] == config.hidden_width;
    return name + (is_down ? ".down_proj" : ".gate_up_proj");
  }

  void take(const std::string& stem, const LoraModule::Pair& pair) {
    std::string name = with_parameter(stem, *pair.a);
    const std::optional<NamedModule> named =
        name.size() <= kLongestModuleName ? find_module(name, model_) : std::nullopt;
    if (!named) fail("{} adapts no module that this model has", pair.a->label());
    if (named->stacked && settings_.swaps_stacked_experts()) {
      fail("{} was saved by a PEFT before 0.19, whose adapters of routed experts are transposed", pair.a->label());
    }
    if (named->target == LoraTarget::kRouter) name += ".weight";

    LoraModule module{settings_.rank_of(name), settings_.scale_of(name), named->stacked ? model_.config().experts : 1};
    const ModuleWidths widths = widths_of(model_, named->target, named->layer);
    const int ranks = module.rank * module.stacked;
    require_lora_shape(*pair.a, {ranks, widths.inputs}, module.rank);
    require_lora_shape(*pair.b, {int64_t{widths.outputs} * (named->with_up ? 2 : 1), ranks}, module.rank);
    add(named->target, *named, module, pair);
    if (!named->with_up) return;
    module.first_output = widths.outputs;
    add(named->target == LoraTarget::kGate ? LoraTarget::kUp : LoraTarget::kExpertUp, *named, module, pair);
  }

  void add(LoraTarget target, const NamedModule& named, LoraModule module, const LoraModule::Pair& pair) {
    module.pairs.resize(named.expert ? model_.config().experts : 1);
    LoraModule& known = modules_.try_emplace({target, named.layer}, module).first->second;
    if (known.pairs.size() != module.pairs.size() || known.pairs[named.expert.value_or(0)].a != nullptr) {
      fail("{} adapts a module that another tensor adapts too", pair.a->label());
    }
    if (known.rank != module.rank || known.scale != module.scale || known.first_output != module.first_output) {
      fail("{} differs in rank, alpha or form from the other experts of its layer", pair.a->label());
    }
    known.pairs[named.expert.value_or(0)] = pair;
  }

  const Checkpoint& model_;
  const LoraSettings& settings_;
  const TensorTable& tensors_;
  Modules modules_;
};

}  // namespace

LoraAdapter::LoraAdapter(const Checkpoint& model, std::string_view config, const std::string& config_name,
                         TensorTable tensors)
    : tensors_(std::move(tensors)),
      modules_(AdapterBinder(model, LoraSettings(config, config_name), tensors_).bind()) {}

const LoraModule* LoraAdapter::find(LoraTarget target, int layer) const {
  const auto found = modules_.find({target, layer});
  return found == modules_.end() ? nullptr : &found->second;
}

LoraAdapter open_adapter(const std::string& source, const Checkpoint& model) {
  if (source.starts_with("synthetic:")) return synthetic_adapter(source, model);
  const std::filesystem::path folder = source;
  const std::filesystem::path config = folder / kAdapterFileNames[0];
  const std::filesystem::path weights = folder / kAdapterFileNames[1];
  if (!is_present(weights) && is_present(folder / "adapter_model.bin")) {
    fail("{} has only adapter_model.bin, a pickle, which is never read; save it with safe_serialization=True", source);
  }
  const std::string text = read_text_file(config);
  require_regular_file(weights);
  return {model, text, config, open_safetensors(weights)};
}

void read_as_bf16(const ListedTensor& tensor, int64_t first, std::span<Bf16> out) {
  if (tensor.dtype() == Dtype::kF32) {
    std::vector<float> values(out.size());
    tensor.read(first * sizeof(float), std::as_writable_bytes(std::span(values)));
    std::ranges::transform(values, out.begin(), [](float value) { return to_bf16(value); });
  } else {
    tensor.read(first * sizeof(Bf16), std::as_writable_bytes(out));
  }
  if (tensor.dtype() == Dtype::kF16) {
    for (Bf16& value : out) value = to_bf16(half_to_float(value.bits));
  }
  int16_t largest = 0;
  for (const Bf16 value : out) largest = std::max(largest, static_cast<int16_t>(value.bits & 0x7FFF));
  if (largest >= 0x7F80) fail("{} has a value that is not finite", tensor.label());
}

}  // namespace sluice::checkpoint
