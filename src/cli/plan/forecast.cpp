#include "cli/plan/forecast.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "base/numeric.h"
#include "bench/limits.h"

namespace sluice::cli {
namespace {

// What a layer of a step takes beyond reading its bytes.
constexpr double kResidentLayerSeconds = 38e-6;
constexpr double kOffloadedLayerSeconds = 52e-6;

constexpr double kFractionOfMissRate = 0.65;
// The link and the CPU read the same memory, and have not been measured to take more of its rate than this.
constexpr double kMostOfHostRate = 0.94;
constexpr double kFractionOfCpuRate = 0.7;
constexpr double kFractionOfLink = 0.87;

// A prompt of this many tokens picks half of the experts.
constexpr double kTokensForHalfTheExperts = 110;
// The CPU shares the absent experts of a shorter prompt than this with the link, and slows as their rows grow.
constexpr int kMostSharedTokens = 2048;
constexpr double kTokensForHalfTheCpusRate = 2000;

// Some formats take longer to dequantize than to read. No other GPU is taken to be faster at it than an H100.
struct FormatRates {
  double fraction_of_flops = 0.51;  // in prefill
  double weights_per_second = HUGE_VAL;
};

FormatRates rates_of(WeightFormat format) {
  if (is_trellis(format)) return {0.30, 2.7e12};
  if (is_affine(format) && traits_of(format).code_bits <= 4) return {0.25, 3.0e12};
  return {};
}

// Of a step's picks, the fraction that miss an expert cache which holds `held` of the experts. Up to 45% these are the
// rates that the cachalot project published for M3, and the next is the synthetic routing's.
double miss_rate_with(double held) {
  constexpr auto kRates = std::to_array<std::pair<double, double>>(
      {{0, 1}, {0.08, 0.553}, {0.17, 0.361}, {0.25, 0.257}, {0.34, 0.179}, {0.45, 0.115}, {0.55, 0.081}, {1, 0}});
  for (size_t next = 1; next < kRates.size(); ++next) {
    const auto [from, to] = std::pair(kRates[next - 1], kRates[next]);
    if (held < to.first) return std::lerp(from.second, to.second, (held - from.first) / (to.first - from.first));
  }
  return 0;
}

// The fractions of the experts that are on the device, and in either memory, beside a KV cache of `tokens`.
// A prefill is taken to borrow all of its scratch.
std::pair<double, double> fractions_held(const memory::MemoryRequirements& required, const memory::MemoryPlan& plan,
                                         int tokens, ops::RowKind kind) {
  if (!plan.tiers) return {1, 1};
  const memory::ExpertTiers& tiers = *plan.tiers;
  const double experts = required.experts;
  if (required.gpu.empty()) return {tiers.host_slots / experts, tiers.host_slots / experts};
  const uint64_t scratch = kind == ops::RowKind::kPrefill ? required.lent_scratch_bytes : 0;
  const uint64_t lent = (ceil_div(tokens, kBlockTokens) * required.device_page_bytes() + scratch) /
                        (tiers.usual_slot_bytes > 0 ? tiers.usual_slot_bytes : required.slot_bytes);
  const int on_device = std::max(tiers.device_slots - static_cast<int>(lent), tiers.fewest_device_slots);
  const int absent =
      memory::host_slots_lacking(required.experts, required.layer_experts, {on_device, on_device, tiers.host_slots});
  return {on_device / experts, 1 - absent / experts};
}

// For one stream with no drafts: the time that the machine's ceilings allow, over the fractions of them that
// docs/performance.md measured on Hopper. `checkpoint` may be a rank's view.
SpeedEstimate estimate_speed(const checkpoint::Checkpoint& checkpoint, const engine::EngineOptions& options,
                             const RankForecast& rank, const bench::Ceilings& ceilings, const Workload& workload) {
  const memory::MemoryRequirements& required = rank.required.memory;
  const memory::MemoryPlan& plan = rank.plan;
  const bench::TokenCosts costs(checkpoint, options.cache_format);
  const double bytes = costs.step_bytes(costs.picks(), 1, workload.context_tokens);
  const double picked_bytes = costs.moe_layers() * costs.picks() * costs.expert_bytes();
  const auto [on_device, in_memory] = fractions_held(required, plan, workload.context_tokens, ops::RowKind::kDecode);
  SpeedEstimate estimate{.step_seconds = miss_rate_with(in_memory) * picked_bytes / kAssumedDiskBytesPerSecond,
                         .miss_rate = miss_rate_with(on_device)};
  if (required.gpu.empty()) {
    estimate.step_seconds += bytes / (kFractionOfCpuRate * ceilings.host_read);
    return estimate;
  }
  const FormatRates rates = rates_of(costs.expert_format());
  const double missed_bytes = estimate.miss_rate * picked_bytes;
  const double host_limit = required.unified ? HUGE_VAL : kMostOfHostRate * ceilings.host_read;
  const double link = std::min(kFractionOfLink * ceilings.link, host_limit);
  // How often a low-VRAM plan finds a block on the GPU is not known for the trained model, so it is taken never to.
  const auto host_kv_seconds = [&](int tokens) {
    const uint64_t page_bytes = required.page_bytes - required.device_page_bytes();
    return static_cast<double>(ceil_div(tokens, kBlockTokens) * page_bytes) / link;
  };
  estimate.step_seconds +=
      host_kv_seconds(std::min(workload.context_tokens, checkpoint.config().kept_blocks * kBlockTokens));
  if (rank.required.low_vram && rank.required.low_vram->head_on_host)
    estimate.step_seconds += costs.head_bytes() / link;
  estimate.step_seconds +=
      std::max((bytes - missed_bytes) / ceilings.gpu_read, costs.step_weights() / rates.weights_per_second) +
      missed_bytes / std::min(kFractionOfMissRate * costs.miss_bytes_per_second(ceilings), host_limit) +
      static_cast<double>(checkpoint.config().layers.size()) *
          (plan.tiers ? kOffloadedLayerSeconds : kResidentLayerSeconds);

  const auto prefill_seconds = [&](int first, int tokens) {
    const int batches = ceil_div(tokens, engine::prefill_batch_rows(options, rank.required, plan.tiers.has_value()));
    const double batch_tokens = static_cast<double>(tokens) / batches;
    const double used_bytes =
        batches * static_cast<double>(required.expert_bytes) * batch_tokens / (batch_tokens + kTokensForHalfTheExperts);
    const auto [held_on_device, held_in_memory] =
        fractions_held(required, plan, first + tokens, ops::RowKind::kPrefill);
    const bool cpu_shares = costs.expert_format() == WeightFormat::kNvfp4 && batch_tokens < kMostSharedTokens;
    const double cpu =
        cpu_shares ? std::max(ceilings.host_read - link, 0.0) / (1 + batch_tokens / kTokensForHalfTheCpusRate) : 0;
    // Each batch copies the blocks up to its end.
    const double copying = batches * host_kv_seconds(first + (tokens + tokens / batches) / 2);
    return copying +
           std::max({costs.prefill_flops(first, first + tokens) / (rates.fraction_of_flops * ceilings.gpu_flops),
                     used_bytes / ceilings.gpu_read, (1 - held_on_device) * used_bytes / (link + cpu),
                     (1 - held_in_memory) * used_bytes / kAssumedDiskBytesPerSecond});
  };
  estimate.prefill_seconds = prefill_seconds(0, workload.prompt_tokens);
  estimate.turn_seconds = prefill_seconds(workload.context_tokens, workload.turn_tokens);
  return estimate;
}

// A stage waits for its slowest rank. Stages run one after another in decode and in a turn, and at best all at once in
// a long prefill.
SpeedEstimate estimate_job(const Scenario& scenario, const engine::EngineOptions& options,
                           const std::vector<RankForecast>& ranks) {
  bench::Ceilings ceilings = scenario.host.ceilings;
  ceilings.host_read /= scenario.ranks_on_host;
  SpeedEstimate job;
  std::vector<double> stage_seconds(options.ranks.pipeline);
  std::vector<double> turn_seconds(options.ranks.pipeline);
  for (const RankForecast& rank : ranks) {
    const engine::EngineRequirements& required = rank.required;
    const std::unique_ptr<checkpoint::Checkpoint> view =
        checkpoint::view_shard(*scenario.model.checkpoint, required.shard);
    const SpeedEstimate own = estimate_speed(*view, options, rank, ceilings, scenario.workload);
    double& stage = stage_seconds[required.shard.stage()];
    stage = std::max(stage, own.step_seconds);
    job.prefill_seconds = std::max(job.prefill_seconds, own.prefill_seconds);
    turn_seconds[required.shard.stage()] = std::max(turn_seconds[required.shard.stage()], own.turn_seconds);
    job.miss_rate = std::max(job.miss_rate, own.miss_rate);
  }
  for (const double seconds : stage_seconds) job.step_seconds += seconds;
  for (const double seconds : turn_seconds) job.turn_seconds += seconds;
  return job;
}

Forecast forecast_with(const Scenario& scenario, ops::Backend& backend, const engine::EngineOptions& options) {
  Forecast forecast{
      .format = options.cache_format, .window = checkpoint::kMaxPositions, .pages = checkpoint::kMaxPositions};
  for (engine::EngineRequirements& required : engine::find_job_requirements(
           backend, scenario.host.machine, *scenario.model.checkpoint, options, scenario.ranks_on_host)) {
    memory::MemoryPlan plan;
    try {
      plan = memory::plan_memory(required.memory);
    } catch (const Error& error) {
      const std::string whose = options.ranks.ranks() > 1 ? fmt::format("rank {}: ", required.shard.rank) : "";
      return {.format = options.cache_format, .refusal = whose + error.what()};
    }
    forecast.window = std::min(forecast.window, plan.window);
    forecast.pages = std::min(forecast.pages, plan.pages);
    forecast.ranks.push_back({std::move(required), plan});
  }
  forecast.speed = estimate_job(scenario, options, forecast.ranks);
  return forecast;
}

}  // namespace

bool Forecast::offloads() const {
  return std::ranges::any_of(ranks, [](const RankForecast& rank) { return rank.plan.tiers.has_value(); });
}

bool Forecast::uses_disk() const {
  return std::ranges::any_of(
      ranks, [](const RankForecast& rank) { return memory::uses_disk(rank.required.memory, rank.plan); });
}

int Forecast::streams_of(int tokens) const {
  return tokens > window ? 0
                         : std::min(pages / ceil_div(tokens, kBlockTokens), ranks.front().required.memory.sequences);
}

Forecast make_forecast(const Scenario& scenario, ops::Backend& backend, ops::CacheFormat format) {
  engine::EngineOptions options = scenario.options;
  options.cache_format = format;
  options.assumes_dspark = scenario.model.has_dspark;
  return forecast_with(scenario, backend, options);
}

double two_figures(double value) { return std::stod(fmt::format("{:.1e}", value)); }

double decode_rate(const Forecast& forecast) { return two_figures(1 / forecast.speed.step_seconds); }

std::string_view placement_name(const Forecast& forecast) {
  if (forecast.uses_disk()) return "disk";
  return forecast.offloads() ? "offloaded" : "resident";
}

}  // namespace sluice::cli
