#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/bump_allocator.h"
#include "base/fail.h"
#include "base/log.h"
#include "experts/calibration.h"
#include "experts/cpu_prefill.h"
#include "experts/expert_store.h"
#include "experts/forecaster.h"
#include "experts/imitation.h"
#include "experts/miss_channel.h"
#include "experts/prefetcher.h"
#include "experts/slot_table.h"

namespace sluice::experts {
namespace {

constexpr size_t kCalibrationExperts = 32;  // a gigabyte of the release's, which no cache holds
constexpr MissRates kCpuAlone{.cpu = 1e9, .cpu_more_rows = 1e9, .prefill = 1e9, .prefill_more_rows = 1e9};
// Each lane reads the dense weights. A step gets another once misses take this much of its time.
constexpr std::array<double, device::kMostLanes - 1> kMissFractionsForLanes{0.4, 0.55, 0.6};
// While one lane waits for its miss to be promoted, the CPU needs others' misses to go on with. With two lanes,
// promoting misses loses an eighth of the whole model's speed.
constexpr int kFewestPromotingLanes = 3;
enum Helper { kEngineHelper, kPrefetcherHelper, kHelpers };  // of the threads that compute misses
constexpr double kRememberedSteps = 16;

ops::ExpertPlan lay_out_plan(const ExpertLayout& layout, BumpAllocator& allocator) {
  return {allocator.take<const std::byte*>(ops::ExpertPlan::size(layout.slots_per_layer())), layout.slots_per_layer()};
}

ops::DeviceMissBuffers lay_out_device_buffers(const ExpertLayout& layout, size_t rows, BumpAllocator& allocator) {
  return {.state = allocator.take<ops::MissState>(1),
          .plan = lay_out_plan(layout, allocator),
          .inner = allocator.take<Bf16>(rows * layout.picks_per_row * layout.first_shape().inner_width())};
}

ops::HostMissBuffers lay_out_host_buffers(const ExpertLayout& layout, size_t rows, BumpAllocator& allocator) {
  const ops::ExpertShape& shape = layout.first_shape();
  const size_t picks = rows * layout.picks_per_row;
  return {.signals = allocator.take<ops::MissSignals>(1),
          .posted_picks = allocator.take<ops::PostedPick>(picks),
          .picks = allocator.take<int32_t>(picks),
          .input = allocator.take<Bf16>(rows * shape.hidden_width()),
          .plan = lay_out_plan(layout, allocator),
          .inner = allocator.take<Bf16>(picks * shape.inner_width()),
          .out = allocator.take<Bf16>(picks * shape.hidden_width()),
          .update = allocator.take<Bf16>(picks * shape.gate_up.rows),
          .sums = allocator.take<float>(picks * shape.gate_up.rows),
          .hits = {allocator.take<int32_t>(layout.layers.size() * (1 + picks)), static_cast<int>(layout.layers.size()),
                   static_cast<int>(1 + picks)}};
}

int lane_rows(int lane, int decode_rows) { return lane == 0 ? decode_rows : kMostLaneRows; }

template <typename LayOut>
uint64_t bytes_of(const LayOut& lay_out, const ExpertLayout& layout, int rows) {
  BumpAllocator counter;
  lay_out(layout, rows, counter);
  return counter.used();
}

// A lane's miss buffers, which start as zeros.
struct LaneBuffers {
  LaneBuffers(device::Device& gpu, const ExpertLayout& layout, int rows)
      : device_memory(gpu, std::vector<std::byte>(bytes_of(lay_out_device_buffers, layout, rows))),
        host_memory(gpu.allocate_staging(bytes_of(lay_out_host_buffers, layout, rows))) {
    BumpAllocator on_device(device_memory.data());
    device = lay_out_device_buffers(layout, rows, on_device);
    BumpAllocator on_host(host_memory.get());
    host = lay_out_host_buffers(layout, rows, on_host);
    std::memset(host_memory.get(), 0, on_host.used());
  }

