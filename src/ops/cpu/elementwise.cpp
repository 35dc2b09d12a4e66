#include <algorithm>
#include <cstring>
#include <functional>

#include "base/units.h"
#include "ops/cpu/norm.h"
#include "ops/cpu/operations.h"

namespace sluice::ops::cpu {
namespace {

void route_row(const RouteArgs& args, int64_t row) {
  const float* terms = args.logit_terms.row(row);
  std::array<float, kMaxExperts> scores;
  std::array<uint64_t, kMaxExperts> keys;
  for (int expert = 0; expert < args.experts; ++expert) {
    scores[expert] = router_score(row_of(terms, expert, kRouterTerms));
    keys[expert] = ranking_key(scores[expert] + args.bias[expert], expert);
  }
  std::partial_sort(keys.begin(), keys.begin() + args.picks.width, keys.begin() + args.experts, std::greater());

  int32_t* picks = args.picks.row(row);
  float total = 0;
  for (int i = 0; i < args.picks.width; ++i) {
    picks[i] = ranked_index(keys[i]);
    total += scores[picks[i]];
  }
  float* weights = args.pick_weights.row(row);
  for (int i = 0; i < args.picks.width; ++i) {
    const float weight = args.scale * (scores[picks[i]] / (total + kRouteSumGuard));
    picks[i] = args.own_place(picks[i]);
    weights[i] = picks[i] == args.own_experts ? 0 : weight;
  }
}

void add_update(const AddNormArgs& args, int64_t row) {
  const int picks = args.pick_weights.width;
  for (int first = 0; first < args.residual.width; first += kWidthMultiple) {
    std::array<float, kWidthMultiple> update{};
    for (int pick = 0; pick < picks; ++pick) {
      const Bf16* output = args.pick_outputs.row(row * picks + pick) + first;
      const float weight = args.pick_weights.row(row)[pick];
      for (int i = 0; i < kWidthMultiple; ++i) update[i] += weight * to_float(output[i]);
    }
    const Bf16* delta = args.delta.row(row) + first;
    Bf16* residual = args.residual.row(row) + first;
    for (int i = 0; i < kWidthMultiple; ++i) {
      residual[i] = to_bf16(to_float(residual[i]) + (update[i] + to_float(delta[i])));
    }
  }
}

}  // namespace

void gather(const Workspace& work, const GatherArgs& args) {
  work.for_each(args.out.rows, [&](int64_t row, int /*thread*/) {
    if (args.indices[row] < 0) return;
    const size_t start = static_cast<size_t>(args.indices[row]) * args.out.width;
    Bf16* out = args.out.row(row);
    if (args.table != nullptr) {
      std::copy_n(args.table + start, args.out.width, out);
    } else if (args.ggml.data != nullptr) {
      work.kernels.ggml_row(args.ggml, args.indices[row], out);
    } else {
      for (int column = 0; column < args.out.width; ++column) out[column] = args.affine[start + column];
    }
  });
}

void add_norm(const Workspace& work, const AddNormArgs& args) {
  work.for_each(args.residual.rows, [&](int64_t row, int /*thread*/) {
    if (args.delta.data != nullptr) add_update(args, row);
    const Bf16* residual = args.residual.row(row);
    const float root = root_mean_square(residual, args.residual.width, args.epsilon);
    Bf16* out = args.normed.row(row);
    for (int i = 0; i < args.residual.width; ++i) out[i] = to_bf16(normed(residual[i], root, args.weight[i]));
  });
}

void add_parts(const Workspace& work, const AddPartsArgs& args) {
  constexpr int kSpan = 1024;
  const int spans = ceil_div(args.out.width, kSpan);
  work.for_each(int64_t{args.out.rows} * spans, [&](int64_t task, int /*thread*/) {
    const int64_t row = task / spans;
    const int first = static_cast<int>(task % spans) * kSpan;
    const int count = std::min(kSpan, args.out.width - first);
    std::array<float, kSpan> sums{};
    const auto add = [&](float weight, const Bf16* values) {
      for (int i = 0; i < count; ++i) sums[i] += weight * to_float(values[first + i]);
    };
    for (int64_t part = row * args.count; part < (row + 1) * args.count; ++part) {
      const float weight = args.weights == nullptr ? 1 : args.weights[part];
      if (weight != 0) add(weight, args.parts.row(part));
    }
    if (args.last.data != nullptr) add(1, args.last.row(row));
    Bf16* out = args.out.row(row) + first;
    for (int i = 0; i < count; ++i) out[i] = to_bf16(sums[i]);
  });
}

void copy_rows(const CopyRowsArgs& args) {
  for (int row = 0; row < args.to.rows; ++row) {
    if (args.from.data == nullptr) {
      std::memset(args.to.row(row), 0, args.to.width);
    } else {
      std::memcpy(args.to.row(row), args.from.row(row), args.to.width);
    }
  }
}

void route(const Workspace& work, const RouteArgs& args) {
  work.for_each(args.picks.rows, [&](int64_t row, int /*thread*/) { route_row(args, row); });
}

// One byte of each cache line is enough to bring it in.
void read_memory(const Workspace& work, std::span<const std::byte> memory) {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kAheadBytes = 4096;
  work.for_each(static_cast<int64_t>(ceil_div<uint64_t>(memory.size(), kMiB)), [&](int64_t piece, int /*thread*/) {
    const size_t end = std::min<size_t>((piece + 1) * kMiB, memory.size());
    for (size_t offset = piece * kMiB; offset < end; offset += kLineBytes) {
      __builtin_prefetch(&memory[std::min(offset + kAheadBytes, end - 1)], 0, 2);
      [[maybe_unused]] const std::byte value = *static_cast<const volatile std::byte*>(&memory[offset]);
    }
  });
}

}  // namespace sluice::ops::cpu
