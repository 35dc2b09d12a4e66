#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <set>

#include "base/fail.h"
#include "cli/commands/commands.h"
#include "cli/flags/serve_flags.h"
#include "cli/flags/values.h"
#include "cli/model/hub_model.h"
#include "cli/plan/forecast.h"
#include "cli/terminal/terminal.h"
#include "platform/events.h"

namespace sluice::cli {
namespace {

struct PlanOptions : ServeOptions {
  MachineDescription description;        // with no GPU's name, the plan is for this machine
  bench::Ceilings gigabytes_per_second;  // those that the user gave
  std::optional<int> hosts;
  Workload workload;
  bool json = false;
};

void apply_given_rates(const bench::Ceilings& gigabytes_per_second, bench::Ceilings& ceilings) {
  for (const auto rate : {&bench::Ceilings::gpu_read, &bench::Ceilings::link, &bench::Ceilings::host_read}) {
    if (gigabytes_per_second.*rate > 0) ceilings.*rate = gigabytes_per_second.*rate * 1e9;
  }
}

// Of a name on the hub, no weights are fetched.
checkpoint::Outline outline_of(const ModelOptions& options) {
  if (!options.model) return checkpoint::open_outline(find_pocket_model(), options.overrides);
  return checkpoint::open_outline(find_model_files(*options.model, {"config.json", "dspark/config.json"}),
                                  options.overrides);
}

int ranks_on_each_host(const PlanOptions& asked, const engine::Machine& machine) {
  const int ranks = asked.engine.ranks.ranks();
  const int hosts = asked.hosts.value_or(machine.gpu_memory.unified ? ranks : 1);
  if (hosts > ranks) {
    throw CLI::ValidationError("--hosts", fmt::format("{} hosts need as many ranks, and there are {}: see "
                                                      "--tensor-parallel-size and --pipeline-parallel-size",
                                                      hosts, ranks));
  }
  if (machine.gpu_memory.unified && hosts < ranks) {
    throw CLI::ValidationError("--hosts", "a host with unified memory has one GPU, and so one rank");
  }
  return ceil_div(ranks, hosts);
}

void run_plan(const PlanOptions& asked) {
  platform::catch_stop_signals();
  Scenario scenario{.model_argument = asked.model.value_or(""),
                    .model = outline_of(asked),
                    .described = !asked.description.gpu.empty(),
                    .options = asked.engine,
                    .workload = asked.workload};
  engine::EngineOptions& options = scenario.options;
  options.vision = asked.takes_media();
  plan_rollouts(asked.rollout, *scenario.model.checkpoint, options.ranks).apply_to(options);
  options.drafter = find_model_files(options.drafter, {"config.json"});

  // A described GPU has no back end here, so the CPU's stands in to say how much scratch the operations take.
  const std::unique_ptr<ops::Backend> backend =
      scenario.described ? ops::open_cpu_backend(1) : engine::open_backend(options);
  if (scenario.described) {
    MachineDescription description = asked.description;
    if (options.device == "cpu") description.gpu = "none";
    scenario.host = described_machine(description);
  } else {
    scenario.host = {engine::machine_with(backend->device()), bench::measure_ceilings(options, *backend)};
  }
  apply_given_rates(asked.gigabytes_per_second, scenario.host.ceilings);
  scenario.ranks_on_host = ranks_on_each_host(asked, scenario.host.machine);

  std::vector<Forecast> forecasts;
  for (const ops::CacheFormat format : ops::kCacheFormats) {
    platform::throw_if_stopped();
    forecasts.push_back(make_forecast(scenario, *backend, format));
  }
  const Forecast& chosen = *std::ranges::find(forecasts, options.cache_format, &Forecast::format);
  (asked.json ? print_plan_as_json : print_plan)(scenario, forecasts, find_alternatives(scenario, *backend, chosen));
  flush_results();
  if (chosen.refusal) throw Error(*chosen.refusal);
}

void add_machine_flags(CLI::App& command, PlanOptions& options) {
  const std::vector<std::string> names = known_gpu_names();
  CLI::Option* gpu = command
                         .add_option("--gpu", options.description.gpu,
                                     fmt::format("Plan for another machine, with this GPU: {}", fmt::join(names, ", ")))
                         ->transform([names](const std::string& written) {
                           const std::optional<std::string> name = find_known_gpu(written);
                           if (!name)
                             throw CLI::ValidationError(fmt::format("'{}' is none of {}; take the nearest, with --vram",
                                                                    written, fmt::join(names, ", ")));
                           return *name;
                         })
                         ->type_name("NAME");
  add_size(command, "--ram", options.description.ram, "That machine's host memory (default: 128G)")->needs(gpu);
  add_size(command, "--vram", options.description.vram,
           "That GPU's memory, or its limit in unified memory (default: as it is sold)")
      ->needs(gpu);
  add_count(command, "--hosts", options.hosts, 1, checkpoint::kMaxRanks,
            "How many such machines the ranks are spread over (default: 1, or one for each with unified memory)");
  const auto add_rate = [&](const std::string& flag, double& rate, const std::string& help) {
    command.add_option(flag, rate, help)->check(positive_number(1e6))->type_name("GB/S");
  };
  bench::Ceilings& rates = options.gigabytes_per_second;
  add_rate("--gpu-bandwidth", rates.gpu_read, "For the estimate: how fast the GPU reads its memory,");
  add_rate("--link-bandwidth", rates.link, "how fast it copies from the host's,");
  add_rate("--host-bandwidth", rates.host_read, "and how fast the CPU reads that (default: measured, or usual)");
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto options = std::make_shared<PlanOptions>();
  CLI::App& command = *app.add_subcommand("plan", "Show what would go where, the window, and an estimate of the speed");
  add_serve_flags(command, *options);
  const std::set<std::string> shown = {"--help",
                                       "--kv-cache-dtype",
                                       "--max-model-len",
                                       "--drafter",
                                       "--tensor-parallel-size",
                                       "--enable-expert-parallel",
                                       "--pipeline-parallel-size"};
  for (CLI::Option* flag : command.get_options()) {  // serve's help has the rest
    if (flag->nonpositional() && !shown.contains(flag->get_name())) flag->group("");
  }
  command.get_option("MODEL")->description("As for serve, whose flags apply too. A config.json alone will do");
  add_machine_flags(command, *options);
  const auto add_tokens = [&](const std::string& flag, int& tokens, const std::string& help) {
    add_count(command, flag, tokens, 1, checkpoint::kMaxPositions, fmt::format("{} (default: {})", help, tokens))
        ->transform(with_thousands_written_out);
  };
  add_tokens("--context-tokens", options->workload.context_tokens, "Tokens before the estimated reply");
  add_tokens("--prompt-tokens", options->workload.prompt_tokens, "The length of the estimated prompt");
  command.add_flag("--json", options->json, "Print the plans as JSON");
  command.callback([options] { run_plan(*options); });
}

}  // namespace sluice::cli
