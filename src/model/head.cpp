#include "model/head.h"

#include <algorithm>

#include "base/fail.h"

namespace sluice {

uint64_t Head::bytes_needed(const ModelConfig& config, int capacity) {
  return capacity *
         (sizeof(int32_t) + sizeof(Bf16) * config.hidden_width +
          sizeof(float) * round_up(config.vocabulary, kWidthMultiple) + sizeof(SampleRequest) + sizeof(SampleResult));
}

Head::Head(Backend& backend, const ModelConfig& config, const Matrix& weights, int candidates, int capacity)
    : backend_(backend),
      weights_(weights),
      vocabulary_(config.vocabulary),
      candidates_(candidates),
      capacity_(capacity),
      chosen_rows_(backend.device(), capacity_),
      gathered_(backend.device(), capacity_ * config.hidden_width),
      logits_(backend.device(), capacity_ * weights.shape.rows),
      requests_(backend.device(), capacity_),
      results_(backend.device(), capacity_) {}

void Head::assign(std::span<const SampleRequest> requests) {
  if (requests.empty() || requests.size() > capacity_) {
    fail("{} rows to sample, where 1 to {} fit", requests.size(), capacity_);
  }
  count_ = requests.size();
  std::copy(requests.begin(), requests.end(), requests_.host());
}

void Head::sample(const Bf16* normed) {
  const int rows = static_cast<int>(count_);
  backend_.linear({.kind = RowKind::kReply,
                   .rows = rows,
                   .input = normed,
                   .weights = weights_,
                   .output = LinearOutput::kFloat,
                   .out = logits_.data(),
                   .out_stride = weights_.shape.rows});
  backend_.sample({.rows = rows,
                   .logits = logits_.data(),
                   .logit_stride = weights_.shape.rows,
                   .vocabulary = vocabulary_,
                   .candidates = candidates_,
                   .requests = requests_.data(),
                   .results = results_.data()});
  results_.download(0, count_);
}

void Head::sample_rows(const Bf16* normed, std::span<const int32_t> rows) {
  std::copy_n(rows.begin(), count_, chosen_rows_.host());
  chosen_rows_.upload(0, count_);
  backend_.gather({normed, chosen_rows_.data(), static_cast<int>(count_), weights_.shape.columns, gathered_.data()});
  sample(gathered_.data());
}

}  // namespace sluice
