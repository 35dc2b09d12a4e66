#pragma once

// Inputs of the operations that multiply by weights.

#include <cstring>
#include <optional>

#include "ops/support/call.h"
#include "ops/support/stored_ggml.h"
#include "ops/support/stored_trellis.h"

namespace sluice::ops {

inline constexpr Swiglu kModelSwiglu{1.702F, 7.0F};

// A matrix repeats this many rows. Every output of the largest one can then be checked in fp64, and since the number is
// prime, no slip by tiles or strips lands on an equal row.
inline constexpr int kDistinctWeightRows = 61;

template <typename T>
T value_at(std::span<const uint8_t> bytes, size_t index) {
  T value{};
  std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

template <typename T>
void set_value(std::span<uint8_t> bytes, size_t index, T value) {
  std::memcpy(&bytes[index * sizeof value], &value, sizeof value);
}

// Rows as a checkpoint stores them, and what the formats' definitions say they hold.
struct StoredMatrix {
  StoredMatrix(WeightFormat weight_format, int rows, int column_count, int affine_group = 64);
  // Its sums over inputs of deviation 1 have a deviation near 4, and so fall on both sides of the activation's limit.
  static StoredMatrix random(WeightFormat format, int columns, Random& random);

  double element(int row, int column) const;
  double block_scale(int row, int column) const;
  double weight(int row, int column) const;
  Table<float> decode() const;  // without the output scale

  WeightFormat format;
  int columns;
  Table<uint8_t> codes;
  Table<uint8_t> scales;
  Table<uint8_t> biases;
  int group;
  float output_scale = 1;
};

// A matrix whose row r is stored row r modulo their number. A gated one has the gate in `stored`. A trellis matrix
// has `modules` in their place, and repeats nothing.
struct Weights {
  static Weights random(const MatrixShape& shape, bool gated, Random& random);

  int outputs() const { return gated ? shape.rows / 2 : shape.rows; }
  int distinct_outputs() const { return modules.empty() ? stored.codes.rows : outputs(); }
  void upload(device::Device& device, std::byte* to) const;

  MatrixShape shape;
  StoredMatrix stored;
  std::optional<StoredMatrix> up;
  bool gated = false;
  std::vector<StoredTrellis> modules;
};

class LinearProblem : public Problem {
 public:
  LinearProblem(Backend& backend, int rows, const MatrixShape& shape, LinearOutput output);
  LinearProblem(Backend& backend, int rows, Weights matrix, LinearOutput output);

  Table<float> run(const Batch& batch) override;
  void spoil(int row) override { fill_with_nan(input[row]); }

  const Weights weights;
  Table<Bf16> input;
  int padding = 0;  // values between rows, of both the input and the output

 private:
  template <typename T>
  Table<float> run_into(const Batch& batch);

  LinearOutput output_;
  device::Buffer packed_;
};

struct ExpertSizes {
  WeightFormat gate_up_format = WeightFormat::kNvfp4;
  WeightFormat down_format = WeightFormat::kNvfp4;
  int hidden_width = 6144;
  int inner_width = 3072;
  int experts = 128;
  int picks_per_row = 4;
  std::array<int, 3> trellis_bits{3, 3, 3};  // of gate, up and down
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
  int absent_expert = -1;  // its slot is null

 private:
  std::vector<int> slot_contents_;
  std::vector<device::Buffer> packed_;
};

}  // namespace sluice::ops
