#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/fail.h"
#include "base/quiet_log.h"
#include "bench/ceilings.h"
#include "checkpoint/load/open.h"
#include "cli/commands/commands.h"
#include "cli/flags/engine_flags.h"
#include "cli/terminal/terminal.h"
#include "engine/self_test/self_test.h"
#include "engine/startup/requirements.h"
#include "ops/registry.h"
#include "platform/events.h"
#include "platform/machine.h"

namespace sluice::cli {
namespace {

// The portable CUDA kernels attend in another way from position 4,096 on.
constexpr int kLongPromptTokens = 4400;
constexpr uint64_t kMostPinnedBytes = kGiB;
constexpr std::string_view kRanksModel = "synthetic:tiny";

class Report {
 public:
  static void line(std::string_view subject, std::string_view verdict, std::string_view text) {
    fmt::print("{:<14} {:<5} {}\n", subject, verdict, without_controls(text));
    flush_results();
  }

  // `work` returns what it found. If it throws, the check has failed, and the others still run.
  void check(std::string_view subject, const std::function<std::string()>& work) {
    platform::throw_if_stopped();
    try {
      line(subject, "ok", work());
    } catch (const Interrupted&) {
      throw;
    } catch (const Error& error) {
      line(subject, "FAIL", error.what());
      ++failures_;
    }
  }

  // A check for each subject.
  void add(std::span<const engine::SelfTestResult> results, std::string_view if_well) {
    std::map<std::string, std::map<std::string, std::string>> faults;
    for (const auto& [subject, variant, fault] : results) {
      if (std::string& known = faults[subject][variant]; known.empty()) known = fault;
    }
    for (const auto& [subject, variants] : faults) {
      check(subject, [&, &variants = variants] {
        std::vector<std::string> wrong;
        for (const auto& [variant, fault] : variants) {
          if (!fault.empty()) wrong.push_back(fmt::format("{}: {}", variant, fault));
        }
        if (!wrong.empty()) fail("{}", fmt::join(wrong, "; "));
        return fmt::format("{}, in {} form{}", if_well, variants.size(), variants.size() == 1 ? "" : "s");
      });
    }
  }

  int failures() const { return failures_; }