  device::DeviceArray<std::byte> device_memory;
  device::Buffer host_memory;
  ops::DeviceMissBuffers device;
  ops::HostMissBuffers host;
};

class OffloadStore final : public ExpertStore {
 public:
  OffloadStore(ops::Backend& backend, ExpertLayout layout, const memory::ExpertTiers& tiers, const device::Arena& arena,
               const OffloadRows& rows, ExpertReader reader, const OffloadOptions& options)
      : backend_(backend),
        device_(backend.device()),
        options_(options),
        chunk_rows_(rows.chunk),
        decode_rows_(rows.decode),
        uses_disk_(memory::host_slots_lacking(layout.count(), layout.experts, tiers) > 0),
        cache_(std::move(layout), tiers, device_.info(), &arena, std::move(reader)),
        cpu_(ops::open_cpu_backend(options.threads, kMissSpin, kHelpers)),
        prefill_picks_(device_.allocate_staging(sizeof(int32_t) * rows.prefill * layout_.picks_per_row)),
        prefill_slots_(device_, layout_.slots_per_layer()),
        histogram_(layout_.experts),
        staging_memory_(device_, StagingSlots::device_bytes(layout_)) {
    cache_.staging = {layout_, staging_memory_.data()};
    for (int lane = 0; lane < device::kMostLanes; ++lane)
      lanes_.emplace_back(device_, layout_, lane_rows(lane, rows.decode));
  }

  std::vector<ExpertRead> first_reads() const override { return cache_.first_reads(); }

  void start() override {
    const bool cpu_can_prefill = prepare_cpu();
    const MissRates rates = pin() ? choose_rates() : kCpuAlone;
    for (const LaneBuffers& lane : lanes_) handlers_.emplace_back(cache_, *cpu_, lane.host, rates);
    channel_ = may_poll() ? open_polling_channel(backend_, cache_, handlers_)
                          : open_blocking_channel(backend_, handlers_.front());
    if (channel_->can_be_captured()) slot_table_.emplace(device_, cache_);
    prefetcher_ =
        std::make_unique<ExpertPrefetcher>(cache_, device_, rates.fetch, [this] { return help(kPrefetcherHelper); });
    if (cpu_can_prefill && rates.prefill > 0)
      cpu_prefill_.emplace(backend_, *cpu_, cache_, *prefetcher_, rates, most_shared_rows(), options_.adapted);
    prefetcher_->settle();
    const Lock lock(cache_.mutex);
    cache_.counters = {};
  }

  void announce(int layer, ops::ExpertMlpArgs args, std::span<const ops::RowRun> runs) override {
    if (args.kind == ops::RowKind::kDecode && args.is_adapted()) send_update(args);
    if (args.kind == ops::RowKind::kDecode) return channel_->send_picks(report(layer, args));
    const size_t count = static_cast<size_t>(args.rows) * args.picks_per_row;
    device_.copy_staged(prefill_picks_.get(), args.picks, sizeof(int32_t) * count);
    device_.signal(*picks_sent_);
    announced_runs_.assign(runs.begin(), runs.end());
    // The CPU must have its inputs at once. Otherwise the picks are read while the device runs the shared expert.
    if (cpu_shares_) plan_prefill(layer, args);
  }

  void run(int layer, ops::ExpertMlpArgs args) override {
    if (args.kind == ops::RowKind::kDecode) return channel_->run_experts(report(layer, args));
    if (!cpu_shares_) plan_prefill(layer, args);
    const auto run_on_gpu = [&] { run_waves(layout_.complete(args, layer, prefill_slots_.data())); };
    cpu_prefill_ ? cpu_prefill_->finish_layer(run_on_gpu) : run_on_gpu();
  }

