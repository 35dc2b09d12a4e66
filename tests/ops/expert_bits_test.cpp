// Decode rows of experts in every format but EXL3 have one right answer, bit for bit, wherever they run.

#include <numeric>

#include "ops/support/checks.h"
#include "ops/support/weight_problems.h"
#include "support/labels.h"

namespace sluice::ops {
namespace {

// The five steps of ops/expert_mlp.h for a matrix's distinct rows, written without BlockQuantizer.
class IntegerMatmul {
 public:
  explicit IntegerMatmul(const StoredMatrix& stored)
      : format_(stored.format),
        codes_(stored.codes.rows, stored.columns),
        scales_(stored.codes.rows, stored.columns / 16),
        offsets_(stored.codes.rows, stored.columns / 16),
        output_scales_(stored.codes.rows, stored.output_scale) {
    for (int row = 0; row < codes_.rows; ++row) {
      for (int column = 0; column < codes_.width; ++column) {
        codes_[row][column] = static_cast<float>(stored.element(row, column));
        if (column % 16 != 0) continue;
        scales_[row][column / 16] = static_cast<float>(stored.block_scale(row, column));
        float& offset = offsets_[row][column / 16];
        if (is_ggml(format_)) offset = ggml_weight(format_, stored.codes[row], column).minimum;
        if (is_affine(format_)) offset = to_float(value_at<Bf16>(stored.biases[row], column / stored.group));
      }
      if (format_ != WeightFormat::kFp8) continue;
      output_scales_[row] = scales_[row][0];
      std::ranges::fill(scales_[row], 1);
    }
  }

  std::vector<float> operator()(std::span<const Bf16> input) const {
    Table<float> accumulators(codes_.rows, 16);
    for (int block = 0; block < scales_.width; ++block) {
      const size_t first = size_t{16} * block;
      float largest = is_ggml(format_) ? 0x1p-63F : 0x1p-95F;
      for (int i = 0; i < 16; ++i) largest = std::max(largest, std::abs(to_float(input[first + i])));
      const int shift = 13 - std::ilogb(largest);
      std::array<float, 16> integers{};
      for (int i = 0; i < 16; ++i) integers[i] = std::nearbyint(std::ldexp(to_float(input[first + i]), shift));
      const float step = std::ldexp(1.0F, -shift);
      const float total = std::accumulate(integers.begin(), integers.end(), 0.0F);
      for (int row = 0; row < codes_.rows; ++row) {
        const auto dot_from = [&](auto zero) {
          return static_cast<float>(std::inner_product(integers.begin(), integers.end(), &codes_[row][first], zero));
        };
        float& sum = accumulators[row][is_ggml(format_) ? 4 * (block / 16 % 4) + block % 4 : block % 16];
        if (format_ == WeightFormat::kNvfp4 || is_ggml(format_)) {
          sum += dot_from(0.0) * (scales_[row][block] * step);
          sum -= total * (offsets_[row][block] * step);
        } else {
          const float term = (dot_from(0.0F) * scales_[row][block] + total * offsets_[row][block]) * step;
          if (std::abs(term) >= 0x1p-103F) sum += term;
        }
      }
    }
    std::vector<float> sums(codes_.rows);
    for (int row = 0; row < codes_.rows; ++row) {
      for (int half = 8; half > 0; half /= 2) {
        for (int i = 0; i < half; ++i) accumulators[row][i] += accumulators[row][i + half];
      }
      sums[row] = accumulators[row][0] * output_scales_[row];
    }
    return sums;
  }

