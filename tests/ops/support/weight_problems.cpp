#include "ops/support/weight_problems.h"

#include <cmath>

#include "ops/pack.h"

namespace sluice::ops {
namespace {

constexpr int kDistinctExperts = 3;

double e2m1_value(int code) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

double e4m3_value(int code) {
  const int exponent = code >> 3 & 15;
  const int mantissa = code & 7;
  const double magnitude = exponent == 0 ? mantissa / 512.0 : (1 + mantissa / 8.0) * (1 << exponent) / 128;
  return (code & 0x80) != 0 ? -magnitude : magnitude;
}

// The stored rows, repeated to fill `count`.
struct RepeatedRows {
  RepeatedRows(const StoredMatrix& stored, int count) : output_scale(stored.output_scale), group(stored.group) {
    std::vector<int> order = counting(count);
    for (int& row : order) row %= stored.codes.rows;
    codes = stored.codes.select(order);
    scales = stored.scales.select(order);
    biases = stored.biases.select(order);
  }
  StoredRows view() const {
    return {reinterpret_cast<const std::byte*>(codes.values.data()),
            reinterpret_cast<const std::byte*>(scales.values.data()), output_scale,
            reinterpret_cast<const std::byte*>(biases.values.data()), group};
  }

  Table<uint8_t> codes;
  Table<uint8_t> scales;
  Table<uint8_t> biases;
  float output_scale;
  int group;
};

ExpertShape expert_shape(const ExpertSizes& sizes) {
  ExpertShape shape{{sizes.gate_up_format, 2 * sizes.inner_width, sizes.hidden_width},
                    {sizes.down_format, sizes.hidden_width, sizes.inner_width}};
  const auto [gate, up, down] = sizes.trellis_bits;
  if (sizes.gate_up_format == WeightFormat::kTrellis)
    shape.gate_up.modules = {{{sizes.inner_width, gate}, {sizes.inner_width, up}}};
  if (sizes.down_format == WeightFormat::kTrellis) shape.down.modules = {{{sizes.hidden_width, down}}};
  return shape;
}

// The scales have either sign, and the output scale brings the weights to that deviation.
void fill_ggml_blocks(StoredMatrix& matrix, float deviation, Random& random) {
  for (uint8_t& code : matrix.codes.values) code = random.below(256);
  for (int row = 0; row < matrix.codes.rows; ++row) {
    for (int column = 0; column < matrix.columns; column += 32) {
      const float d = random.between(0.001F, 0.003F) * (random.below(2) == 0 ? 1.0F : -1.0F);
      set_ggml_scales(matrix.format, matrix.codes[row], column, float_to_half(d),
                      float_to_half(d * mean_ggml_code(matrix.format)));
    }
  }
  double squares = 0;
  for (int column = 0; column < matrix.columns; ++column)
    squares += std::pow(matrix.weight(column % matrix.codes.rows, column), 2);
  matrix.output_scale = deviation / static_cast<float>(std::sqrt(squares / matrix.columns));
}

Weights seeded_weights(const MatrixShape& shape, bool gated) {
  Random random(shape.bytes());
  return Weights::random(shape, gated, random);
}

}  // namespace

StoredMatrix::StoredMatrix(WeightFormat weight_format, int rows, int column_count, int affine_group)
    : format(weight_format), columns(column_count), biases(rows, 0), group(affine_group) {
  switch (format) {
    case WeightFormat::kBf16:
      codes = {rows, columns * 2};
      scales = {rows, 0};
      break;
    case WeightFormat::kMxfp8:
      codes = {rows, columns};
      scales = {rows, columns / 32};
      break;
    case WeightFormat::kNvfp4:
      codes = {rows, columns / 2};
      scales = {rows, columns / 16};
      break;
    case WeightFormat::kMxfp4:
      codes = {rows, columns / 2};
      scales = {rows, columns / 32};
      break;
    case WeightFormat::kFp8:
      codes = {rows, columns};
      scales = {rows, 4};
      break;
    case WeightFormat::kAffine3:
    case WeightFormat::kAffine4:
    case WeightFormat::kAffine8:
      codes = {rows, columns * code_bits(format) / 8};
      biases = scales = {rows, 2 * columns / group};
      break;
    case WeightFormat::kTrellis:
      break;
    default:  // ggml's types
      codes = {rows, columns / kSuperblockColumns * traits_of(format).ggml_bytes};
      scales = {rows, 0};
  }
}

StoredMatrix StoredMatrix::random(WeightFormat format, int columns, Random& random) {
  StoredMatrix matrix(format, kDistinctWeightRows, columns, format == WeightFormat::kAffine4 ? 128 : 64);
  const float deviation = 4 / std::sqrt(static_cast<float>(columns));
  switch (format) {
    case WeightFormat::kBf16:
      std::memcpy(matrix.codes.values.data(), random.bf16s(kDistinctWeightRows, columns, deviation).values.data(),
                  matrix.codes.values.size());
      break;
    case WeightFormat::kMxfp8:  // codes have a deviation of 100
      for (uint8_t& code : matrix.codes.values) code = random.below(0x7F) | random.below(2) << 7;
      for (uint8_t& scale : matrix.scales.values) scale = 126 + std::ilogb(deviation / 100) + random.below(4);
      break;
    case WeightFormat::kNvfp4:  // codes times scales have a deviation of 10
      for (uint8_t& code : matrix.codes.values) code = random.below(256);
      for (uint8_t& scale : matrix.scales.values) scale = 0x30 + random.below(32);
      matrix.output_scale = deviation / 10 * random.between(0.7F, 1.4F);
      break;
    case WeightFormat::kMxfp4:  // codes have a deviation of 3
      for (uint8_t& code : matrix.codes.values) code = random.below(256);
      for (uint8_t& scale : matrix.scales.values) scale = 126 + std::ilogb(deviation / 3) + random.below(4);
      break;
    case WeightFormat::kFp8:
      for (uint8_t& code : matrix.codes.values) code = random.below(0x7F) | random.below(2) << 7;
      for (int row = 0; row < kDistinctWeightRows; ++row) {
        set_value(matrix.scales[row], 0, deviation / 100 * random.between(0.5F, 1.5F));
      }
      break;
    case WeightFormat::kAffine3:
    case WeightFormat::kAffine4:
    case WeightFormat::kAffine8: {
      for (uint8_t& code : matrix.codes.values) code = random.below(256);
      const auto levels = static_cast<float>(1 << code_bits(format));
      for (size_t group = 0; group < matrix.scales.values.size() / 2; ++group) {
        const float range = 3.5F * deviation * random.between(0.5F, 1.5F) * (random.below(2) == 0 ? 1.0F : -1.0F);
        set_value(matrix.scales.values, group, to_bf16(range / levels));
        set_value(matrix.biases.values, group, to_bf16(-range * random.between(0.4F, 0.6F)));
      }
      break;
    }
    case WeightFormat::kTrellis:
      break;
    default:
      fill_ggml_blocks(matrix, deviation, random);
  }
  return matrix;
}

double StoredMatrix::element(int row, int column) const {
  const std::span<const uint8_t> bytes = codes[row];
  const auto at = static_cast<size_t>(column);
  if (is_ggml(format)) return ggml_weight(format, bytes, column).code;
  if (format == WeightFormat::kMxfp8 || format == WeightFormat::kFp8) return e4m3_value(bytes[at]);
  if (format == WeightFormat::kNvfp4 || format == WeightFormat::kMxfp4) {
    return e2m1_value(at % 2 == 0 ? bytes[at / 2] & 15 : bytes[at / 2] >> 4);
  }
  if (is_affine(format)) {
    const size_t bits = code_bits(format);
    int code = 0;
    for (size_t bit = 0; bit < bits; ++bit) code |= (bytes[(at * bits + bit) / 8] >> (at * bits + bit) % 8 & 1) << bit;
    return code;
  }
  return to_float(Bf16{static_cast<uint16_t>(bytes[2 * at] | bytes[2 * at + 1] << 8)});
}

double StoredMatrix::block_scale(int row, int column) const {
  if (is_ggml(format)) return ggml_weight(format, codes[row], column).scale;
  if (format == WeightFormat::kMxfp8 || format == WeightFormat::kMxfp4)
    return std::ldexp(1.0, scales[row][column / 32] - 127);
  if (format == WeightFormat::kFp8) return value_at<float>(scales[row], 0);
  if (is_affine(format)) return to_float(value_at<Bf16>(scales[row], column / group));
  return format == WeightFormat::kNvfp4 ? e4m3_value(scales[row][column / 16]) : 1;
}

double StoredMatrix::weight(int row, int column) const {
  if (is_ggml(format)) return ggml_weight(format, codes[row], column).value();
  const double bias = is_affine(format) ? to_float(value_at<Bf16>(biases[row], column / group)) : 0;
  return element(row, column) * block_scale(row, column) + bias;
}

Table<float> StoredMatrix::decode() const {
  Table<float> values(codes.rows, columns);
  for (int row = 0; row < values.rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      values[row][column] = static_cast<float>(weight(row, column));
    }
  }
  return values;
}

