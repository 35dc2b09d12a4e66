#include "engine/startup/start.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/load/open.h"
#include "engine/rollout/controlled_engine.h"
#include "engine/self_test/self_test.h"
#include "engine/startup/requirements.h"
#include "memory/plan.h"
#include "ops/registry.h"
#include "platform/machine.h"

namespace sluice::engine {
namespace {

// The engine's thread and the expert prefetcher each keep a core busy during a step.
constexpr int kThreadsBesideMisses = 2;

std::string describe_default_windows(ops::Backend& backend, const Machine& machine, const checkpoint::Checkpoint& whole,
                                     EngineOptions options, const RankSeat& seat) {
  options.max_model_len.reset();
  std::vector<std::string> windows;
  for (const ops::CacheFormat format : ops::kCacheFormats) {
    options.cache_format = format;
    try {
      const EngineRequirements required = find_engine_requirements(backend, machine, whole, options, seat);
      windows.push_back(fmt::format("{} with {}", memory::plan_memory(required.memory).window, name_of(format)));
    } catch (const Error&) {
      windows.push_back(fmt::format("none with {}", name_of(format)));
    }
  }
  return fmt::format("{}", fmt::join(windows, ", "));
}

void log_drafter(const EngineRequirements& required) {
  if (!required.dropped_drafter.empty()) {
    log_warning(fmt::format("there will be no drafts: {} {}", required.dropped_drafter,
                            required.low_vram ? "would cost this GPU more experts than its drafts are worth"
                                              : "does not fit in memory beside the model and its window"));
  }
  if (const checkpoint::DrafterCheckpoint* drafter = required.drafter.get()) {
    log_info(fmt::format("drafter: {} ({}), {} of the weights below, up to {} drafts a round",
                         name_of(drafter->config().kind), drafter->name(),
                         format_bytes(model::DrafterWeights::bytes_needed(*drafter)), drafter->config().drafts()));
  }
}

std::unique_ptr<ops::Backend> open_logged_backend(const EngineOptions& options, int threads, int gpu) {
  if (const int cores = platform::usable_cores(); threads > cores) {
    log_warning(fmt::format("--threads {} is more than the usable cores ({}), which will be slow", threads, cores));
  }
  std::string why_not_gpu;
  std::unique_ptr<ops::Backend> backend = open_backend(options, gpu, &why_not_gpu);
  if (!why_not_gpu.empty() && !backend->device().is_gpu()) log_info(fmt::format("using the CPU ({})", why_not_gpu));
  log_info(fmt::format("device: {}", backend->description()));
  if (options.enforce_eager && backend->device().is_gpu()) {
    log_info("--enforce-eager: no graphs, no overlapped launches, and no kernel waits on the host; decode is slower");
  }
  if (backend->device().is_gpu()) return backend;
  if (options.gpu_memory) log_warning("--gpu-memory has no effect on the CPU");
  if (options.gpu_memory_fraction) log_warning("--gpu-memory-utilization has no effect on the CPU");
  return backend;
}

void test_untried_gpu(ops::Backend& backend, const checkpoint::Checkpoint& whole, EngineOptions options, int gpu) {
  if (!options.self_test || !backend.device().is_gpu() || backend.device().info().is_tried) return;
  const Stopwatch watch;
  options.enforce_eager = true;
  const int threads = options.threads.value_or(platform::usable_cores());
  SelfTestCase one = self_test_like(whole, options.cache_format);
  std::vector<SelfTestResult> results = test_operations(*open_backend(options, gpu), one, threads);
  if (options.adapters.slots > 0) {
    one.adapted = true;
    std::ranges::move(test_operations(*open_backend(options, gpu), one, threads), std::back_inserter(results));
  }
  refuse_faults(backend, results);
  log_info(fmt::format("self-test: Sluice is untried on this kind of GPU; {} checks agree with the CPU ({:.1f} s)",
                       results.size(), watch.seconds()));
}

void test_low_vram(ops::Backend& backend, const checkpoint::Checkpoint& whole, const EngineOptions& options) {
  if (!options.self_test) return;
  refuse_faults(backend, test_placements(backend, backend, self_test_like(whole, options.cache_format)));
  log_info("self-test: a low-VRAM plan gives the same bits here as a resident one");
}

// The other ranks' requirements depend on the drafter that rank 0 settles on, whose taps `seat` gets.
EngineRequirements find_own_requirements(ops::Backend& backend, const Machine& machine,
                                         const checkpoint::Checkpoint& whole, const EngineOptions& options,
                                         ProcessGroup* group, RankSeat& seat) {
  if (seat.shard.rank > 0) seat.shard.taps = group->broadcast_taps({});
  EngineRequirements required = find_engine_requirements(backend, machine, whole, options, seat);
  if (group != nullptr && seat.shard.rank == 0) group->broadcast_taps(required.shard.taps);
  return required;
}

struct LoadedRank {
  std::unique_ptr<ops::Backend> backend;
  std::unique_ptr<CacheFolder> folder;  // or null
  std::unique_ptr<model::Model> model;
  std::vector<MemoryUse> memories;
};

// `group` is null for a lone rank.
LoadedRank load_rank(const checkpoint::Checkpoint& whole, EngineOptions options, ProcessGroup* group,
                     const Progress& progress) {
  if (group != nullptr) group->handshake(whole, options);
  const checkpoint::Checkpoint& own = group != nullptr ? group->checkpoint() : whole;
  const int threads = options.threads.value_or(platform::usable_cores());
  const int gpu = group != nullptr ? group->gpu() : 0;
  std::unique_ptr<ops::Backend> backend = open_logged_backend(options, threads, gpu);
  const std::string fault = backend->capabilities().vision ? own.weights().tower_fault : "this back end has no vision";
  if (options.vision && !fault.empty()) {
    log_warning(fmt::format("images and video will be refused, because the vision tower cannot be used: {}", fault));
  }
  test_untried_gpu(*backend, whole, options, gpu);
  if (group != nullptr) group->connect(*backend);

  const Machine machine = machine_with(backend->device());
  RankSeat seat = group != nullptr ? group->seat() : RankSeat{};
  const EngineRequirements required = find_own_requirements(*backend, machine, whole, options, group, seat);
  log_drafter(required);
  const memory::MemoryPlan plan = memory::plan_memory(required.memory);
  for (const std::string& line : memory::describe(required.memory, plan, name_of(options.cache_format))) log_info(line);
  log_info(fmt::format("window {} tokens; the default for each --kv-cache-dtype is {}", plan.window,
                       describe_default_windows(*backend, machine, whole, options, seat)));
  if (required.low_vram) test_low_vram(*backend, whole, options);
  model::ModelLimits limits = planned_limits(own, options, required, plan);
  limits.routing_trace = options.routing_trace;
  limits.offload.lanes = options.lanes;
  limits.offload.threads = std::max(threads - kThreadsBesideMisses, 1);
  if (group != nullptr) group->agree_on_limits(limits, required.memory.page_bytes, options.cache_dir_bytes);

  std::unique_ptr<CacheFolder> folder;
  if (options.cache_dir) {
    folder = std::make_unique<CacheFolder>(*options.cache_dir, options.cache_dir_bytes, own, *backend, limits,
                                           group != nullptr ? group->identity() : Digest{},
                                           group != nullptr ? &group->job() : nullptr, progress);
  }
  auto model = std::make_unique<model::Model>(*backend, own, limits, threads, progress,
                                              group != nullptr ? group->peers() : model::Peers{});
  if (folder) folder->restore_heat(*model);
  if (group != nullptr) group->finish_loading();
  return {std::move(backend), std::move(folder), std::move(model), memory::memory_uses(required.memory, plan)};
}

std::unique_ptr<Engine> make_engine(const checkpoint::Checkpoint& checkpoint, const EngineOptions& options,
                                    std::unique_ptr<ProcessGroup> group, const Progress& progress) {
  auto [backend, folder, model, memories] = load_rank(checkpoint, options, group.get(), progress);
  return std::make_unique<Engine>(std::move(backend), std::move(model), std::move(folder), std::move(memories),
                                  std::move(group), Engine::kPatience, options.verifier);
}

ControlledEngine::Restart restart_of(const checkpoint::Checkpoint& checkpoint, EngineOptions options) {
  if (options.ranks.ranks() > 1) return {};
  options.self_test = false;
  options.routing_trace.reset();  // its file is there already
  return [&checkpoint, options](int window) mutable {
    options.max_model_len = window;
    return make_engine(checkpoint, options, nullptr, {});
  };
}

}  // namespace

std::unique_ptr<ops::Backend> open_backend(const EngineOptions& options, int gpu, std::string* passed_over) {
  return ops::open_backend(
      options.device,
      {options.threads.value_or(platform::usable_cores()), gpu, options.portable_kernels, options.enforce_eager},
      passed_over);
}

std::unique_ptr<Generator> start_engine(const checkpoint::Checkpoint& checkpoint, const EngineOptions& options,
                                        const Progress& progress) {
  std::unique_ptr<ProcessGroup> group;
  if (options.ranks.ranks() > 1) {
    checkpoint::shard_of(checkpoint, options.ranks, 0);  // refuses a layout before any process is started for it
    group = std::make_unique<ProcessGroup>(options);
  } else if (ranks::mpirun_rank()) {
    log_warning(
        "each process under mpirun will load the whole model: --tensor-parallel-size or --pipeline-parallel-size "
        "divides it");
  }
  std::unique_ptr<Engine> engine = make_engine(checkpoint, options, std::move(group), progress);
  if (!options.controlled && options.adapters.slots == 0) return engine;
  const int threads = std::max(options.threads.value_or(platform::usable_cores()) / options.ranks.ranks(), 1);
  return std::make_unique<ControlledEngine>(std::move(engine), restart_of(checkpoint, options), threads);
}

bool is_worker_rank(const EngineOptions& options) {
  return options.own_rank || (options.ranks.ranks() > 1 && ranks::mpirun_rank().value_or(0) > 0);
}

void run_worker_rank(const std::string& model, const checkpoint::ConfigOverrides& overrides,
                     const EngineOptions& options) {
  set_log_source(fmt::format("rank {}", options.own_rank ? *options.own_rank : *ranks::mpirun_rank()));
  // Outside the try block, because freeing a GPU's memory would wait for kernels that wait for rank 0.
  std::unique_ptr<checkpoint::Checkpoint> checkpoint;
  ProcessGroup group(options);
  LoadedRank rank;
  try {
    checkpoint = checkpoint::open_checkpoint(model, overrides);
    rank = load_rank(*checkpoint, options, &group, {});
    follow_commands(group.job(), *rank.model, rank.folder.get());
  } catch (const std::exception& error) {
    group.job().fail(error.what());
    ranks::RankJob::await_exit();
  }
}

}  // namespace sluice::engine
