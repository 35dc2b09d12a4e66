#pragma once

// Inputs of the operations that multiply by weights.

#include <optional>

#include "ops/call.h"

namespace sluice {

inline constexpr Swiglu kModelSwiglu{1.702F, 7.0F};

// A matrix repeats this many rows. Every output of the largest one can then be checked in fp64, and since the number is
// prime, no slip by tiles or strips lands on an equal row.
inline constexpr int kDistinctWeightRows = 61;

// Rows as a checkpoint stores them, and what the formats' definitions say they hold.
struct StoredMatrix {
  StoredMatrix(WeightFormat weight_format, int rows, int column_count);
  // Its sums over inputs of deviation 1 have a deviation near 4, and so fall on both sides of the activation's limit.
  static StoredMatrix random(WeightFormat format, int columns, Random& random);

  double element(int row, int column) const;
  double block_scale(int row, int column) const;
  Table<float> decode() const;  // without the output scale

  WeightFormat format;
  int columns;
  Table<uint8_t> codes;
  Table<uint8_t> scales;
  float output_scale = 1;
};

// A matrix whose row r is stored row r modulo their number. A gated one has the gate in `stored`.
struct Weights {
  static Weights random(const MatrixShape& shape, bool gated, Random& random);

  int outputs() const { return up ? shape.rows / 2 : shape.rows; }
  void upload(Device& device, std::byte* to) const;

  MatrixShape shape;
  StoredMatrix stored;
  std::optional<StoredMatrix> up;
};

class LinearProblem : public Problem {
 public:
  LinearProblem(Backend& backend, int rows, const MatrixShape& shape, LinearOutput output);
  LinearProblem(Backend& backend, int rows, Weights matrix, LinearOutput output);

  Table<float> run(const Batch& batch) override;
  void spoil(int row) override { fill_with_nan(input[row]); }

  const Weights weights;
  Table<Bf16> input;
  int out_padding = 0;

 private:
  template <typename T>
  Table<float> run_into(const Batch& batch);

  LinearOutput output_;
  Buffer packed_;
};

struct ExpertSizes {
  WeightFormat gate_up_format = WeightFormat::kNvfp4;
  WeightFormat down_format = WeightFormat::kNvfp4;
  int hidden_width = 6144;
  int inner_width = 3072;
  int experts = 128;
  int picks_per_row = 4;
};

// The slots share a few distinct experts. Every row picks the last slot, so n rows put n on one expert.
class ExpertProblem : public Problem {
 public:
  struct Expert {
    Weights gate_up;
    Weights down;
  };

  ExpertProblem(Backend& backend, int rows, const ExpertSizes& sizes);

  Table<float> run(const Batch& batch) override;
  void spoil(int row) override { fill_with_nan(input[row]); }
  void upload_experts();
  int distinct_expert(int row, int pick) const { return slot_contents_[picks[row][pick]]; }

  const ExpertShape shape;
  std::vector<Expert> experts;
  Table<Bf16> input;
  Table<int32_t> picks;

 private:
  std::vector<int> slot_contents_;
  std::vector<Buffer> packed_;
};

}  // namespace sluice