Weights Weights::random(const MatrixShape& shape, bool gated, Random& random) {
  Weights weights{shape, StoredMatrix::random(shape.format, shape.columns, random)};
  weights.gated = gated;
  for (int module = 0; module < shape.module_count(); ++module) {
    weights.modules.emplace_back(shape.modules[module], shape.columns, random);
  }
  if (gated) weights.up = StoredMatrix::random(shape.format, shape.columns, random);
  return weights;
}

// Strips repeat as the rows do, so one period of them is packed and then copied down the matrix.
void Weights::upload(device::Device& device, std::byte* to) const {
  device.synchronize();
  if (!modules.empty()) return device.copy_now(to, pack_modules(shape, modules).data(), shape.bytes());
  const MatrixShape period{shape.format, std::min(shape.rows, stored.codes.rows * kStripRows), shape.columns};
  std::vector<std::byte> packed(period.bytes());
  if (up) {
    pack_gated_matrix(period, RepeatedRows(stored, period.rows / 2).view(), RepeatedRows(*up, period.rows / 2).view(),
                      packed.data());
  } else {
    pack_matrix(period, RepeatedRows(stored, period.rows).view(), packed.data());
  }
  const size_t scale_bytes = sizeof(float) * output_scales_per_strip(shape.format);
  for (int first = 0; first < shape.strips(); first += period.strips()) {
    const int strips = std::min(period.strips(), shape.strips() - first);
    device.copy_now(to + first * shape.strip_bytes(), packed.data(), strips * shape.strip_bytes());
    if (scale_bytes == 0) continue;
    device.copy_now(to + shape.output_scales_offset() + first * scale_bytes,
                    packed.data() + period.output_scales_offset(), strips * scale_bytes);
  }
}

