#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <vector>

#include "base/fail.h"
#include "base/log.h"
#include "cli/bench_runs.h"
#include "cli/commands.h"
#include "cli/engine_flags.h"
#include "cli/progress_bar.h"
#include "cli/stop_signal.h"

namespace sluice {
namespace {

constexpr int kMostTokens = 1 << 24;

struct BenchOptions {
  std::string model = "synthetic:slice";
  int prompt_tokens = 8192;
  int context_tokens = 4096;
  int new_tokens = 512;
  std::vector<int> streams{1};
  int repeats = 3;
  bool json = false;
  EngineOptions engine;
};

struct Result {
  std::string test;
  int streams;
  int prompt_tokens;
  int new_tokens;
  std::vector<double> rates;  // ascending

  double median() const { return (rates[(rates.size() - 1) / 2] + rates[rates.size() / 2]) / 2; }
};

std::vector<Result> measure(Generator& generator, const GenerationDefaults& defaults, const BenchOptions& options) {
  const auto repeated = [&](const std::function<double(const SamplingParams&)>& run) {
    std::vector<double> rates(options.repeats);
    uint64_t seed = 0;
    for (double& rate : rates) {
      rate = run({defaults.temperature, defaults.top_k, defaults.top_p, defaults.min_p, seed += kMaxSequences});
    }
    std::ranges::sort(rates);
    return rates;
  };
  std::vector<Result> results;
  log_info("timing prefill");
  time_prefill(generator, {}, std::min(options.prompt_tokens, 4096));  // loads the kernels
  results.push_back({"prefill", 1, options.prompt_tokens, 1, repeated([&](const SamplingParams& sampling) {
                       return time_prefill(generator, sampling, options.prompt_tokens);
                     })});
  for (const int streams : options.streams) {
    log_info(fmt::format("timing decode, {} at once", streams));
    results.push_back(
        {"decode", streams, options.context_tokens, options.new_tokens, repeated([&](const SamplingParams& sampling) {
           return time_decode(generator, sampling, {streams, options.context_tokens, options.new_tokens});
         })});
  }
  return results;
}

void print_table(const Checkpoint& checkpoint, const std::string& device, const std::vector<Result>& results) {
  fmt::print("{} on {}, {}bf16 cache\n", checkpoint.name(), device,
             checkpoint.has_random_weights() ? "random weights routed by their own router, " : "");
  fmt::print("{:<8} {:>7} {:>7} {:>6} {:>10}  {}\n", "test", "streams", "prompt", "new", "tokens/s", "range");
  for (const Result& result : results) {
    fmt::print("{:<8} {:>7} {:>7} {:>6} {:>10.1f}  {:.1f} to {:.1f}\n", result.test, result.streams,
               result.prompt_tokens, result.new_tokens, result.median(), result.rates.front(), result.rates.back());
  }
}

void print_json(const Checkpoint& checkpoint, const std::string& device, const std::vector<Result>& results) {
  nlohmann::ordered_json report{{"model", checkpoint.name()},
                                {"device", device},
                                {"random_weights", checkpoint.has_random_weights()},
                                {"routing", "model"},
                                {"kv_cache_dtype", "bf16"}};
  for (const Result& result : results) {
    report["results"].push_back({{"test", result.test},
                                 {"streams", result.streams},
                                 {"prompt_tokens", result.prompt_tokens},
                                 {"new_tokens", result.new_tokens},
                                 {"tokens_per_second", result.median()},
                                 {"runs", result.rates}});
  }
  fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
}

void bench(BenchOptions options) {
  catch_stop_signals();
  const int most_streams = std::ranges::max(options.streams);
  if (most_streams > options.engine.max_num_seqs) {
    throw CLI::ValidationError(fmt::format("--streams {0} needs --max-num-seqs {0} or more", most_streams));
  }
  const int stream_tokens = options.context_tokens + kWarmUpTokens + options.new_tokens;
  const auto require_window = [longest = std::max(options.prompt_tokens + 1, stream_tokens)](int window) {
    if (longest > window) fail("the benchmark needs a window of {} tokens, and the window is {}", longest, window);
  };
  const std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(options.model);
  require_window(options.engine.max_model_len.value_or(checkpoint->config().max_positions));  // before the long load
  ProgressBar bar("loading weights");
  const std::unique_ptr<Generator> generator = start_engine(*checkpoint, options.engine, bar.callback());
  require_window(generator->window());
  // A stream left waiting would start only when another had filled the whole window.
  if (const int room = generator->concurrency(stream_tokens); most_streams > room) {
    fail("the cache holds {} streams of {} tokens, not {}; lower --streams or --context-tokens", room, stream_tokens,
         most_streams);
  }
  const std::vector<Result> results = measure(*generator, checkpoint->generation_defaults(), options);
  (options.json ? print_json : print_table)(*checkpoint, generator->device(), results);
  if (std::fflush(stdout) != 0) fail("cannot write the results: {}", std::generic_category().message(errno));
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto options = std::make_shared<BenchOptions>();
  CLI::App& command = *app.add_subcommand("bench", "Measure prefill and decode speed");
  const auto add_count = [&](const char* flag, auto& value, const char* help, int most) {
    return command.add_option(flag, value, help)->transform(whole_number(1, most))->type_name("N");
  };
  command.add_option("MODEL", options->model, "As for serve (default: synthetic:slice)")->type_name("");
  add_count("--prompt-tokens", options->prompt_tokens, "Length of the timed prompt (default: 8192)", kMostTokens);
  add_count("--context-tokens", options->context_tokens, "Prompt before the timed reply (default: 4096)", kMostTokens);
  add_count("--new-tokens", options->new_tokens, "Timed reply tokens in each stream (default: 512)", kMostTokens);
  add_count("--streams", options->streams, "Replies at once; a list, such as 1,8,32 (default: 1)", kMaxSequences)
      ->delimiter(',')
      ->allow_extra_args(false);
  add_count("--repeats", options->repeats, "Runs of each test, whose median is given (default: 3)", 1000);
  command.add_flag("--json", options->json, "Print the results as JSON");
  add_engine_flags(command, options->engine);
  command.callback([options] { bench(*options); });
}

}  // namespace sluice