 private:
  int failures_ = 0;
};

void describe_host(const std::string& version) {
  Report::line("sluice", "", version);
  utsname system{};
  if (uname(&system) == 0)
    Report::line("system", "", fmt::format("{} {} {}", system.sysname, system.release, system.machine));
  Report::line("host", "",
               fmt::format("{} cores, {} memory nodes, {} free", platform::usable_cores(),
                           std::max<size_t>(platform::usable_memory_nodes().size(), 1),
                           format_bytes(platform::available_host_memory())));
}

// Each back end's devices, or why it has none.
void describe_devices(engine::EngineOptions options) {
  for (const std::string& name : ops::backend_names()) {
    options.device = name;
    try {
      std::vector<std::string> seen;
      for (int index = 0; index < checkpoint::kMaxRanks; ++index) {
        const std::unique_ptr<ops::Backend> backend = engine::open_backend(options, index);
        const device::DeviceInfo& info = backend->device().info();
        if (std::ranges::count(seen, info.identity) > 0) break;
        seen.push_back(info.identity);
        const std::string memory = fmt::format(
            "; {} free of {}{}{}{}", format_bytes(engine::machine_with(backend->device()).gpu_free_bytes),
            format_bytes(info.total_bytes), info.unified_memory ? ", unified" : "",
            info.has_watchdog ? "; its driver ends long kernels" : "", info.is_tried ? "" : "; an untried kind of GPU");
        Report::line(name, "", backend->description() + (info.is_gpu ? memory : ""));
      }
    } catch (const Error& error) {
      Report::line(name, "", error.what());
    }
  }
}

// Each weight format once, and the cache formats and both kinds of attention in turn.
std::vector<engine::SelfTestCase> every_case(const ops::Backend& backend, bool is_gpu) {
  std::vector<ops::CacheFormat> caches;
  const ops::Capabilities has = backend.capabilities();
  std::ranges::copy_if(ops::kCacheFormats, std::back_inserter(caches),
                       [&](ops::CacheFormat format) { return has.cache_formats[static_cast<int>(format)]; });
  std::vector<engine::SelfTestCase> cases;
  for (const auto& [name, format] : checkpoint::checkpoint_formats()) {
    cases.push_back({format, caches[cases.size() % caches.size()], cases.size() % 2 == 1});
  }
  cases.push_back({checkpoint::CheckpointFormat::kUdQ2KXl, caches.front()});
  cases.push_back({.adapted = true});
  if (is_gpu) cases.push_back({.prompt_tokens = kLongPromptTokens});
  return cases;
}

// The bytes go to the GPU from one half of the memory, and come back to the other.
std::string try_pinning(device::Device& device) {
  const uint64_t half = std::min({kMostPinnedBytes, platform::available_host_memory() / 16, device.free_bytes(),
                                  device.info().largest_pinning}) /
                        2 / kMiB * kMiB;
  const device::Arena host = device::Arena::pinned(device, std::array{half, half});
  const device::Buffer remote = device.allocate(half);
  for (uint64_t offset = 0; offset < half; offset += sizeof offset) {
    const uint64_t word = mix64(offset);
    std::memcpy(host.at(0) + offset, &word, sizeof word);
  }
  device.copy(remote.get(), host.at(0), half);
  device.copy(host.at(half), remote.get(), half);
  device.synchronize();
  if (std::memcmp(host.at(0), host.at(half), half) != 0) fail("bytes changed on their way to the GPU and back");
  return fmt::format("{} pinned, and copied to the GPU and back", format_bytes(2 * half));
}

void check_device(const engine::EngineOptions& options, Report& report) {
  engine::EngineOptions eager_options = options;
  eager_options.enforce_eager = true;
  const std::unique_ptr<ops::Backend> backend = engine::open_backend(options);
  const std::unique_ptr<ops::Backend> eager = engine::open_backend(eager_options);
  const bool is_gpu = backend->device().is_gpu();
  Report::line("device", "", backend->description());

  std::vector<engine::SelfTestResult> results;
  report.check("operations", [&] {
    const std::vector<engine::SelfTestCase> cases = every_case(*backend, is_gpu);
    for (const engine::SelfTestCase& one : cases) {
      platform::throw_if_stopped();
      // The CPU's own are compared with those of one thread.
      std::ranges::move(engine::test_operations(*eager, one, is_gpu ? platform::usable_cores() : 1),
                        std::back_inserter(results));
    }
    return fmt::format("{} tiny models ran to their end", cases.size());
  });
  report.add(std::exchange(results, {}), is_gpu ? "agrees with the CPU" : "agrees with one thread");
  if (is_gpu) report.check("pinning", [&] { return try_pinning(backend->device()); });
  report.check("offloading", [&] {
    results = engine::test_placements(*backend, *eager, {});
    return "a tiny model ran in each placement";
  });
  report.add(results, "changes no bit");
}

void examine(engine::EngineOptions options, const std::string& version) {
  platform::catch_stop_signals();
  const QuietLog quiet;
  options.max_model_len = kBlockTokens;
  options.max_num_seqs = 1;
  options.self_test = false;
  if (engine::is_worker_rank(options)) return engine::run_worker_rank(std::string(kRanksModel), {}, options);

  Report report;
  describe_host(version);
  describe_devices(options);
  check_device(options, report);
  report.check("rates", [&] { return describe(bench::measure_ceilings(options)); });
  if (options.ranks.ranks() > 1) {
    report.check("ranks", [&] {
      const std::unique_ptr<checkpoint::Checkpoint> model = checkpoint::open_checkpoint(std::string(kRanksModel));
      engine::start_engine(*model, options, {});
      return fmt::format("{} ranks connected, and their first exchange arrived unchanged", options.ranks.ranks());
    });
  }
  if (report.failures() > 0) fail("{} of the checks failed; please paste this report into a bug", report.failures());
  fmt::print("All is well.\n");
  flush_results();
}

}  // namespace

void add_doctor_command(CLI::App& app) {
  const auto options = std::make_shared<engine::EngineOptions>();
  CLI::App& command = *app.add_subcommand("doctor", "Check this machine, with no download, and print a report");
  add_device_flag(command, options->device);
  add_rank_flags(command, *options);
  command.callback([options, &app] { examine(*options, app.version()); });
}

}  // namespace sluice::cli
