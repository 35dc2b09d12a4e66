#include "engine/self_test/checked_backend.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "base/fail.h"

namespace sluice::engine {
namespace {

// Of an output's root mean square. Sound kernels differ by their roundings to bf16, which come to a tenth of this.
constexpr double kLargestError = 0.02;
// Two blocks whose scores nearly tie may change places, which moves a few entries of a sorted list.
constexpr size_t kForgivenIndices = 4;

const char* name_of(ops::RowKind kind) { return kind == ops::RowKind::kDecode ? "decode" : "prefill"; }

template <typename Format>
std::string variant_of(Format format, ops::RowKind kind) {
  return fmt::format("{}, {}", name_of(format), name_of(kind));
}

template <typename T>
T value_at(std::span<const std::byte> bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

double as_double(float value) { return value; }
double as_double(Bf16 value) { return to_float(value); }

template <typename T>
std::string compare_numbers(std::span<const std::byte> got, std::span<const std::byte> expected) {
  double errors = 0;
  double squares = 0;
  for (size_t offset = 0; offset < got.size(); offset += sizeof(T)) {
    const double truth = as_double(value_at<T>(expected, offset));
    errors += std::pow(as_double(value_at<T>(got, offset)) - truth, 2);
    squares += truth * truth;
  }
  if (!std::isfinite(errors)) return "gives values that are not finite";
  if (errors <= kLargestError * kLargestError * squares) return {};
  return fmt::format("is {:.1f}% from the CPU's result", 100 * std::sqrt(errors / squares));
}

std::string compare_indices(std::span<const std::byte> got, std::span<const std::byte> expected) {
  const size_t count = got.size() / sizeof(int32_t);
  size_t wrong = 0;
  for (size_t offset = 0; offset < got.size(); offset += sizeof(int32_t)) {
    wrong += value_at<int32_t>(got, offset) != value_at<int32_t>(expected, offset) ? 1 : 0;
  }
  if (wrong <= kForgivenIndices + static_cast<size_t>(kLargestError * static_cast<double>(count))) return {};
  return fmt::format("differs from the CPU in {} of {} choices", wrong, count);
}

}  // namespace

std::string CheckedBackend::compare(Match match, std::span<const std::byte> got, std::span<const std::byte> expected) {
  if (std::ranges::equal(got, expected)) return {};
  if (match == Match::kExact) return "does not give the CPU's bits";
  if (match == Match::kMostIndices) return compare_indices(got, expected);
  return match == Match::kNearBf16 ? compare_numbers<Bf16>(got, expected) : compare_numbers<float>(got, expected);
}

void CheckedBackend::check(const char* subject, const std::string& variant, ops::View<const std::byte> output,
                           Match match) {
  const size_t width = output.width;
  const size_t stride = output.stride;
  std::vector<std::byte> extent((output.rows - 1) * stride + width);
  device().synchronize();
  device().copy_now(extent.data(), output.data, extent.size());
  std::vector<std::byte> got(output.rows * width);
  for (int row = 0; row < output.rows; ++row) std::memcpy(&got[row * width], &extent[row * stride], width);
  if (role_ == Role::kRecord) return record_.push_back(std::move(got));

  if (next_ == record_.size() || record_[next_].size() != got.size()) {
    fail("the model called {} on {}, and something else on the CPU", subject, description());
  }
  const std::vector<std::byte>& expected = record_[next_++];
  if (std::string& fault = faults_[{subject, variant}]; fault.empty()) fault = compare(match, got, expected);
  for (int row = 0; row < output.rows; ++row) std::memcpy(&extent[row * stride], &expected[row * width], width);
  device().copy_now(const_cast<std::byte*>(output.data), extent.data(), extent.size());
}

std::vector<SelfTestResult> CheckedBackend::results() const {
  std::vector<SelfTestResult> results;
  results.reserve(faults_.size());
  for (const auto& [name, fault] : faults_) results.push_back({name.first, name.second, fault});
  return results;
}

void CheckedBackend::gather(const ops::GatherArgs& args) {
  real_.gather(args);
  check("gather",
        args.table != nullptr       ? "BF16"
        : args.ggml.data != nullptr ? name_of(args.ggml.shape.format)
                                    : "affine",
        args.out.bytes(), Match::kNearBf16);
}

void CheckedBackend::add_norm(const ops::AddNormArgs& args) {
  real_.add_norm(args);
  check("add_norm", "the residual", args.residual.bytes(), Match::kNearBf16);
  check("add_norm", "the norm", args.normed.bytes(), Match::kNearBf16);
}

void CheckedBackend::linear(const ops::LinearArgs& args) {
  if (has_tower_) check("vision", "between matmuls", args.input.bytes(), Match::kNearBf16);
  real_.linear(args);
  check("linear", variant_of(args.weights.shape.format, args.kind), output_as_bytes(args),
        args.output == ops::LinearOutput::kFloat ? Match::kNearFloat : Match::kNearBf16);
}

// What it writes to the cache shows in attention.
void CheckedBackend::prepare_heads(const ops::PrepareHeadsArgs& args) {
  real_.prepare_heads(args);
  check("prepare_heads", variant_of(args.cache.format, args.rows.kind), args.projections.bytes(), Match::kNearBf16);
}

void CheckedBackend::select_blocks(const ops::SelectBlocksArgs& args) {
  real_.select_blocks(args);
  const ops::View<int32_t> selection{args.selection, args.rows.count, args.cache.kv_heads * args.rule.kept};
  check("select_blocks", variant_of(args.cache.format, args.rows.kind), selection.bytes(), Match::kMostIndices);
}

void CheckedBackend::attention(const ops::AttentionArgs& args) {
  real_.attention(args);
  const ops::View<Bf16> out{args.out, args.rows.count, args.queries.width};
  check("attention", variant_of(args.cache.format, args.rows.kind), out.bytes(), Match::kNearBf16);
}

void CheckedBackend::route(const ops::RouteArgs& args) {
  real_.route(args);
  check("route", "the picks", args.picks.bytes(), Match::kMostIndices);
  check("route", "their weights", args.pick_weights.bytes(), Match::kNearFloat);
}

void CheckedBackend::expert_mlp(const ops::ExpertMlpArgs& args) {
  real_.expert_mlp(args);
  const ops::View<Bf16> out{args.out, args.rows * args.picks_per_row, args.shape.hidden_width()};
  // The CPU computes such rows in the GPU's place.
  const bool is_exact = args.kind == ops::RowKind::kDecode && args.shape.decodes_in_integers();
  check("expert_mlp", variant_of(args.shape.down.format, args.kind), out.bytes(),
        is_exact ? Match::kExact : Match::kNearBf16);
}

void CheckedBackend::low_rank(const ops::LowRankArgs& args) {
  real_.adapter_ops().low_rank(args);
  const bool is_float = args.output == ops::UpdateOutput::kAddToFloat;
  check("low_rank", fmt::format("{}, {}", args.picks != nullptr ? "experts" : "dense", name_of(args.kind)),
        is_float ? args.out.as<float>().bytes() : args.out.as<Bf16>().bytes(),
        is_float ? Match::kNearFloat : Match::kNearBf16);
}

void CheckedBackend::activate(const ops::ActivateArgs& args) {
  real_.adapter_ops().activate(args);
  check("activate", "with an adapter's update", args.out.bytes(), Match::kNearBf16);
}

void CheckedBackend::sample(const ops::SampleArgs& args) {
  real_.sample(args);
  const ops::View<std::byte> results = ops::View<ops::SampleResult>{args.results, args.rows, 1}.bytes();
  check("sample", "the tokens", results.columns(offsetof(ops::SampleResult, token), sizeof(TokenId)), Match::kExact);
  check("sample", "their scores", results.columns(offsetof(ops::SampleResult, logprob), sizeof(float)),
        Match::kNearFloat);
}

void CheckedBackend::add_parts(const ops::AddPartsArgs& args) {
  real_.add_parts(args);
  check("add_parts", "of ranks", args.out.bytes(), Match::kNearBf16);
}

void CheckedBackend::copy_rows(const ops::CopyRowsArgs& args) {
  real_.copy_rows(args);
  check("copy_rows", "strided", args.to, Match::kExact);
}

}  // namespace sluice::engine
