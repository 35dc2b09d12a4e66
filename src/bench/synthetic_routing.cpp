#include "bench/synthetic_routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "base/numeric.h"

namespace sluice::bench {
namespace {

constexpr int kQuantileBits = 12;
constexpr int kQuantiles = 1 << kQuantileBits;

// Some random bits choose a quantile, so one hash gives several Gaussians.
float gaussian(uint64_t bits, int index) {
  static const std::array<float, kQuantiles> kTable = [] {
    std::array<float, kQuantiles> table{};
    for (int place = 0; place < kQuantiles; ++place) {
      double value = 0;
      for (int halvings = 0; halvings < 22; ++halvings) {
        const double step = std::ldexp(4.0, -halvings);
        value += std::erfc(-value / std::numbers::sqrt2) / 2 < (place + 0.5) / kQuantiles ? step : -step;
      }
      table[place] = static_cast<float>(value);
    }
    return table;
  }();
  return kTable[(bits >> (index * kQuantileBits)) % kQuantiles];
}

class Drift {
 public:
  explicit Drift(float tokens) : kept_(std::exp(-1 / tokens)), fresh_(std::sqrt(1 - kept_ * kept_)) {}
  float step(float& value, float noise) const { return value = kept_ * value + fresh_ * noise; }

 private:
  float kept_;
  float fresh_;
};

constexpr float kTopicVariance = 0.35F;

struct Terms {
  float fixed, slow, fast;
  float of_model;

  void change_topic(uint64_t bits) {
    fixed = std::sqrt(1 - kTopicVariance) * of_model + std::sqrt(kTopicVariance) * gaussian(bits, 0);
    slow = gaussian(bits, 1);
  }
};

}  // namespace

ForcedPicks synthetic_routing(const RoutingShape& shape, const RoutingScript& script, ThreadPool& pool, int variant) {
  const int positions = script.positions;
  ForcedPicks picks(positions, shape.layers, shape.picks, shape.experts - shape.picks, script.first_decoded);
  const Drift slow(235);
  const Drift fast(4.9F);
  pool.for_each(shape.layers, [&](int64_t layer, int /*thread*/) {
    uint64_t model_key = mix64(layer + 1);
    uint64_t key = mix64(model_key ^ mix64(script.conversation + 1));
    std::vector<Terms> terms(shape.experts);
    for (Terms& term : terms) {
      const float fixed = gaussian(mix64(++model_key), 0);
      const uint64_t bits = mix64(++key);
      term = {fixed, gaussian(bits, 0), gaussian(bits, 1), fixed};
    }

    std::vector<float> scores(shape.experts);
    std::vector<uint16_t> experts(shape.experts);
    std::iota(experts.begin(), experts.end(), 0);
    for (int position = 0; position < positions; ++position) {
      if (std::ranges::binary_search(script.topic_changes, position)) {
        for (Terms& term : terms) term.change_topic(mix64(++key));
      }
      std::ranges::transform(terms, scores.begin(), [&](Terms& term) {
        const uint64_t bits = mix64(++key);
        return 0.53F * term.fixed + 0.88F * slow.step(term.slow, gaussian(bits, 0)) +
               0.82F * fast.step(term.fast, gaussian(bits, 1)) +
               gaussian(variant == 0 ? bits : mix64(bits + variant), 2);
      });
      const std::span ranking = picks.ranking(position, static_cast<int>(layer));
      std::ranges::partial_sort(experts, experts.begin() + std::ssize(ranking), std::greater(),
                                [&](uint16_t expert) { return scores[expert]; });
      std::copy_n(experts.begin(), ranking.size(), ranking.begin());
    }
  });
  return picks;
}

}  // namespace sluice::bench
