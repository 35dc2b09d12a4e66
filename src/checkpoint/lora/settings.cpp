#include "checkpoint/lora/settings.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <sstream>
#include <vector>

#include "base/fail.h"
#include "base/pcre.h"
#include "checkpoint/config/json.h"
#include "checkpoint/lora/adapter.h"

namespace sluice::checkpoint {
namespace {

constexpr double kLargestLoraAlpha = 1e6;
constexpr size_t kMostPatternBytes = 1024;
// The usual pattern takes a few dozen steps on a module's name.
constexpr uint32_t kMostMatchingSteps = 100'000;

struct UnsupportedSetting {
  std::string_view key;
  std::string_view what;
};

constexpr auto kUnsupportedLoraSettings = std::to_array<UnsupportedSetting>({
    {"use_dora", "DoRA"},
    {"lora_bias", "a bias of the adapter's own"},
    {"modules_to_save", "a fully trained module"},
    {"trainable_token_indices", "a trained row of the embedding"},
    {"alora_invocation_tokens", "aLoRA"},
    {"layer_replication", "layer replication"},
    {"use_qalora", "QALoRA"},
    {"use_bdlora", "BD-LoRA"},
    {"arrow_config", "Arrow"},
    {"kasa_config", "KaSA"},
    {"fan_in_fan_out", "a transposed base"},
});

bool is_switched_on(const JsonValue& value) {
  if (!value) return false;
  return value.is_list() ? value.size() > 0 : value.is_object() || value.is_string() || value.flag();
}

void refuse_other_methods(const JsonValue& root) {
  allow_only_text(root["peft_type"], "LORA");
  allow_only_text(root["bias"], "none");
  for (const auto& [key, what] : kUnsupportedLoraSettings) {
    if (is_switched_on(root[key])) root[key].refuse(fmt::format("{} is not supported", what));
  }
  constexpr auto kLeaveTheBase = std::to_array<std::string_view>({"gaussian", "eva", "orthogonal", "mica", "nora"});
  if (const JsonValue start = root["init_lora_weights"];
      start.is_string() && std::ranges::count(kLeaveTheBase, start.string()) == 0) {
    start.refuse(
        "such an adapter needs a changed base; save it as a plain one, with PEFT's "
        "path_initial_model_for_weight_conversion");
  }
}

bool is_before_peft_0_19(const JsonValue& version) {
  int major = 0;
  int minor = 0;
  char dot = 0;
  return version && (std::istringstream(version.string()) >> major >> dot >> minor) && major == 0 && minor < 19;
}

}  // namespace

// A default, and regular expressions that override it. As in PEFT, the first in the file that matches wins.
class LoraSettings::Patterns {
 public:
  Patterns(const JsonValue& usual, const JsonValue& patterns, const nlohmann::ordered_json& in_order,
           double (*read)(const JsonValue&))
      : usual_(read(usual)) {
    pcre2_set_match_limit(limits_.get(), kMostMatchingSteps);
    if (!patterns) return;
    for (const auto& entry : in_order.at(patterns.object().path()).items()) {
      const JsonValue value = patterns[entry.key()];
      if (entry.key().size() > kMostPatternBytes) {
        patterns.refuse(fmt::format("a pattern may have at most {} bytes", kMostPatternBytes));
      }
      const std::string whole_name = "(.*\\.)?(" + entry.key() + ")$";
      int error = 0;
      size_t offset = 0;
      pcre2_code* code =
          pcre2_compile(pcre::code_units(whole_name), whole_name.size(), PCRE2_ANCHORED, &error, &offset, nullptr);
      if (code == nullptr) value.refuse(fmt::format("its key is not a regular expression: {}", pcre::describe(error)));
      auto pattern = pcre::own(code, pcre2_code_free);
      overrides_.push_back({entry.key(), std::move(pattern), read(value)});
    }
  }

  double of(const std::string& module) const {
    const auto match = pcre::own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    for (const auto& [key, pattern, value] : overrides_) {
      const int outcome =
          pcre2_match(pattern.get(), pcre::code_units(module), module.size(), 0, 0, match.get(), limits_.get());
      if (outcome >= 0) return value;
      if (outcome != PCRE2_ERROR_NOMATCH) {
        fail("the adapter's pattern {} cannot be matched against {}: {}", key, module, pcre::describe(outcome));
      }
    }
    return usual_;
  }

 private:
  struct Override {
    std::string key;
    pcre::Owned<pcre2_code> pattern;
    double value;
  };

  double usual_;
  std::vector<Override> overrides_;
  pcre::Owned<pcre2_match_context> limits_ = pcre::own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
};

LoraSettings::LoraSettings(std::string_view text, const std::string& file_name) {
  const JsonFile file(text, file_name);
  const JsonValue root = file.root();
  refuse_other_methods(root);
  const auto in_order = nlohmann::ordered_json::parse(text);
  ranks_ = std::make_unique<Patterns>(root["r"], root["rank_pattern"], in_order,
                                      [](const JsonValue& rank) -> double { return rank.integer(1, kMaxLoraRank); });
  alphas_ = std::make_unique<Patterns>(root["lora_alpha"], root["alpha_pattern"], in_order,
                                       [](const JsonValue& alpha) { return alpha.number(0, kLargestLoraAlpha); });
  rank_stabilized_ = root["use_rslora"] && root["use_rslora"].flag();
  swaps_stacked_experts_ = is_before_peft_0_19(root["peft_version"]);
}

LoraSettings::~LoraSettings() = default;

int LoraSettings::rank_of(const std::string& module) const { return static_cast<int>(ranks_->of(module)); }

float LoraSettings::scale_of(const std::string& module) const {
  const double rank = ranks_->of(module);
  return static_cast<float>(alphas_->of(module) / (rank_stabilized_ ? std::sqrt(rank) : rank));
}

}  // namespace sluice::checkpoint