  bool can_be_captured() const override { return channel_->can_be_captured(); }
  int begin_step(const StepSize& size) override {
    const int lanes = step_lanes_ = choose_lanes(size);
    const bool busy = options_.lanes || miss_fraction_ >= kBusyMissFraction;
    // Each lane ages the heat, by its part of the step.
    const MissHandler::Step step{.tokens_per_sequence = size.tokens_per_sequence() / static_cast<float>(lanes),
                                 .ranked = size.ranked,
                                 .link_is_busy = in_prefill_ && !cpu_shares_,
                                 .promotes_misses = lanes >= kFewestPromotingLanes && busy && !in_prefill_,
                                 .divides = !in_prefill_ && can_be_captured()};
    for (MissHandler& handler : handlers_) handler.begin_step(step);
    if (slot_table_) slot_table_->begin_step(in_prefill_, lanes);
    channel_->begin_step(lanes);
    step_watch_ = {};
    const Lock lock(cache_.mutex);
    cache_.counters.extra_lanes += lanes - 1;
    miss_seconds_before_step_ = cache_.counters.miss_seconds;
    return lanes;
  }
  void use_lane(int lane) override { lane_ = lane; }
  void help_step() override {
    while (help(kEngineHelper)) std::this_thread::yield();
  }
  void end_step() override {
    channel_->end_step();
    if (slot_table_) slot_table_->end_step();
    for (MissHandler& handler : handlers_) handler.end_step();
    const double fraction = (counters().miss_seconds - miss_seconds_before_step_) / step_watch_.seconds();
    miss_fraction_ += (fraction - miss_fraction_) / kRememberedSteps;
    {
      const Lock lock(cache_.mutex);
      cache_.directory.set_miss_fraction(miss_fraction_);
    }
    prefetcher_->reconsider();
  }
  // The forecast is made without the lock, since a step may be waiting for that.
  void observe_rankings(std::span<const ops::RowRun> runs, std::span<const int32_t> rankings) override {
    const std::span chances = forecaster_.forecast(runs, rankings, [this] {
      const Lock lock(cache_.mutex);
      return cache_.directory.take_counts();
    });
    {
      const Lock lock(cache_.mutex);
      cache_.directory.set_forecast(chances);
    }
    prefetcher_->reconsider();
  }
  void begin_prefill(int rows, int unread_rows) override {
    cpu_shares_ = cpu_prefill_ && rows <= most_shared_rows();
    in_prefill_ = true;
    prefetcher_->begin_prefill(rows, unread_rows, rows <= chunk_rows_, cpu_shares_);
  }
  void end_prefill_layer() override { prefetcher_->release_needed(); }
  void end_prefill() override {
    in_prefill_ = false;
    prefetcher_->end_prefill();
  }
  void lend(const memory::LentSlots& lent) override { prefetcher_->lend(lent); }
  const device::Arena* lendable_host_slots() override {
    return uses_disk_ || layout_.sizes().size() > 1 ? nullptr : &cache_.host_memory();
  }

  ExpertCounters counters() const override {
    const Lock lock(cache_.mutex);
    return cache_.counters;
  }
  ExpertMap map() const override { return cache_.map(); }
  std::vector<float> heat() const override {
    const Lock lock(cache_.mutex);
    return cache_.directory.heat();
  }
  void warm(std::span<const float> heat) override {
    {
      const Lock lock(cache_.mutex);
      cache_.directory.warm(heat);
    }
    prefetcher_->reconsider();
  }

 private:
  bool help(Helper helper) {
    cpu_->help(helper);
    return channel_->is_serving();
  }

  int most_shared_rows() const { return std::min(chunk_rows_, ExpertPrefetcher::most_short_rows(layout_)); }

  bool may_poll() const {
    if (!backend_.capabilities().host_polling) return false;
    if (!uses_disk_ || !device_.info().has_watchdog) return true;
    log_info("decode runs without graphs, because this GPU's driver would end a kernel that waits for a slow disk");
    return false;
  }

