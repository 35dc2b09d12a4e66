#pragma once

#include <array>

namespace sluice::experts {

// A logistic regression that keeps learning. Each batch of examples gives one step of Newton's method, with the
// curvature of the earlier batches standing in for them, so none has to be kept.
class OnlineRegression {
 public:
  static constexpr int kFeatures = 6;
  using Features = std::array<float, kFeatures>;

  OnlineRegression(const Features& weights, float offset) : weights_(weights), offset_(offset) {}

  float chance(const Features& features) const;
  // `rate`, from 0 to 1, is how often the event came.
  void add_example(const Features& features, float rate);
  void end_batch();

 private:
  using Row = std::array<double, kFeatures>;

  Features weights_;
  float offset_;
  Row gradient_{};
  std::array<Row, kFeatures> curvature_{};
};

}  // namespace sluice::experts
