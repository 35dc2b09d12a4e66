#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/fail.h"
#include "base/log.h"
#include "bench/disk_rate.h"
#include "bench/limits.h"
#include "bench/report.h"
#include "checkpoint/load/open.h"
#include "cli/commands/commands.h"
#include "cli/flags/engine_flags.h"
#include "cli/flags/values.h"
#include "cli/model/adapters.h"
#include "cli/model/hub_model.h"
#include "cli/terminal/progress_bar.h"
#include "cli/terminal/terminal.h"
#include "engine/rollout/control.h"
#include "platform/events.h"
#include "platform/machine.h"

namespace sluice::cli {
namespace {

constexpr int kKernelLoadingTokens = 512;

struct BenchOptions {
  std::string model = "synthetic:slice";
  std::vector<std::string> tests{"prefill", "decode", "turn"};
  std::vector<int> prompt_tokens{8192};
  std::vector<int> context_tokens{4096};
  int new_tokens = 512;
  std::vector<int> turn_tokens{256};
  std::vector<int> streams{1};
  std::vector<int> image_tokens{576, 5184};
  std::optional<int> history_tokens;
  std::vector<int> agents{1, 4};
  bench::AgentWork agent_work;
  int repeats = 3;
  bool json = false;
  std::optional<std::string> lora;
  engine::EngineOptions engine{.drafter = "none"};

