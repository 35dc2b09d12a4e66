#include "model/routing_recorder.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "experts/directory.h"
#include "experts/routing_trace.h"
#include "ops/route.h"

namespace sluice::model {
namespace {

// A flag that was forgotten must not fill the disk. This holds over 250,000 of the release's tokens.
constexpr uint64_t kMostTraceBytes = 4 * kGiB;

class RecordingStore final : public experts::ExpertStore {
 public:
  RecordingStore(std::unique_ptr<ExpertStore> store, const experts::ExpertLayout& layout, device::Device& device,
                 RouterLookup router, const std::string& path)
      : store_(std::move(store)),
        device_(device),
        router_(std::move(router)),
        shape_{layout.count() / layout.experts, layout.experts, layout.picks_per_row},
        writer_(std::in_place, path, shape_) {
    for (int layer = layout.next_layer(0); layer >= 0; layer = layout.next_layer(layer + 1)) layers_.push_back(layer);
  }

  void announce(int layer, ops::ExpertMlpArgs args, std::span<const ops::RowRun> runs) override {
    if (args.kind == ops::RowKind::kDecode) {
      record(layer, args, 0, args.rows, step_sequences_);
    } else {
      for (const ops::RowRun& run : runs) {
        const int rows = std::min(run.rows, experts::kObservedPrefillRows);
        record(layer, args, run.first_row + run.rows - rows, rows, 1);
      }
    }
    store_->announce(layer, args, runs);
  }
  bool can_be_captured() const override { return false; }
  // A second lane would have a decoder, and so router outputs, of its own.
  int begin_step(const experts::StepSize& size) override {
    step_sequences_ = size.sequences;
    return store_->begin_step({size.rows, size.sequences, 1, size.ranked});
  }

  std::vector<experts::ExpertRead> first_reads() const override { return store_->first_reads(); }
  void start() override { store_->start(); }
  void run(int layer, ops::ExpertMlpArgs args) override { store_->run(layer, args); }
  void end_step() override { store_->end_step(); }
  void observe_rankings(std::span<const ops::RowRun> runs, std::span<const int32_t> rankings) override {
    store_->observe_rankings(runs, rankings);
  }
  void begin_prefill(int rows, int unread_rows) override { store_->begin_prefill(rows, unread_rows); }
  void end_prefill_layer() override { store_->end_prefill_layer(); }
  void end_prefill() override { store_->end_prefill(); }
  void lend(const memory::LentSlots& lent) override { store_->lend(lent); }
  const device::Arena* lendable_host_slots() override { return store_->lendable_host_slots(); }
  ExpertCounters counters() const override { return store_->counters(); }
  ExpertMap map() const override { return store_->map(); }
  std::vector<float> heat() const override { return store_->heat(); }
  void warm(std::span<const float> heat) override { store_->warm(heat); }

 private:
  // The rows keep their stride.
  template <typename T>
  std::vector<T> download(ops::View<const T> matrix) {
    std::vector<T> values(matrix.row(matrix.rows - 1) + matrix.width - matrix.data);
    device_.copy_now(values.data(), matrix.data, sizeof(T) * values.size());
    return values;
  }

  void record(int layer, const ops::ExpertMlpArgs& args, int first_row, int rows, int sequences) {
    if (!writer_) return;
    device_.synchronize();
    const RouterOutputs router = router_(args.kind, layer);
    const size_t stride = router.logit_terms.stride;
    const std::vector<float> terms = download(router.logit_terms.slice(first_row, rows));
    const std::vector<float> bias = download<float>({router.bias, 1, shape_.experts});
    const ops::View<const int32_t> picks{args.picks, args.rows, shape_.picks};
    experts::TraceRecord record{args.kind, static_cast<int>(std::ranges::find(layers_, layer) - layers_.begin()),
                                sequences, download(picks.slice(first_row, rows))};
    for (size_t row = 0; std::cmp_less(row, rows); ++row) {
      const auto score = [&](size_t expert) {
        return ops::router_score(&terms[row * stride + expert * ops::kRouterTerms]) + bias[expert];
      };
      const float last_pick = score(record.picks[(row + 1) * shape_.picks - 1]);
      for (int expert = 0; expert < shape_.experts; ++expert) {
        record.margins.push_back(to_bf16(score(expert) - last_pick));
      }
    }
    try {
      writer_->write(record, kMostTraceBytes);
    } catch (const Error& error) {
      log_warning(fmt::format("the routing trace ends here: {}", error.what()));
      writer_.reset();
    }
  }

  std::unique_ptr<ExpertStore> store_;
  device::Device& device_;
  RouterLookup router_;
  experts::TraceShape shape_;
  std::optional<experts::TraceWriter> writer_;
  std::vector<int> layers_;  // that have experts
  int step_sequences_ = 1;
};

}  // namespace

std::unique_ptr<experts::ExpertStore> record_routing(std::unique_ptr<experts::ExpertStore> store,
                                                     const experts::ExpertLayout& layout, device::Device& device,
                                                     RouterLookup router, const std::string& path) {
  if (layout.count() == 0) throw Error("this model has no routed experts, so there is no routing to record");
  auto recorder = std::make_unique<RecordingStore>(std::move(store), layout, device, std::move(router), path);
  log_warning(fmt::format(
      "recording routing to {}. It holds no text, but whoever has the weights may infer the conversations from it",
      path));
  return recorder;
}

}  // namespace sluice::model