 private:
  WeightFormat format_;
  Table<float> codes_;
  Table<float> scales_;
  Table<float> offsets_;  // minimums or biases
  std::vector<float> output_scales_;
};

Table<float> written_arithmetic(const ExpertProblem& problem) {
  std::vector<std::array<IntegerMatmul, 3>> matmuls;
  matmuls.reserve(problem.experts.size());
  for (const auto& [gate_up, down] : problem.experts) {
    matmuls.push_back({IntegerMatmul(gate_up.stored), IntegerMatmul(gate_up.up.value()), IntegerMatmul(down.stored)});
  }
  const int width = problem.shape.hidden_width();
  Table<float> expected(problem.rows(), problem.picks.width * width);
  in_parallel(problem.rows(), [&](int row) {
    for (int pick = 0; pick < problem.picks.width; ++pick) {
      const auto& [gate, up, down] = matmuls[problem.distinct_expert(row, pick)];
      const std::vector<float> gates = gate(problem.input[row]);
      const std::vector<float> ups = up(problem.input[row]);
      std::vector<Bf16> inner(problem.shape.inner_width());
      for (size_t i = 0; i < inner.size(); ++i) {
        inner[i] = to_bf16(kModelSwiglu(gates[i % gates.size()], ups[i % ups.size()]));
      }
      const std::vector<float> sums = down(inner);
      for (int i = 0; i < width; ++i) expected[row][pick * width + i] = to_float(to_bf16(sums[i % sums.size()]));
    }
  });
  return expected;
}

// Rounding to bf16 hides most changes in the order of an fp32 sum. Where inputs repeat every kDistinctWeightRows
// blocks, as the inner values do, this makes each period undo the one before. Only the order's own rounding errors are
// left.
void make_sums_cancel(StoredMatrix& stored) {
  constexpr int kPeriod = kDistinctWeightRows;
  for (int row = 0; row < stored.codes.rows; ++row) {
    for (int block = 0; block < stored.scales.width; ++block) {
      if (block / kPeriod % 2 == 1) {
        stored.scales[row][block] = stored.scales[row][block - kPeriod];
        for (int i = 8 * block; i < 8 * block + 8; ++i)
          stored.codes[row][i] = stored.codes[row][i - 8 * kPeriod] ^ 0x88;
      } else if (block + kPeriod >= stored.scales.width) {
        stored.scales[row][block] = 0;
      }
    }
  }
}

// CUDA has other kernels for one row, for two to seven, and for more.
class ExpertBits : public BackendTest {
 protected:
  static void check(ExpertProblem& problem, std::initializer_list<int> row_counts) {
    const Table<float> expected = written_arithmetic(problem);
    for (const int rows : row_counts) {
      ASSERT_TRUE(same_bits(problem.run({RowKind::kDecode, counting(rows)}), expected, {"pick", problem.input.width}))
          << rows << " rows, widths " << problem.input.width << " and " << problem.shape.inner_width();
    }
  }
};

TEST_P(ExpertBits, ModelShape) {
  SLOW_UNDER_SANITIZERS();
  ExpertProblem problem(backend(), 40, {});
  check(problem, {1, 4, 5, 11, 40});
}

TEST_P(ExpertBits, WidthsThatFillTheAccumulatorsUnevenly) {
  for (const auto& [hidden, inner] : {std::pair{128, 128}, {256, 384}, {384, 256}, {1152, 640}}) {
    ExpertProblem problem(backend(), 70, {.hidden_width = hidden, .inner_width = inner, .experts = 6});
    check(problem, {1, 2, 3, 7, 8, 9, 17, 70});
  }
}

TEST_P(ExpertBits, OrderOfTheFirstSums) {
  ExpertProblem problem(backend(), 8, {});
  for (auto& expert : problem.experts) make_sums_cancel(expert.gate_up.stored);
  problem.upload_experts();
  for (int row = 0; row < problem.rows(); ++row) {
    for (int i = 0; i < problem.input.width; ++i) problem.input[row][i] = problem.input[row][i % kDistinctWeightRows];
  }
  check(problem, {1, 5, 8});
}

TEST_P(ExpertBits, OrderOfTheSecondSums) {
  ExpertProblem problem(backend(), 8, {});
  for (auto& expert : problem.experts) make_sums_cancel(expert.down.stored);
  problem.upload_experts();
  check(problem, {1, 5, 8});
}

TEST_P(ExpertBits, EveryScaleAndExtremeInputs) {
  ExpertProblem problem(backend(), 24, {.hidden_width = 512, .inner_width = 384, .experts = 6});
  Random random(3);
  for (auto& [gate_up, down] : problem.experts) {
    for (StoredMatrix* stored : {&gate_up.stored, &gate_up.up.value(), &down.stored}) {
      for (uint8_t& scale : stored->scales.values) scale = random.below(0x7F);
      stored->output_scale /= 32;
    }
  }
  problem.upload_experts();
  // Rows of: outliers, whose neighbours round; the largest integers; values around the lowest step; zeros; huge values.
  for (int row = 0; row < problem.rows(); ++row) {
    for (Bf16& value : problem.input[row]) {
      const float bell = to_float(value);
      const std::array extremes{std::ldexp(bell, 2 - random.below(18)), std::copysign(255.0F / 128, bell),
                                std::ldexp(bell, -92 - row / 2),        0.0F,
                                random.below(16) == 0 ? bell : -0.0F,   bell * 1e20F};
      value = to_bf16(extremes[row % extremes.size()]);
    }
  }
  check(problem, {7, 24});
}

TEST_P(ExpertBits, OneValueThatIsNotFiniteMakesItsRowNan) {
  for (const int rows : {3, 9}) {
    ExpertProblem problem(backend(), rows, {.hidden_width = 256, .inner_width = 128, .experts = 6});
    for (int row = 0; row < rows; row += 3) {
      problem.input[row][5] = to_bf16(INFINITY);
      problem.input[row + 1][255] = to_bf16(-INFINITY);
      problem.input[row + 2][100] = to_bf16(NAN);
    }
    const Table<float> got = problem.run(problem.all_rows());
    EXPECT_TRUE(same_bits(got, Table<float>(got.rows, got.width, to_float(to_bf16(NAN))))) << rows << " rows";
  }
}

// Many GPUs flush subnormal floats, and an output scale is the one step that can make them.
TEST_P(ExpertBits, OutputsThatAreSubnormal) {
  ExpertProblem problem(backend(), 8, {.hidden_width = 256, .inner_width = 128, .experts = 6});
  for (auto& expert : problem.experts) expert.down.stored.output_scale = 0x1.7p-126F;
  problem.upload_experts();
  for (Bf16& value : problem.input.values) value = to_bf16(to_float(value) * 0x1p-12F);
  const std::vector<float> outputs = written_arithmetic(problem).values;
  EXPECT_GT(std::ranges::count(outputs, FP_SUBNORMAL, [](float value) { return std::fpclassify(value); }), 100);
  check(problem, {1, 3, 8});
}

TEST_P(ExpertBits, EachOfGgmlsTypesInEachMatrixAndBesideNvfp4) {
  SLOW_UNDER_SANITIZERS();
  std::vector<WeightFormat> formats(kGgmlFormats.begin(), kGgmlFormats.end());
  formats.push_back(WeightFormat::kNvfp4);
  for (size_t index = 0; index < formats.size(); ++index) {
    SCOPED_TRACE(name_of(formats[index]));
    ExpertProblem problem(backend(), 6, {formats[index], formats[(index + 1) % formats.size()], 1024, 256, 5, 2});
    check(problem, {1, 6});
  }
}

// The first 256 weights of a row undo the last, so that only the rounding errors of the sums between them are left.
TEST_P(ExpertBits, OrderOfGgmlsSumsAndExtremeInputs) {
  SLOW_UNDER_SANITIZERS();
  constexpr int kLast = 8 * 256;  // these share accumulators with the first, and with those in the middle
  for (const WeightFormat format : {WeightFormat::kQ80, WeightFormat::kQ4K}) {
    ExpertProblem problem(backend(), 6, {format, format, kLast + 256, 256, 5, 2});
    for (auto& expert : problem.experts) {
      StoredMatrix& gate = expert.gate_up.stored;
      for (int row = 0; row < gate.codes.rows; ++row) {
        const std::span<uint8_t> bytes = gate.codes[row];
        std::ranges::copy(bytes.first(bytes.size() / 9), bytes.last(bytes.size() / 9).begin());
        for (int column = 0; column < 256; column += 32) {
          set_ggml_scales(format, bytes, column, 0x7123, 0x7456);
          set_ggml_scales(format, bytes, kLast + column, 0xF123, 0xF456);
        }
        for (int column = 256; column < kLast; column += 32) set_ggml_scales(format, bytes, column, 0x0003, 0x0011);
      }
    }
    problem.upload_experts();
    // Rows of: the usual values; the largest integers; values around the lowest step.
    for (int row = 0; row < problem.rows(); ++row) {
      for (int i = 0; i < problem.input.width; ++i) {
        const float bell = to_float(problem.input[row][i]);
        const std::array values{bell, std::copysign(255.0F / 128, bell), std::ldexp(bell, -58 - 2 * row)};
        problem.input[row][i] = i < kLast ? to_bf16(values[row % values.size()]) : problem.input[row][i - kLast];
      }
    }
    check(problem, {1, 6});
  }
}

constexpr std::array kBlockValueFormats{WeightFormat::kMxfp4,  WeightFormat::kBf16,    WeightFormat::kAffine3,
                                        WeightFormat::kMxfp8,  WeightFormat::kAffine4, WeightFormat::kFp8,
                                        WeightFormat::kAffine8};

TEST_P(ExpertBits, EachOtherFormatInEachMatrixAndBesideNvfp4AndGgmls) {
  SLOW_UNDER_SANITIZERS();
  std::vector<WeightFormat> formats(kBlockValueFormats.begin(), kBlockValueFormats.end());
  formats.insert(formats.end(), {WeightFormat::kQ4K, WeightFormat::kBf16, WeightFormat::kNvfp4});
  for (size_t index = 0; index < formats.size(); ++index) {
    SCOPED_TRACE(name_of(formats[index]));
    ExpertProblem problem(backend(), 18, {formats[index], formats[(index + 1) % formats.size()], 1280, 256, 5, 2});
    check(problem, {1, 18});
  }
}

// Each row's last third repeats its first, with the halves of each block swapped, and meets the opposite
// inputs. Those are far larger than the ones between, so rounding errors decide the outputs, within blocks too.
TEST_P(ExpertBits, OrderOfTheOtherFormatsSumsAndExtremeInputs) {
  SLOW_UNDER_SANITIZERS();
  for (const WeightFormat format : kBlockValueFormats) {
    SCOPED_TRACE(name_of(format));
    ExpertProblem problem(backend(), 8, {format, format, 1152, 128, 5, 2});
    for (auto& expert : problem.experts) {
      StoredMatrix& gate = expert.gate_up.stored;
      for (Table<uint8_t>* table : {&gate.codes, &gate.scales, &gate.biases}) {
        for (int row = 0; row < table->rows && table->width % 3 == 0; ++row)
          std::ranges::copy((*table)[row].first(table->width / 3), (*table)[row].last(table->width / 3).begin());
      }
      const int bytes = code_bits(format);  // of eight columns
      for (int row = 0; row < gate.codes.rows; ++row) {
        for (auto last = gate.codes[row].last(gate.codes.width / 3); !last.empty(); last = last.subspan(2 * bytes))
          std::ranges::swap_ranges(last.first(bytes), last.subspan(bytes, bytes));
      }
    }
    problem.upload_experts();
    // Rows of: the usual values; the largest integers; outliers; values whose terms are around the least.
    Random random(5);
    for (int row = 0; row < problem.rows(); ++row) {
      for (int i = 0; i < problem.input.width; ++i) {
        const float bell = to_float(problem.input[row][i]);
        const std::array values{bell, std::copysign(255.0F / 128, bell), std::ldexp(bell, -random.below(18)),
                                std::ldexp(bell, -96 - row)};
        const float value = values[row % values.size()] * (i < 384 && row % 4 != 3 ? 0x1p20F : 1);
        problem.input[row][i] = to_bf16(i < 768 ? value : -to_float(problem.input[row][(i - 768) ^ 8]));
      }
    }
    check(problem, {1, 8});
  }
}

TEST_P(ExpertBits, EveryMxScale) {
  SLOW_UNDER_SANITIZERS();
  for (const WeightFormat format : {WeightFormat::kMxfp4, WeightFormat::kMxfp8}) {
    ExpertProblem problem(backend(), 3, {format, format, 128, 128, 3, 3});
    for (int scale = 0; auto& expert : problem.experts) {
      for (int row = 0; row < kDistinctWeightRows; ++row)
        std::ranges::fill(expert.down.stored.scales[row], scale++ % (kMaxMxfp8ScaleByte + 1));
    }
    problem.upload_experts();
    check(problem, {3});
  }
}

SLUICE_ON_EACH_BACKEND(ExpertBits);

using ExpertBitsOnGpu = BackendTest;

TEST_P(ExpertBitsOnGpu, EqualTheCpus) {
  const std::unique_ptr<Backend> cpu = open_cpu_backend(platform::usable_cores());
  ExpertProblem on_gpu(backend(), 40, {});
  ExpertProblem on_cpu(*cpu, 40, {});
  EXPECT_TRUE(same_bits(on_gpu.run(on_gpu.all_rows()), on_cpu.run(on_cpu.all_rows()), {"pick", on_cpu.input.width}));
}

INSTANTIATE_TEST_SUITE_P(, ExpertBitsOnGpu, testing::Values("cuda", "hip", "vulkan"), backend_case_name);

}  // namespace
}  // namespace sluice::ops