  bool has(const std::string& test) const { return std::ranges::find(tests, test) != tests.end(); }
  int stream_tokens() const { return std::ranges::max(context_tokens) + bench::kWarmUpTokens + new_tokens; }
  int main_agent_tokens() const { return history_tokens.value_or(100'000); }
  bench::AgentWork work(int agent_count) const {
    return {agent_count, history_tokens.value_or(agent_work.history_tokens), turn_tokens.front(),
            agent_work.reply_tokens, agent_work.turns};
  }
  int window() const {
    return std::max({has("prefill") || has("beside") ? std::ranges::max(prompt_tokens) + 1 : 0,
                     has("decode") || has("beside") ? stream_tokens() : 0,
                     has("turn") ? std::ranges::max(context_tokens) + std::ranges::max(turn_tokens) + 1 : 0,
                     has("vision") ? std::ranges::max(image_tokens) + 1 : 0,
                     has("agents") ? bench::BenchRuns::agent_window(main_agent_tokens()) : 0,
                     has("conversations") ? work(1).window() : 0});
  }
};

class Bench {
 public:
  Bench(const BenchOptions& options, const checkpoint::Checkpoint& checkpoint, bench::BenchRuns& runs,
        const bench::BenchLimits& limits, bench::BenchReport& report)
      : options_(options), checkpoint_(checkpoint), runs_(runs), limits_(limits), report_(report) {}

  void run(const std::string& test) {
    if (test == "agents") {
      log_info("replaying agents");
      report_.agent_turns = runs_.agents(options_.main_agent_tokens());
    }
    for (const int tokens : test == "vision" ? options_.image_tokens : std::vector<int>()) vision(tokens);
    for (const int agents : test == "conversations" ? options_.agents : std::vector<int>())
      conversations(options_.work(agents));
    for (const int prompt : options_.prompt_tokens) {
      if (test == "prefill") prefill(prompt);
      if (test == "beside") beside(prompt);
    }
    for (const int context : options_.context_tokens) {
      for (const int streams : test == "decode" ? options_.streams : std::vector<int>()) decode(streams, context);
      for (const int added : test == "turn" ? options_.turn_tokens : std::vector<int>()) turn(context, added);
    }
  }

 private:
  // `run` sets the timing.
  bench::BenchResult& repeat(const bench::BenchResult& blank, const std::function<void(bench::BenchResult&)>& run) {
    log_info(fmt::format("timing {}: {} at once, {} tokens and {} new", blank.test, blank.streams, blank.prompt_tokens,
                         blank.new_tokens));
    std::vector<bench::BenchResult> results(options_.repeats, blank);
    std::ranges::for_each(results, run);
    std::ranges::sort(results, {}, [](const bench::BenchResult& result) { return result.timing.rate(); });
    bench::BenchResult& middle = report_.results.emplace_back(results[results.size() / 2]);
    for (const bench::BenchResult& result : results) middle.rates.push_back(result.timing.rate());
    log_info(fmt::format("{:.1f} tokens/s; {}", middle.median(), bench::summary_of(middle)));
    return middle;
  }

  void prefill(int prompt) {
    bench::BenchResult& result =
        repeat({"prefill", 1, prompt, 1}, [&](bench::BenchResult& run) { run.timing = runs_.prefill(prompt); });
    result.least_seconds = limits_.prefill_seconds(result.timing, prompt);
  }

  void turn(int context, int added) {
    bench::BenchResult& result =
        repeat({"turn", 1, context, added}, [&](bench::BenchResult& run) { run.timing = runs_.turn(context, added); });
    result.least_seconds = limits_.prefill_seconds(result.timing, context + added);
  }

  void decode(int streams, int context) {
    const uint64_t routings = runs_.routings();
    double plain_rate = 0;
    for (const bench::DraftMode& mode :
         report_.drafter.empty() ? std::vector<bench::DraftMode>(1) : bench::draft_modes(report_.random_weights)) {
      runs_.set_routings(routings);
      bench::BenchResult& result =
          repeat({"decode", streams, context, options_.new_tokens}, [&](bench::BenchResult& run) {
            run.timing = runs_.decode(streams, context, options_.new_tokens, mode);
            run.mode = mode;
            run.times_plain = mode.drafts ? run.timing.rate() / plain_rate : 1;
          });
      if (mode.drafts) continue;
      plain_rate = result.median();
      result.least_seconds = limits_.decode_seconds(result.timing, streams, context);
    }
  }

  void vision(int tokens) {
    uint64_t seed = uint64_t{report_.results.size()} << 32;  // no run may find another's image encoded
    bench::time_image(runs_, checkpoint_, 1, seed);          // loads the kernels
    bench::BenchResult& result = repeat({"vision", 1, tokens, 1}, [&](bench::BenchResult& run) {
      run.vision = bench::time_image(runs_, checkpoint_, tokens, ++seed);
      run.timing = run.vision->encoding;
    });
    if (result.vision && report_.ceilings.gpu_flops > 0)
      result.least_seconds = result.vision->flops / report_.ceilings.gpu_flops;
  }

  void conversations(const bench::AgentWork& work) {
    repeat({"conversations", work.agents, work.history_tokens, work.new_tokens}, [&](bench::BenchResult& run) {
      run.turns = runs_.conversations(work);
      run.timing = run.turns->whole;
    });
  }

  void beside(int prompt) {
    repeat({"beside", 2, prompt, 1}, [&](bench::BenchResult& run) {
      run.shared = runs_.prefill_beside_stream(prompt, options_.context_tokens.front(), options_.new_tokens);
      run.timing = run.shared->prompt;
    });
  }

  const BenchOptions& options_;
  const checkpoint::Checkpoint& checkpoint_;
  bench::BenchRuns& runs_;
  const bench::BenchLimits& limits_;
  bench::BenchReport& report_;
};

// Runs the tests again with the adapter, and on the same routing.
void compare_adapter(const BenchOptions& options, const std::string& source, engine::Control& control,
                     bench::BenchRuns& runs, bench::BenchReport& report, const std::function<void()>& run_tests) {
  const Stopwatch watch;
  runs.use_adapter(control.load_adapter(source));
  log_info(fmt::format("adapter {}: loaded in {:.2f} s", options.lora.value_or(""), watch.seconds()));
  const size_t plain = report.results.size();
  runs.set_routings(0);
  run_tests();
  for (size_t index = 0; index < plain; ++index) {
    report.results[plain + index].share_of_base =
        report.results[plain + index].median() / report.results[index].median();
  }
}

void bench(BenchOptions options) {
  platform::catch_stop_signals();
  const int most_streams =
      std::max(options.has("decode") ? std::ranges::max(options.streams) : 1, options.has("beside") ? 2 : 1);
  if (most_streams > options.engine.max_num_seqs) {
    throw CLI::ValidationError(fmt::format("{0} streams need --max-num-seqs {0} or more", most_streams));
  }
  const auto require_window = [longest = options.window()](int window) {
    if (longest > window) fail("the benchmark needs a window of {} tokens, and the window is {}", longest, window);
  };
  const std::string folder = find_model(options.model);
  const std::unique_ptr<checkpoint::Checkpoint> checkpoint = checkpoint::open_checkpoint(folder);
  const auto simulation = checkpoint->has_random_weights() ? std::make_unique<bench::Simulation>(*checkpoint) : nullptr;
  if (simulation) {
    options.engine.routing = &simulation->routing();
    options.engine.verifier = simulation.get();
    // Pages and heat that come of synthetic routing would be wrong for a server.
    if (options.engine.cache_dir) *options.engine.cache_dir += "/bench";
  }
  if (engine::is_worker_rank(options.engine)) return engine::run_worker_rank(folder, {}, options.engine);
  require_window(options.engine.max_model_len.value_or(checkpoint->config().max_positions));  // before the long load
  if (options.has("vision")) bench::require_image_of(*checkpoint, std::ranges::max(options.image_tokens));
  options.engine.drafter = find_drafter(options.engine.drafter);
  RolloutOptions adapters{.enable_lora = options.lora.has_value()};
  if (options.lora) adapters.adapters.push_back({.path = *options.lora});
  const RolloutPlan rollouts = plan_rollouts(adapters, *checkpoint, options.engine.ranks);
  rollouts.apply_to(options.engine);
  const bench::Ceilings ceilings = bench::measure_ceilings(options.engine);

  ProgressBar bar("loading weights");
  const std::unique_ptr<engine::Generator> generator =
      engine::start_engine(*checkpoint, options.engine, bar.callback());
  require_window(generator->window());
  // A stream left waiting would start only when another had filled the whole window.
  const auto require_room = [&](int count, int tokens, std::string_view flags) {
    if (const int room = generator->concurrency(tokens); count > room) {
      fail("the cache holds {} streams of {} tokens, not {}; lower {}", room, tokens, count, flags);
    }
  };
  if (options.has("decode")) require_room(most_streams, options.stream_tokens(), "--streams or --context-tokens");
  // Agents that evicted each other's histories would time those being computed again.
  if (options.has("conversations")) {
    require_room(std::ranges::max(options.agents), options.work(1).window(),
                 "--agents or --history-tokens, or use --kv-cache-dtype fp8");
  }

  bench::BenchReport report{checkpoint->name(), generator->device(), checkpoint->has_random_weights(),
                            std::string(name_of(options.engine.cache_format)), ceilings};
  report.drafter = generator->drafter();
  bench::BenchRuns runs(*generator, *checkpoint, simulation.get(),
                        options.engine.threads.value_or(platform::usable_cores()));
  const bench::BenchLimits limits(*checkpoint, options.engine.cache_format, ceilings);
  const auto run_tests = [&] {
    runs.prefill(std::min(options.window() - 1, kKernelLoadingTokens));
    for (const std::string& test : options.tests) Bench(options, *checkpoint, runs, limits, report).run(test);
  };
  run_tests();
  if (options.lora)
    compare_adapter(options, rollouts.adapters.front().folder, *generator->control(), runs, report, run_tests);
  bench::add_disk_rates(*checkpoint, report);
  (options.json ? bench::print_json : bench::print_table)(report);
  flush_results();
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto options = std::make_shared<BenchOptions>();
  CLI::App& command = *app.add_subcommand("bench", "Measure speed, beside the machine's limits");
  const auto as_list = [](CLI::Option* option) { option->delimiter(',')->allow_extra_args(false); };
  command.add_option("MODEL", options->model, "As for serve (default: synthetic:slice)")->type_name("");
  as_list(command.add_option("--tests", options->tests, "A list (default: prefill,decode,turn)")
              ->check(CLI::IsMember({"prefill", "decode", "turn", "beside", "conversations", "agents", "vision"}))
              ->type_name("TEST"));
  as_list(add_count(command, "--prompt-tokens", options->prompt_tokens, 1, checkpoint::kMaxPositions,
                    "Lengths of the timed prompts (default: 8192)"));
  as_list(add_count(command, "--context-tokens", options->context_tokens, 1, checkpoint::kMaxPositions,
                    "Tokens before a reply or a turn; a list (default: 4096)"));
  add_count(command, "--new-tokens", options->new_tokens, 1, checkpoint::kMaxPositions,
            "Timed reply tokens in each stream (default: 512)");
  as_list(add_count(command, "--turn-tokens", options->turn_tokens, 1, checkpoint::kMaxPositions,
                    "New tokens in a turn; a list (default: 256)"));
  as_list(add_count(command, "--streams", options->streams, 1, engine::kMaxSequences,
                    "Replies at once; a list, such as 1,8,32 (default: 1)"));
  as_list(add_count(command, "--image-tokens", options->image_tokens, 1, checkpoint::kMaxPositions,
                    "Sizes of the timed images; a list (default: 576,5184)"));
  add_count(command, "--history-tokens", options->history_tokens, 1, checkpoint::kMaxPositions,
            "An agent's first prompt (default: 100000 for agents, 32768 for conversations)");
  as_list(add_count(command, "--agents", options->agents, 1, engine::kMaxSequences,
                    "Conversations at once; a list (default: 1,4)"));
  add_count(command, "--reply-tokens", options->agent_work.reply_tokens, 2, 65536,
            "Each reply of a conversation (default: 100)");
  add_count(command, "--turns", options->agent_work.turns, 1, 1000, "Timed turns of each conversation (default: 4)");
  add_count(command, "--repeats", options->repeats, 1, 1000, "Runs of each test, whose median is given (default: 3)");
  add_count(command, "--gpu-experts", options->engine.gpu_expert_percent, 1, 100,
            "Keep this percentage of the experts on the GPU, and only the rest in host memory");
  add_count(command, "--lanes", options->engine.lanes, 1, device::kMostLanes,
            "Split an offloaded step into at most this many lanes (default: as pays)");
  add_nonempty(command, "--lora", "PATH", options->lora,
               "Run each test again with this adapter: a folder, a hub name or synthetic:RANK");
  command.add_flag("--json", options->json, "Print the results as JSON");
  add_engine_flags(command, options->engine);
  command.callback([options] { bench(*options); });
}

}  // namespace sluice::cli