LinearProblem::LinearProblem(Backend& backend, int rows, const MatrixShape& shape, LinearOutput output)
    : LinearProblem(backend, rows, seeded_weights(shape, output == LinearOutput::kSwiglu), output) {}

LinearProblem::LinearProblem(Backend& backend, int rows, Weights matrix, LinearOutput output)
    : Problem(backend, rows,
              {.hidden_width = matrix.shape.columns,
               .widest_input = matrix.modules.empty() ? 0 : matrix.shape.rows / 2,
               .vocabulary = matrix.shape.rows,
               .trellis = !matrix.modules.empty()}),
      weights(std::move(matrix)),
      input(Random(1).bf16s(rows, weights.shape.columns)),
      output_(output),
      packed_(device().allocate(weights.shape.bytes())) {
  weights.upload(device(), packed_.get());
}

template <typename T>
Table<float> LinearProblem::run_into(const Batch& batch) {
  Call call(device(), batch);
  const int stride = weights.outputs() + padding;
  const View<T> out = call.output<T>("out", weights.outputs(), stride);
  Table<Bf16> padded(input.rows, input.width + padding, kPoison);
  for (int row = 0; row < input.rows; ++row) std::ranges::copy(input[row], padded[row].begin());
  const LinearArgs args{.kind = batch.kind,
                        .input = call.input("input", padded).columns(0, input.width),
                        .weights = {weights.shape, packed_.get()},
                        .output = output_,
                        .swiglu = kModelSwiglu,
                        .out = out};
  call.run([&] { backend().linear(args); });
  return as_floats(call.read(out));
}

Table<float> LinearProblem::run(const Batch& batch) {
  return output_ == LinearOutput::kFloat ? run_into<float>(batch) : run_into<Bf16>(batch);
}

ExpertProblem::ExpertProblem(Backend& backend, int rows, const ExpertSizes& sizes)
    : Problem(
          backend, rows,
          {.hidden_width = sizes.hidden_width,
           .expert_width = sizes.inner_width,
           .experts = sizes.experts,
           .picks_per_row = sizes.picks_per_row,
           .trellis = sizes.gate_up_format == WeightFormat::kTrellis || sizes.down_format == WeightFormat::kTrellis}),
      shape(expert_shape(sizes)),
      picks(rows, sizes.picks_per_row) {
  Random random(2);
  for (int expert = 0; expert < kDistinctExperts; ++expert) {
    experts.push_back({Weights::random(shape.gate_up, true, random), Weights::random(shape.down, false, random)});
    packed_.push_back(device().allocate(shape.bytes()));
  }
  upload_experts();
  slot_contents_ = random.permutation(sizes.experts);
  for (int& expert : slot_contents_) expert %= kDistinctExperts;
  input = random.bf16s(rows, sizes.hidden_width);
  for (int row = 0; row < rows; ++row) {
    std::vector<int> chosen = random.permutation(sizes.experts - 1);
    chosen.insert(chosen.begin() + random.below(picks.width), sizes.experts - 1);
    std::copy_n(chosen.begin(), picks.width, picks[row].begin());
  }
}

void ExpertProblem::upload_experts() {
  for (size_t expert = 0; expert < experts.size(); ++expert) {
    experts[expert].gate_up.upload(device(), packed_[expert].get());
    experts[expert].down.upload(device(), packed_[expert].get() + shape.down_offset());
  }
}

Table<float> ExpertProblem::run(const Batch& batch) {
  std::vector<const std::byte*> slots(slot_contents_.size());
  std::ranges::transform(slot_contents_, slots.begin(), [&](int expert) { return packed_[expert].get(); });
  if (absent_expert >= 0) slots[absent_expert] = nullptr;
  Call call(device(), batch);
  const int width = picks.width * shape.hidden_width();
  const ExpertMlpArgs args{.kind = batch.kind,
                           .rows = batch.size(),
                           .input = call.input("input", input).data,
                           .picks = call.input("picks", picks).data,
                           .picks_per_row = picks.width,
                           .slots = call.constant("slots", slots),
                           .experts = static_cast<int>(slots.size()),
                           .shape = shape,
                           .swiglu = kModelSwiglu,
                           .out = call.output<Bf16>("out", width).data};
  call.run([&] { backend().expert_mlp(args); });
  return as_floats(call.read(args.out, width));
}

}  // namespace sluice::ops
