#include "model/head.h"

#include <algorithm>

#include "base/cutter.h"
#include "base/fail.h"

namespace sluice {
namespace {

int max_edits(int vocabulary) { return std::min(vocabulary, kMaxBiasedTokens + kMaxPenalizedTokens); }

uint64_t adjustment_bytes(int vocabulary, int rows) {
  Cutter cutter;
  cutter.take<LogitAdjustment>(1);
  cutter.take<uint32_t>(token_set_words(vocabulary));
  cutter.take<uint32_t>(token_set_words(vocabulary));
  cutter.take<TokenEdit>(max_edits(vocabulary));
  return rows * cutter.used();
}

}  // namespace

uint64_t Head::bytes_needed(const ModelConfig& config, int capacity) {
  return capacity * (sizeof(int32_t) + sizeof(Bf16) * config.hidden_width +
                     sizeof(float) * round_up(config.vocabulary, kWidthMultiple) + sizeof(SampleRequest) +
                     sizeof(SampleResult)) +
         2 * adjustment_bytes(config.vocabulary, capacity);  // with its twin, which on the CPU is in the same memory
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
      results_(backend.device(), capacity_),
      adjustments_(backend.device(), adjustment_bytes(config.vocabulary, capacity)) {}

void Head::assign(std::span<const SampleRequest> requests) {
  if (requests.empty() || requests.size() > capacity_) {
    fail("{} rows to sample, where 1 to {} fit", requests.size(), capacity_);
  }
  count_ = requests.size();
  std::copy(requests.begin(), requests.end(), requests_.host());
}

void Head::project(const Bf16* normed) {
  backend_.linear({.kind = RowKind::kReply,
                   .rows = static_cast<int>(count_),
                   .input = normed,
                   .weights = weights_,
                   .output = LinearOutput::kFloat,
                   .out = logits_.data(),
                   .out_stride = weights_.shape.rows});
}

void Head::project_rows(const Bf16* normed, std::span<const int32_t> rows) {
  std::copy_n(rows.begin(), count_, chosen_rows_.host());
  chosen_rows_.upload(0, count_);
  backend_.gather({normed, chosen_rows_.data(), static_cast<int>(count_), weights_.shape.columns, gathered_.data()});
  project(gathered_.data());
}

std::span<const SampleResult> Head::sample(const AdjustmentSource& source) {
  const LogitAdjustment* adjustments = source ? upload_adjustments(source()) : nullptr;
  backend_.sample({.rows = static_cast<int>(count_),
                   .logits = logits_.data(),
                   .logit_stride = weights_.shape.rows,
                   .vocabulary = vocabulary_,
                   .candidates = candidates_,
                   .requests = requests_.data(),
                   .results = results_.data(),
                   .adjustments = adjustments});
  results_.download(0, count_);
  backend_.device().synchronize();
  return {results_.host(), count_};
}

std::vector<float> Head::logits(int row) const {
  std::vector<float> values(vocabulary_);
  backend_.device().copy_now(values.data(), logits_.data() + ptrdiff_t{row} * weights_.shape.rows,
                             values.size() * sizeof(float));
  return values;
}

const LogitAdjustment* Head::upload_adjustments(std::span<const LogitAdjustment> adjustments) {
  if (std::ranges::none_of(adjustments, &LogitAdjustment::changes_anything)) return nullptr;
  if (adjustments.size() != count_) fail("{} adjustments for {} rows", adjustments.size(), count_);
  Cutter cutter(adjustments_.host());
  const auto stage = [&]<typename T>(const T* values, int count) -> const T* {
    if (values == nullptr) return nullptr;
    const size_t offset = cutter.used();
    std::copy_n(values, count, cutter.take<T>(count));
    return reinterpret_cast<const T*>(adjustments_.data() + offset);
  };
  auto* staged = cutter.take<LogitAdjustment>(count_);
  for (LogitAdjustment row : adjustments) {
    if (row.edit_count > max_edits(vocabulary_)) fail("{} tokens have a bias or a penalty", row.edit_count);
    row.allowed = stage(row.allowed, token_set_words(candidates_));
    row.repeated = stage(row.repeated, token_set_words(candidates_));
    row.edits = stage(row.edits, row.edit_count);
    *staged++ = row;
  }
  adjustments_.upload(0, cutter.used());
  return reinterpret_cast<const LogitAdjustment*>(adjustments_.data());
}

}  // namespace sluice
