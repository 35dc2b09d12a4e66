#include "bench/ceilings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/progress.h"
#include "base/thread_pool.h"
#include "base/units.h"
#include "ops/backend.h"
#include "platform/machine.h"

namespace sluice::bench {
namespace {

constexpr int kRounds = 5;

// `queue` returns how much work it queued.
template <typename Queue>
double best_rate(device::Device& device, const Queue& queue) {
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Stopwatch watch;
    const auto work = static_cast<double>(queue());
    device.synchronize();
    best = std::max(best, work / watch.seconds());
  }
  return best;
}

double read_rate(ops::Backend& backend, std::span<const std::byte> memory, int laps) {
  return best_rate(backend.device(), [&] {
    for (int lap = 0; lap < laps; ++lap) backend.read_memory(memory);
    return laps * memory.size();
  });
}

}  // namespace

Ceilings measure_ceilings(const engine::EngineOptions& options) {
  return measure_ceilings(options, *engine::open_backend(options));
}

Ceilings measure_ceilings(const engine::EngineOptions& options, ops::Backend& backend) {
  const int threads = options.threads.value_or(platform::usable_cores());
  device::Device& device = backend.device();
  const std::unique_ptr<ops::Backend> cpu = ops::open_cpu_backend(threads);

  // Several times the largest caches.
  const uint64_t host_free = std::min(options.host_memory.value_or(UINT64_MAX), platform::available_host_memory());
  const uint64_t mebibytes =
      std::max<uint64_t>(std::min({2 * kGiB, host_free / 16, device.free_bytes() / 2}) / kMiB, 1);
  const device::Buffer host_buffer = cpu->device().allocate(mebibytes * kMiB);
  const std::span host(host_buffer.get(), mebibytes * kMiB);
  ThreadPool(threads).for_each(static_cast<int64_t>(mebibytes),
                               [&](int64_t piece, int /*thread*/) { std::memset(&host[piece * kMiB], 1, kMiB); });
  Ceilings ceilings{.host_read = read_rate(*cpu, host, 1)};
  if (!device.is_gpu()) return ceilings;

  backend.reserve(ops::kLeastOpLimits);
  const device::Buffer remote = device.allocate(host.size());
  device::Pinning pinned;
  try {
    pinned = device.pin(host);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the link is then as slow as the engine will find it
  }
  ceilings.link = best_rate(device, [&] {
    device.copy(remote.get(), host.data(), host.size());
    return host.size();
  });
  ceilings.gpu_read = read_rate(backend, {remote.get(), host.size()}, 8);
  ceilings.gpu_flops = best_rate(device, [&] { return backend.multiply_registers(); });
  return ceilings;
}

std::string describe(const Ceilings& ceilings) {
  std::vector<std::string> parts;
  if (ceilings.gpu_read > 0) {
    parts = {fmt::format("GPU memory {:.0f} GB/s", ceilings.gpu_read / 1e9),
             fmt::format("GPU products {:.0f} TFLOP/s", ceilings.gpu_flops / 1e12),
             fmt::format("link {:.1f} GB/s", ceilings.link / 1e9)};
  }
  parts.push_back(fmt::format("host memory {:.1f} GB/s", ceilings.host_read / 1e9));
  return fmt::format("{}", fmt::join(parts, ", "));
}

Json ceilings_as_json(const Ceilings& ceilings) {
  return {{"gpu_bytes_per_second", ceilings.gpu_read},
          {"gpu_flops", ceilings.gpu_flops},
          {"link_bytes_per_second", ceilings.link},
          {"host_bytes_per_second", ceilings.host_read}};
}

}  // namespace sluice::bench