  // With the disk in use, the host's slots may be too few for several layers' misses at once.
  int choose_lanes(const StepSize& size) const {
    if (size.sequences < 2 || size.rows > kMostLaneRows || uses_disk_ || !channel_->can_be_captured()) return 1;
    const auto paying =
        std::ranges::lower_bound(kMissFractionsForLanes, miss_fraction_) - kMissFractionsForLanes.begin();
    return std::min({size.most_lanes, size.sequences, options_.lanes.value_or(1 + static_cast<int>(paying))});
  }

  // Returns whether the CPU can compute prefill rows too.
  bool prepare_cpu() {
    const ops::ExpertShape& shape = layout_.first_shape();
    const ops::OpLimits limits{.prefill_rows = ceil_div(kCpuPrefillRows, layout_.picks_per_row),
                               .decode_rows = std::max(decode_rows_, kCalibrationRows),
                               .hidden_width = shape.hidden_width(),
                               .widest_input = std::max(shape.hidden_width(), shape.inner_width()),
                               .expert_width = shape.inner_width(),
                               .experts = layout_.slots_per_layer(),
                               .picks_per_row = layout_.picks_per_row};
    if (std::ranges::none_of(layout_.layers, &ops::ExpertShape::is_nvfp4)) {
      cpu_->reserve(limits);
      return false;
    }
    const std::optional<std::string> how = imitate_prefill(backend_, chunk_rows_, *cpu_, limits);
    if (how) {
      log_info(fmt::format("short prefills: the CPU shares their absent experts with the link, and computes {}", *how));
    } else {
      log_warning("short prefills will wait for the link alone, because the CPU cannot match this GPU's tensor cores");
    }
    return how.has_value();
  }

  void plan_prefill(int layer, const ops::ExpertMlpArgs& args) {
    const std::span picks(reinterpret_cast<const int32_t*>(prefill_picks_.get()),
                          static_cast<size_t>(args.rows) * args.picks_per_row);
    picks_sent_->wait();
    histogram_.count(picks);
    if (cpu_shares_ && layout_.layers[layer].is_nvfp4()) {
      cpu_prefill_->begin_layer(layer, args, picks, histogram_);
    } else {
      prefetcher_->need(layer, histogram_);
    }
    const Lock lock(cache_.mutex);
    cache_.directory.observe_prefill(layer, picks, announced_runs_);
  }

  void run_waves(const ops::ExpertMlpArgs& args) {
    while (true) {
      const bool last = prefetcher_->await_wave(prefill_slots_.host());
      prefill_slots_.upload(0, layout_.slots_per_layer());
      backend_.expert_mlp(args);
      if (last) return;
      device_.synchronize();
      prefetcher_->release_wave();
    }
  }

  // For the experts that the CPU will compute. It is queued ahead of the picks, and so is there when they are.
  void send_update(const ops::ExpertMlpArgs& args) {
    const int picks = args.rows * args.picks_per_row;
    const int width = layout_.first_shape().gate_up.rows;
    backend_.copy_rows({ops::View<const Bf16>{args.update, picks, width}.bytes(),
                        ops::View<Bf16>{lanes_[lane_].host.update, picks, width}.bytes()});
  }

  ops::MissReportArgs report(int layer, const ops::ExpertMlpArgs& args) const {
    return {layer,
            layout_.complete(args, layer, slot_table_ ? slot_table_->of_layer(layer) : nullptr),
            layout_.experts,
            lanes_[lane_].host,
            lanes_[lane_].device,
            static_cast<uint64_t>(std::chrono::nanoseconds(options_.timeout).count()),
            step_lanes_ == 1};
  }

  bool pin() {
    try {
      cache_.host_memory().pin(device_);
      return true;
    } catch (const Error& error) {
      if (!std::ranges::all_of(layout_.layers,
                               [](const auto& shape) { return shape.bytes() == 0 || shape.decodes_in_integers(); })) {
        fail("{}. The GPU must read experts of this format from pinned memory; lower --host-memory", error.what());
      }
      log_warning(
          fmt::format("{}. Long prompts will be several times slower, and the CPU alone will compute missed experts; "
                      "a lower --host-memory may be allowed",
                      error.what()));
      return false;
    }
  }

