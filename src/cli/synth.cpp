#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/log.h"
#include "base/units.h"
#include "checkpoint/file.h"
#include "checkpoint/synthetic.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/progress_bar.h"
#include "cli/stop_signal.h"

namespace sluice {
namespace {

struct SynthArguments {
  std::string folder;
  SyntheticSpec spec;
  uint64_t shard_bytes = kDefaultShardBytes;
};

// CLI11's own reader of sizes refuses "1.5GB" and wraps "-5GB" round.
uint64_t parse_shard_size(const std::string& text) {
  static const std::map<std::string, double> kUnits{
      {"", 1},     {"b", 1},      {"k", 1e3}, {"kb", 1e3}, {"kib", 1024}, {"m", 1e6},
      {"mb", 1e6}, {"mib", kMiB}, {"g", 1e9}, {"gb", 1e9}, {"gib", kGiB},
  };
  constexpr double kLargest = 1024 * kGiB;
  double amount = 0;
  std::string suffix = std::from_chars(text.data(), text.data() + text.size(), amount).ptr;
  std::erase(suffix, ' ');
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const double bytes = kUnits.contains(suffix) ? amount * kUnits.at(suffix) : 0;
  if (bytes >= 1 && bytes <= kLargest) return static_cast<uint64_t>(bytes);
  throw CLI::ValidationError("--shard-size",
                             fmt::format("expected a size up to 1024GiB, such as 500MB or 1.5GiB, not '{}'", text));
}

template <typename Value>
CLI::Option* add_choice(CLI::App& command, const std::string& flag, Value& target,
                        const std::map<std::string, Value>& choices, const std::string& help) {
  const auto choose = [flag, choices, &target](const std::string& name) {
    if (!choices.contains(name)) {
      std::vector<std::string> names;
      names.reserve(choices.size());
      for (const auto& choice : choices) names.push_back(choice.first);
      throw CLI::ValidationError(flag, fmt::format("expected {}, not '{}'", fmt::join(names, " or "), name));
    }
    target = choices.at(name);
  };
  return command.add_option_function<std::string>(flag, choose, help)->type_name("NAME");
}

void add_file(CLI::App& command, const std::string& flag, std::optional<GivenFile>& target, const std::string& help) {
  const auto read = [&target](const std::string& path) { target = GivenFile{path, read_text_file(path)}; };
  command.add_option_function<std::string>(flag, read, help)->type_name("FILE");
}

// The flags that --config replaces.
std::vector<CLI::Option*> add_shape_flags(CLI::App& command, SyntheticSpec& spec) {
  const auto count = [&](const std::string& flag, int& target, int least, int most, const std::string& help) {
    return command.add_option(flag, target, fmt::format("{} (default: {})", help, target))
        ->transform(whole_number(least, most))
        ->type_name("N");
  };
  const auto width = [&](const std::string& flag, int& target, const std::string& help) {
    return count(flag, target, kWidthMultiple, kMaxWidth, fmt::format("{}, a multiple of {}", help, kWidthMultiple))
        ->check([](const std::string& text) {
          return std::stoi(text) % kWidthMultiple == 0
                     ? std::string()
                     : fmt::format("expected a multiple of {}, not {}", kWidthMultiple, text);
        });
  };
  return {
      count("--layers", spec.layers, 1, kMaxLayers, "Layers"),
      count("--dense-layers", spec.dense_layers, 0, kMaxLayers, "How many of them have no experts"),
      width("--hidden", spec.hidden_width, "Hidden width"),
      count("--kv-heads", spec.kv_heads, 1, kMaxKvHeads, "KV heads, each with 16 query heads"),
      count("--experts", spec.experts, 1, kMaxExperts, "Routed experts in a layer"),
      width("--expert-width", spec.expert_width, "An expert's width"),
      count("--vocabulary", spec.vocabulary, 1, kMaxVocabulary, "Rows of the head; follows --tokenizer"),
      add_choice(command, "--variant", spec.variant, {{"m3.1", ModelVariant::kM31}, {"m3", ModelVariant::kM3}},
                 "m3.1 (the default), or m3, whose dense layers have full attention"),
  };
}

void run_synth(SynthArguments arguments, bool vocabulary_given) {
  constexpr int kDenseToExpertWidth = 4;  // as in the release
  SyntheticSpec& spec = arguments.spec;
  spec.experts_per_token = std::min(spec.experts_per_token, spec.experts);
  spec.dense_width = std::min(kDenseToExpertWidth * spec.expert_width, kMaxWidth);
  if (spec.tokenizer && !vocabulary_given) spec.vocabulary = 0;

  catch_stop_signals();
  ProgressBar bar("writing random weights");
  write_synthetic_checkpoint(spec, arguments.folder, arguments.shard_bytes, bar.callback());
  log_info(fmt::format("wrote {}", arguments.folder));
}

}  // namespace

void add_synth_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("synth", "Write a checkpoint of random weights in a published layout");
  const auto arguments = std::make_shared<SynthArguments>();
  SyntheticSpec& spec = arguments->spec;

  command.add_option("DIR", arguments->folder, "A new or empty folder")->required()->type_name("");
  const std::vector<CLI::Option*> shape_flags = add_shape_flags(command, spec);
  add_choice(command, "--format", spec.format, checkpoint_formats(),
             "release (the default), mxfp8, bf16, modelopt, mxfp4, fp8, mix34, mix256k or exl3");
  command.add_option("--seed", spec.seed, "The same seed gives the same bytes (default: 0)")
      ->transform(whole_number(0, std::numeric_limits<int>::max()))
      ->type_name("N");
  const auto set_shard_size = [arguments](const std::string& text) { arguments->shard_bytes = parse_shard_size(text); };
  command.add_option_function<std::string>("--shard-size", set_shard_size, "Such as 500MB or 2GiB (default: 5GB)")
      ->type_name("SIZE");
  const auto set_drafters = [&spec](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      spec.drafters.insert(name == "dspark" ? DrafterKind::kDspark : DrafterKind::kDflash2);
    }
  };
  command
      .add_option_function<std::vector<std::string>>("--drafters", set_drafters,
                                                     "Also write these, into folders of their names: dspark,dflash2")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember({"dspark", "dflash2"}))
      ->type_name("NAME");
  add_file(command, "--config", spec.config, "Copy this config.json, and take the shapes from it");
  add_file(command, "--tokenizer", spec.tokenizer, "Copy this tokenizer.json");
  add_file(command, "--chat-template", spec.chat_template, "Copy this chat template");

  command.callback([arguments, shape_flags, &command] {
    for (const CLI::Option* flag : shape_flags) {
      if (arguments->spec.config && flag->count() > 0) {
        throw CLI::ValidationError(flag->get_name(), "cannot be used with --config, which gives the shapes");
      }
    }
    run_synth(*arguments, command.count("--vocabulary") > 0);
  });
}

}  // namespace sluice
