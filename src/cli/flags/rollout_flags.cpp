#include "cli/flags/rollout_flags.h"

#include <cstdlib>

#include "api/rollout/adapter_names.h"
#include "base/fail.h"
#include "checkpoint/config/json.h"
#include "checkpoint/lora/adapter.h"
#include "cli/flags/values.h"

namespace sluice::cli {
namespace {

constexpr const char* kAdminKeyVariable = "SLUICE_ADMIN_KEY";
constexpr int kMostAdapters = 1024;

AdapterSource read_adapter_source(const std::string& text) {
  if (text.starts_with('{')) {
    const checkpoint::JsonFile file(text, "its value");
    return {file.root()["name"].string(), file.root()["path"].string()};
  }
  const size_t sign = text.find('=');
  if (sign == std::string::npos || sign + 1 == text.size()) fail("expected NAME=PATH, not '{}'", text);
  return {text.substr(0, sign), text.substr(sign + 1)};
}

CLI::Option* add_adapters_flag(CLI::App& command, std::vector<AdapterSource>& adapters) {
  const auto read = [&adapters](const std::vector<std::string>& texts) {
    try {
      for (const std::string& text : texts) {
        AdapterSource source = read_adapter_source(text);
        if (const std::string complaint = api::complaint_about_adapter_name(source.name); !complaint.empty()) {
          fail("a name {}", complaint);
        }
        if (std::ranges::count(adapters, source.name, &AdapterSource::name) > 0)
          fail("'{}' names two adapters", source.name);
        adapters.push_back(std::move(source));
      }
    } catch (const Error& error) {
      throw CLI::ValidationError("--lora-modules", error.what());
    }
  };
  return command
      .add_option_function<std::vector<std::string>>(
          "--lora-modules", read, "Adapters to serve, one or more; PATH is a PEFT folder or a hub name")
      ->allow_extra_args(false)
      ->type_name("NAME=PATH");
}

}  // namespace

void add_rollout_flags(CLI::App& command, ServeOptions& options) {
  RolloutOptions& rollout = options.rollout;
  CLI::Option* lora = command.add_flag("--enable-lora", rollout.enable_lora, "Keep room for LoRA adapters");
  add_adapters_flag(command, rollout.adapters)->needs(lora);
  add_count(command, "--max-loras", rollout.max_loras, 1, kMostAdapters,
            "Most adapters that are loaded at once (default: as many as --lora-modules names, or 1)")
      ->needs(lora);
  add_count(command, "--max-cpu-loras", rollout.max_cpu_loras, 1, kMostAdapters, "")->group("");
  add_count(command, "--max-lora-rank", rollout.max_lora_rank, 1, checkpoint::kMaxLoraRank,
            "Their greatest rank (default: that of --lora-modules, and at least 16)")
      ->needs(lora);
  add_count(command, "--max-expert-lora-rank", rollout.max_expert_lora_rank, 0, checkpoint::kMaxLoraRank,
            "The same on routed experts (default: that of --lora-modules, or no room for those)")
      ->needs(lora);

  CLI::Option* admin = command.add_flag("--enable-admin-routes", rollout.admin_routes,
                                        "Serve the routes that load adapters, and those that RL trainers call");
  add_nonempty(command, "--admin-key", "KEY", options.admin_key, "The key that they need (default: $SLUICE_ADMIN_KEY)")
      ->needs(admin);
  command.add_option("--lora-root", rollout.lora_root, "The only folder under which they may read adapters")
      ->check(CLI::Validator(CLI::ExistingDirectory).description(""))
      ->type_name("DIR")
      ->needs(lora)
      ->needs(admin);
  add_choice(command, "--logprobs-mode", rollout.processed_logprobs,
             {{"raw_logprobs", false}, {"processed_logprobs", true}},
             "raw_logprobs (the default), or processed_logprobs: after penalties, temperature and filters")
      ->type_name("MODE");
  command
      .add_flag("--return-sampling-mask", rollout.sampling_masks, "Give trainers the tokens that each was drawn from")
      ->needs(admin);
  command.add_flag("--enable-return-routed-experts", rollout.routed_experts,
                   "Give each completion the experts of its tokens, for a trainer to replay");
}

std::optional<server::AdminKey> admin_key_of(const ServeOptions& options) {
  if (!options.rollout.admin_routes) return std::nullopt;
  const char* variable = std::getenv(kAdminKeyVariable);
  if (!options.admin_key && variable == nullptr)
    fail("--enable-admin-routes needs a key: set {} or --admin-key", kAdminKeyVariable);
  return options.admin_key ? server::AdminKey(*options.admin_key, "--admin-key")
                           : server::AdminKey(variable, kAdminKeyVariable);
}

}  // namespace sluice::cli