  MissRates choose_rates() {
    if (options_.rates) return *options_.rates;
    std::vector<const std::byte*> samples;
    ops::ExpertShape shape;
    for (const ExpertRead& read : cache_.first_reads()) {
      const ops::ExpertShape& own = layout_.layers[read.layer];
      if (!read.on_host || !own.decodes_in_integers() || samples.size() == kCalibrationExperts) continue;
      if (!samples.empty() && (own.gate_up.format != shape.gate_up.format || own.down.format != shape.down.format))
        continue;
      shape = own;
      samples.push_back(read.place);
    }
    if (samples.empty()) {
      log_info("missed experts: the GPU reads them from host memory, since this format has other bits on the CPU");
      return kCpuAlone;
    }
    const MissRates rates = measure_miss_rates(backend_, *cpu_, shape, cache_.host_memory(), samples);
    log_info(
        fmt::format("missed experts: shared between the link ({:.0f} GB/s copied, {:.0f} computed in place) and the "
                    "{} ({:.0f} GB/s; in prefill {:.0f}, and {:.0f} for each further row)",
                    rates.fetch / 1e9, rates.link / 1e9, cpu_->description(), rates.cpu / 1e9, rates.prefill / 1e9,
                    rates.prefill_more_rows / 1e9));
    return rates;
  }

  ops::Backend& backend_;
  device::Device& device_;
  OffloadOptions options_;
  int chunk_rows_;
  int decode_rows_;
  bool uses_disk_;
  ExpertCache cache_;
  const ExpertLayout& layout_ = cache_.layout;
  PickForecaster forecaster_{layout_};
  std::unique_ptr<ops::HostBackend> cpu_;  // its threads are not pinned to cores, which gained nothing on one socket

  device::Buffer prefill_picks_;
  std::unique_ptr<device::Event> picks_sent_ = device_.create_event();
  std::vector<ops::RowRun> announced_runs_;
  device::MirroredArray<const std::byte*> prefill_slots_;
  ExpertHistogram histogram_;
  bool in_prefill_ = false;
  bool cpu_shares_ = false;  // the prefill batch, which otherwise keeps the link busy with its next layer's copies

  device::DeviceArray<std::byte> staging_memory_;
  std::optional<SlotTable> slot_table_;
  std::deque<LaneBuffers> lanes_;
  std::deque<MissHandler> handlers_;
  int step_lanes_ = 1;
  int lane_ = 0;
  Stopwatch step_watch_;
  double miss_seconds_before_step_ = 0;
  double miss_fraction_ = 0;  // of recent steps' time

  // The threads come last, so that they stop first.
  std::unique_ptr<MissChannel> channel_;
  std::unique_ptr<ExpertPrefetcher> prefetcher_;
  std::optional<CpuPrefill> cpu_prefill_;
};

}  // namespace

uint64_t offload_scratch_bytes(const ExpertLayout& layout, int decode_rows) {
  uint64_t bytes = CpuPrefill::device_bytes(layout, ExpertPrefetcher::most_short_rows(layout)) +
                   SlotTable::device_bytes(layout) + StagingSlots::device_bytes(layout);
  for (int lane = 0; lane < device::kMostLanes; ++lane)
    bytes += bytes_of(lay_out_device_buffers, layout, lane_rows(lane, decode_rows));
  return bytes;
}

std::unique_ptr<ExpertStore> make_offload_store(ops::Backend& backend, ExpertLayout layout,
                                                const memory::ExpertTiers& tiers, const device::Arena& arena,
                                                const OffloadRows& rows, ExpertReader reader,
                                                const OffloadOptions& options) {
  return std::make_unique<OffloadStore>(backend, std::move(layout), tiers, arena, rows, std::move(reader), options);
}

}  // namespace sluice::experts
