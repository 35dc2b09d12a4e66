#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "checkpoint/load/open.h"
#include "cli/plan/forecast.h"

namespace sluice::cli {
namespace {

struct Conversion {
  std::string_view name;    // on the hub
  std::string_view shapes;  // a synthetic model in its format
};

// The published ones that are much smaller than the release, largest first.
constexpr auto kConversions = std::to_array<Conversion>({
    {"BobClawblaw/MiniMax-M3.1-Flash-MLX-mix34", "synthetic:full:mix34"},
    {"BobClawblaw/MiniMax-M3.1-Flash-MLX-mix256k", "synthetic:full:mix256k"},
    {"Mia-AiLab/MiniMax-M3.1-Flash-EXL3-EAQ-v1-3.06-bpw", "synthetic:full:exl3"},
    {"unsloth/MiniMax-M3.1-Flash-GGUF:UD-Q2_K_XL", "synthetic:full:ud-q2_k_xl"},
    {"peasantsmith/MiniMax-M3.1-Flash-Maya-GGUF:Maya-XS", "synthetic:full:maya-xs"},
});
// M3's own checkpoints are far larger than that.
constexpr Conversion kNvfp4Conversion{"nvidia/MiniMax-M3-NVFP4", "synthetic:full:modelopt"};

// A gain that is smaller does not pay for the loss in precision.
constexpr double kLeastGain = 1.15;

bool has_the_releases_sizes(const checkpoint::ModelConfig& config) {
  return std::ssize(config.layers) == checkpoint::kReleaseLayers && config.experts == 128 &&
         config.hidden_width == 6144;
}

bool is_better(const Forecast& other, const Forecast& asked) {
  if (other.refusal) return false;
  return asked.refusal || !other.uses_disk() || other.speed.step_seconds * kLeastGain < asked.speed.step_seconds;
}

// In the most precise cache format, from that which was asked for on, that needs no disk, or else that fits.
std::optional<Forecast> best_format(const Scenario& scenario, ops::Backend& backend, const Forecast& asked) {
  std::optional<Forecast> best;
  for (const ops::CacheFormat format : ops::kCacheFormats) {
    if (format < asked.format) continue;
    try {
      Forecast forecast = make_forecast(scenario, backend, format);
      if (!is_better(forecast, asked)) continue;
      if (!forecast.uses_disk()) return forecast;
      if (!best) best = std::move(forecast);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the back end or the layout of ranks cannot take it
    }
  }
  return best;
}

std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-:@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, is_plain)) return text;
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// With the flags that decide what fits.
std::string command_for(const Scenario& scenario, const Alternative& alternative) {
  const engine::EngineOptions& options = scenario.options;
  std::string command = "sluice serve";
  const auto add = [&](bool given, std::string_view flag, const auto& value) {
    if (given) command += fmt::format(" {} {}", flag, value);
  };
  const auto add_size = [&](std::string_view flag, std::optional<uint64_t> bytes) {
    add(bytes.has_value(), flag, fmt::format("{}M", bytes.value_or(0) / kMiB));
  };
  if (!alternative.model.empty()) command += " " + shell_word(alternative.model);
  add(alternative.forecast.format != ops::CacheFormat::kBf16, "--kv-cache-dtype", name_of(alternative.forecast.format));
  add(options.max_model_len.has_value(), "--max-model-len", options.max_model_len.value_or(0));
  add(options.low_vram != engine::LowVramUse::kAuto, "--low-vram",
      options.low_vram == engine::LowVramUse::kOn ? "on" : "off");
  add(options.device != "auto", "--device", options.device);
  add(options.drafter != "auto" && (!alternative.is_conversion || options.drafter == "none"), "--drafter",
      shell_word(options.drafter));
  add(options.ranks.tensor > 1, "--tensor-parallel-size", options.ranks.tensor);
  add(options.ranks.pipeline > 1, "--pipeline-parallel-size", options.ranks.pipeline);
  add_size("--gpu-memory", options.gpu_memory);
  add_size("--host-memory", options.host_memory);
  if (options.ranks.expert_parallel) command += " --enable-expert-parallel";
  if (!options.vision) command += " --language-model-only";
  return command;
}

}  // namespace

std::vector<Alternative> find_alternatives(const Scenario& scenario, ops::Backend& backend, const Forecast& asked) {
  if (!asked.refusal && !asked.uses_disk()) return {};
  std::vector<Alternative> alternatives;
  if (std::optional<Forecast> same = best_format(scenario, backend, asked)) {
    alternatives.push_back({scenario.model_argument, false, std::move(*same)});
  }
  const checkpoint::ModelConfig& config = scenario.model.checkpoint->config();
  std::vector<Conversion> conversions;
  if (has_the_releases_sizes(config)) {
    if (!config.layers.front().sparse_attention) conversions.push_back(kNvfp4Conversion);
    conversions.insert(conversions.end(), kConversions.begin(), kConversions.end());
  }
  const uint64_t expert_bytes = model::expert_layout(*scenario.model.checkpoint).bytes();
  for (const auto& [name, shapes] : conversions) {
    Scenario other{.model = {checkpoint::open_checkpoint(std::string(shapes))},
                   .host = scenario.host,
                   .ranks_on_host = scenario.ranks_on_host,
                   .options = scenario.options,
                   .workload = scenario.workload};
    if (model::expert_layout(*other.model.checkpoint).bytes() >= expert_bytes) continue;
    other.options.drafter = "none";
    if (std::optional<Forecast> forecast = best_format(other, backend, asked)) {
      alternatives.push_back({std::string(name), true, std::move(*forecast)});
    }
  }
  // Without the disk the most precise is best, and with it the fastest.
  std::ranges::stable_sort(alternatives, {}, [](const Alternative& one) {
    return one.forecast.uses_disk() ? one.forecast.speed.step_seconds : 0;
  });
  return alternatives;
}

std::vector<std::string> describe_alternatives(const Scenario& scenario, std::span<const Alternative> alternatives) {
  if (alternatives.empty()) return {};
  constexpr std::string_view kRow = "  {:<6} {:>8}  {:<9} {:>8}  {}";
  std::vector<std::string> lines{"These would do better on this machine. Each is lossy, and its speed is an estimate:",
                                 fmt::format(kRow, "cache", "window", "experts", "tokens/s", "checkpoint")};
  for (const auto& [model, is_conversion, forecast] : alternatives) {
    lines.push_back(fmt::format(kRow, name_of(forecast.format), forecast.window, placement_name(forecast),
                                decode_rate(forecast), is_conversion ? model + " (lossy weights)" : "the same"));
  }
  lines.push_back("For the first: " + command_for(scenario, alternatives.front()));
  return lines;
}

}  // namespace sluice::cli
