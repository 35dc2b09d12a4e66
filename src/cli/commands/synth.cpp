#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "base/input_file.h"
#include "base/log.h"
#include "checkpoint/synthetic/synthetic.h"
#include "cli/commands/commands.h"
#include "cli/flags/values.h"
#include "cli/terminal/progress_bar.h"
#include "platform/events.h"

namespace sluice::cli {
namespace {

struct SynthArguments {
  std::string folder;
  checkpoint::SyntheticSpec spec;
  uint64_t shard_bytes = checkpoint::kDefaultShardBytes;
};

void add_file(CLI::App& command, const std::string& flag, std::optional<checkpoint::GivenFile>& target,
              const std::string& help) {
  const auto read = [&target](const std::string& path) { target = checkpoint::GivenFile{path, read_text_file(path)}; };
  command.add_option_function<std::string>(flag, read, help)->type_name("FILE");
}

// The flags that --config replaces.
std::vector<CLI::Option*> add_shape_flags(CLI::App& command, checkpoint::SyntheticSpec& spec) {
  const auto count = [&](const std::string& flag, int& target, int least, int most, const std::string& help) {
    return add_count(command, flag, target, least, most, fmt::format("{} (default: {})", help, target));
  };
  const auto width = [&](const std::string& flag, int& target, const std::string& help) {
    return count(flag, target, kWidthMultiple, checkpoint::kMaxWidth,
                 fmt::format("{}, a multiple of {}", help, kWidthMultiple))
        ->check([](const std::string& text) {
          return std::stoi(text) % kWidthMultiple == 0
                     ? std::string()
                     : fmt::format("expected a multiple of {}, not {}", kWidthMultiple, text);
        });
  };
  return {
      count("--layers", spec.layers, 1, checkpoint::kMaxLayers, "Layers"),
      count("--dense-layers", spec.dense_layers, 0, checkpoint::kMaxLayers, "How many of them have no experts"),
      width("--hidden", spec.hidden_width, "Hidden width"),
      count("--kv-heads", spec.kv_heads, 1, checkpoint::kMaxKvHeads, "KV heads, each with 16 query heads"),
      count("--experts", spec.experts, 1, kMaxExperts, "Routed experts in a layer"),
      width("--expert-width", spec.expert_width, "An expert's width"),
      count("--vocabulary", spec.vocabulary, 1, checkpoint::kMaxVocabulary, "Rows of the head; follows --tokenizer"),
      add_choice(command, "--variant", spec.variant,
                 {{"m3.1", checkpoint::ModelVariant::kM31}, {"m3", checkpoint::ModelVariant::kM3}},
                 "m3.1 (the default), or m3, whose dense layers have full attention"),
  };
}

void run_synth(SynthArguments arguments, bool vocabulary_given) {
  constexpr int kDenseToExpertWidth = 4;  // as in the release
  checkpoint::SyntheticSpec& spec = arguments.spec;
  spec.experts_per_token = std::min(spec.experts_per_token, spec.experts);
  spec.dense_width = std::min(kDenseToExpertWidth * spec.expert_width, checkpoint::kMaxWidth);
  if (spec.tokenizer && !vocabulary_given) spec.vocabulary = 0;

  platform::catch_stop_signals();
  ProgressBar bar("writing random weights");
  checkpoint::write_synthetic_checkpoint(spec, arguments.folder, arguments.shard_bytes, bar.callback());
  log_info(fmt::format("wrote {}", arguments.folder));
}

}  // namespace

void add_synth_command(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("synth", "Write a checkpoint of random weights in a published layout");
  const auto arguments = std::make_shared<SynthArguments>();
  checkpoint::SyntheticSpec& spec = arguments->spec;

  command.add_option("DIR", arguments->folder, "A new or empty folder")->required()->type_name("");
  const std::vector<CLI::Option*> shape_flags = add_shape_flags(command, spec);
  add_choice(
      command, "--format", spec.format, checkpoint::all_formats(),
      "release (the default), mxfp8, bf16, modelopt, mxfp4, fp8, mix34, mix256k or exl3; or as GGUF, ud-q8_k_xl, "
      "ud-q4_k_xl, ud-q2_k_xl, ud-iq2_xxs, ud-iq1_m, maya-s or maya-xs");
  add_count(command, "--seed", spec.seed, 0, std::numeric_limits<int>::max(),
            "The same seed gives the same bytes (default: 0)");
  add_size(command, "--shard-size", arguments->shard_bytes, "Such as 500MB or 2GiB (default: 5GB)");
  const auto set_drafters = [&spec](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      spec.drafters.insert(name == "dspark" ? checkpoint::DrafterKind::kDspark : checkpoint::DrafterKind::kDflash2);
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
    if (command.count("--expert-width") == 0)
      arguments->spec.expert_width = checkpoint::least_expert_width(arguments->spec.format);
    run_synth(*arguments, command.count("--vocabulary") > 0);
  });
}

}  // namespace sluice::cli
