#include "experts/cpu_prefill.h"

#include <algorithm>
#include <utility>

#include "base/trace.h"

namespace sluice::experts {
namespace {

// In one layer. The link copies a whole layer in less time than the CPU needs for so many.
constexpr int kMostResults = 2048;

}  // namespace

CpuPrefill::CpuPrefill(ops::Backend& gpu, ops::Backend& cpu, ExpertCache& cache, ExpertPrefetcher& prefetcher,
                       const MissRates& rates, int most_rows, bool adapted)
    : gpu_(gpu),
      cpu_(cpu),
      cache_(cache),
      prefetcher_(prefetcher),
      rates_(rates),
      most_results_(std::min(kMostResults, most_rows * cache.layout.picks_per_row)),
      inputs_(gpu.device().allocate_staging(sizeof(Bf16) * most_rows * cache.layout.first_shape().hidden_width())),
      results_(gpu.device().allocate_staging(sizeof(Bf16) * most_results_ * cache.layout.first_shape().hidden_width())),
      result_rows_(gpu.device(), static_cast<size_t>(most_rows) * cache.layout.picks_per_row),
      inputs_copied_(gpu.device().create_event()),
      taken_inputs_(static_cast<size_t>(kCpuPrefillRows) * cache.layout.first_shape().hidden_width()) {
  if (!adapted) return;
  const size_t width = cache.layout.first_shape().gate_up.rows;
  updates_ = gpu.device().allocate_staging(sizeof(Bf16) * most_rows * cache.layout.picks_per_row * width);
  inner_ = gpu.device().allocate_staging(sizeof(Bf16) * most_results_ * width / 2);
  taken_updates_.resize(kCpuPrefillRows * width);
  sums_.resize(kCpuPrefillRows * width);
}

void CpuPrefill::begin_layer(int layer, const ops::ExpertMlpArgs& args, std::span<const int32_t> picks,
                             const ExpertHistogram& histogram) {
  layer_ = layer;
  args_ = cache_.layout.complete(args, layer, nullptr);
  picks_ = picks;
  histogram_ = &histogram;
  results_count_ = 0;
  const auto choose = [this](std::span<const ExpertId> absent, int in_flight) {
    return count_worth_taking(absent, in_flight);
  };
  std::vector<ExpertId> first = prefetcher_.need(layer, histogram, choose);
  if (first.empty()) return;

  gpu_.device().copy(inputs_.get(), args.input, sizeof(Bf16) * args.rows * args_.shape.hidden_width());
  if (args.is_adapted())
    gpu_.device().copy(updates_.get(), args.update, sizeof(Bf16) * picks.size() * args_.shape.gate_up.rows);
  gpu_.device().signal(*inputs_copied_);
  const auto job = std::make_shared<std::packaged_task<void()>>([this, choose, taken = std::move(first)]() mutable {
    std::fill_n(result_rows_.host(), picks_.size(), -1);
    inputs_copied_->wait();
    for (; !taken.empty(); taken = prefetcher_.hand_over(choose)) compute(taken);
  });
  finished_ = job->get_future();
  thread_.post([job] { (*job)(); });
}

// An expert is worth taking if the CPU will finish it before the link would. Several are taken at once, which saves the
// threads' meetings, but only up to half of the time that is left.
int CpuPrefill::count_worth_taking(std::span<const ExpertId> absent, int in_flight) const {
  double cpu_seconds = 0;  // for each byte of an expert
  int rows = 0;
  int count = 0;
  for (; count < std::ssize(absent); ++count) {
    const int own_rows = histogram_->rows(absent[count] % cache_.layout.experts);
    rows += own_rows;
    cpu_seconds += 1 / rates_.prefill + (own_rows - 1) / rates_.prefill_more_rows;
    const double link_experts = static_cast<double>(std::ssize(absent) - count) + 0.5 * in_flight;
    const bool fits = rows <= std::min(kCpuPrefillRows, most_results_ - results_count_);
    if (!fits || cpu_seconds * rates_.fetch * (count == 0 ? 1 : 2) > link_experts) break;
  }
  return count;
}

void CpuPrefill::compute(std::span<const ExpertId> experts) {
  const TraceRange range("compute absent experts");
  const ExpertLayout& layout = cache_.layout;
  std::vector<const std::byte*> slots(layout.slots_per_layer());
  {
    const Lock lock(cache_.mutex);
    for (const ExpertId id : experts) slots[id % layout.experts] = cache_.host_slot(cache_.directory[id].host);
  }
  const ptrdiff_t width = args_.shape.hidden_width();
  Bf16* out = reinterpret_cast<Bf16*>(results_.get()) + results_count_ * width;
  const ptrdiff_t sums = args_.shape.gate_up.rows;
  Bf16* inner = args_.is_adapted() ? reinterpret_cast<Bf16*>(inner_.get()) + results_count_ * sums / 2 : nullptr;
  std::vector<int32_t> picks;
  for (ptrdiff_t pick = 0; pick < std::ssize(picks_); ++pick) {
    if (slots[picks_[pick]] == nullptr) continue;
    std::copy_n(reinterpret_cast<const Bf16*>(inputs_.get()) + pick / args_.picks_per_row * width, width,
                &taken_inputs_[picks.size() * width]);
    if (args_.is_adapted()) {
      std::copy_n(reinterpret_cast<const Bf16*>(updates_.get()) + pick * sums, sums,
                  &taken_updates_[picks.size() * sums]);
    }
    picks.push_back(picks_[pick]);
    result_rows_.host()[pick] = results_count_++;
  }
  cpu_.expert_mlp(layout.complete({.kind = ops::RowKind::kPrefill,
                                   .rows = static_cast<int>(picks.size()),
                                   .input = taken_inputs_.data(),
                                   .picks = picks.data(),
                                   .picks_per_row = 1,
                                   .swiglu = args_.swiglu,
                                   .out = out,
                                   .update = args_.is_adapted() ? taken_updates_.data() : nullptr,
                                   .sums = sums_.data(),
                                   .inner = inner},
                                  layer_, slots.data()));
  const Lock lock(cache_.mutex);
  for (const ExpertId id : experts) --cache_.directory[id].host_readers;
  cache_.counters.prefill_on_cpu += std::ssize(experts);
}

void CpuPrefill::finish_layer(const std::function<void()>& run_on_gpu) {
  if (!finished_.valid()) return run_on_gpu();
  try {
    run_on_gpu();
  } catch (...) {
    std::exchange(finished_, {}).wait();  // the CPU still reads the layer's picks
    throw;
  }
  finished_.get();
  result_rows_.upload(0, picks_.size());
  gpu_.gather({reinterpret_cast<const Bf16*>(results_.get()),
               result_rows_.data(),
               {args_.out, static_cast<int>(picks_.size()), args_.shape.hidden_width()}});
  if (!args_.is_adapted()) return;
  gpu_.gather({reinterpret_cast<const Bf16*>(inner_.get()),
               result_rows_.data(),
               {args_.inner, static_cast<int>(picks_.size()), args_.shape.inner_width()}});
}

}  // namespace sluice::experts
