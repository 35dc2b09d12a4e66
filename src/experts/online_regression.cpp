#include "experts/online_regression.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace sluice::experts {
namespace {

constexpr double kRememberedBatches = 50;
// A text that repeats itself makes the chances all but certain, and leaves no curvature to temper the step that follows
// a surprise. These two keep such a step in bounds.
constexpr double kLeastVariance = 1e-3;
constexpr double kLongestStep = 1;

}  // namespace

float OnlineRegression::chance(const Features& features) const {
  return 1 / (1 + std::exp(-std::inner_product(weights_.begin(), weights_.end(), features.begin(), offset_)));
}

void OnlineRegression::add_example(const Features& features, float rate) {
  const double expected = chance(features);
  const double variance = std::max(expected * (1 - expected), kLeastVariance);
  for (int row = 0; row < kFeatures; ++row) {
    gradient_[row] += (rate - expected) * features[row];
    for (int column = 0; column < kFeatures; ++column) {
      curvature_[row][column] += variance * features[row] * features[column];
    }
  }
}

// Gauss-Jordan elimination needs no pivoting here, since the matrix is positive definite.
void OnlineRegression::end_batch() {
  std::array<Row, kFeatures> matrix = curvature_;
  Row step = std::exchange(gradient_, {});
  for (int row = 0; row < kFeatures; ++row) matrix[row][row] += 1;
  for (int pivot = 0; pivot < kFeatures; ++pivot) {
    for (int row = 0; row < kFeatures; ++row) {
      if (row == pivot) continue;
      const double factor = matrix[row][pivot] / matrix[pivot][pivot];
      for (int column = 0; column < kFeatures; ++column) matrix[row][column] -= factor * matrix[pivot][column];
      step[row] -= factor * step[pivot];
    }
  }
  for (int row = 0; row < kFeatures; ++row) step[row] /= matrix[row][row];
  const double length = std::sqrt(std::inner_product(step.begin(), step.end(), step.begin(), 0.0));
  for (int row = 0; row < kFeatures; ++row) {
    weights_[row] += static_cast<float>(step[row] / std::max(length / kLongestStep, 1.0));
    for (double& value : curvature_[row]) value *= 1 - 1 / kRememberedBatches;
  }
}

}  // namespace sluice::experts
