#include "engine/start.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/system.h"
#include "engine/engine.h"
#include "memory/plan.h"

namespace sluice {
namespace {

constexpr int kGpuPromptRows = 8192;
constexpr int kCpuPromptRows = 512;
// Scoring a prompt and catching up after an eviction go this many rows at a time, however few sequences are allowed.
constexpr int kFewestReplyRows = 32;

std::unique_ptr<Backend> open_backend(DeviceChoice choice, int threads) {
  if (choice == DeviceChoice::kCpu) return open_cpu_backend(threads);
  try {
    return open_cuda_backend();
  } catch (const Error& error) {
    if (choice == DeviceChoice::kCuda) throw;
    log_info(fmt::format("using the CPU ({})", error.what()));
    return open_cpu_backend(threads);
  }
}

}  // namespace

std::unique_ptr<Generator> start_engine(const Checkpoint& checkpoint, const EngineOptions& options,
                                        const Progress& progress) {
  const ModelConfig& config = checkpoint.config();
  const int cores = usable_cores();
  const int threads = options.threads.value_or(cores);
  if (threads > cores) {
    log_warning(fmt::format("--threads {} is more than the usable cores ({}), which will be slow", threads, cores));
  }
  std::unique_ptr<Backend> backend = open_backend(options.device, threads);
  const Device& device = backend->device();
  log_info(fmt::format("device: {}", backend->description()));

  // Scratch is sized for the longest window that could be chosen; the one that fits needs no more.
  ModelLimits limits{
      .prompt_rows = options.max_num_batched_tokens.value_or(device.is_gpu() ? kGpuPromptRows : kCpuPromptRows),
      .reply_rows = std::max(options.max_num_seqs, kFewestReplyRows),
      .sequences = options.max_num_seqs,
      .window = std::min(options.max_model_len.value_or(config.max_positions), config.max_positions),
      .candidates = std::min(options.tokens_with_text.value_or(config.vocabulary), config.vocabulary),
      .cache_format = options.cache_format};
  const MemoryNeeds needs{.device = device.name(),
                          .is_gpu = device.is_gpu(),
                          .free_bytes = device.free_bytes(),
                          .weight_bytes = Weights::bytes_needed(checkpoint),
                          .scratch_bytes = Model::scratch_bytes(*backend, config, limits),
                          .page_bytes = Model::page_layout(config, options.cache_format).bytes(),
                          .longest_window = config.max_positions,
                          .window = options.max_model_len,
                          .sequences = options.max_num_seqs};
  const MemoryPlan plan = plan_memory(needs);
  log_info(describe(needs, plan));
  limits.window = plan.window;
  limits.pages = plan.pages;

  auto model = std::make_unique<Model>(*backend, checkpoint, limits, threads, progress);
  return std::make_unique<Engine>(std::move(backend), std::move(model));
}

}  // namespace sluice
