#include "ops/cpu/matmul.h"

#include <algorithm>

#include "ops/trellis.h"

namespace sluice::ops::cpu {
namespace {

// A GEMV task reads about this much, so that its cold start is a small part of it.
constexpr size_t kGemvTaskBytes = size_t{512} << 10;
constexpr int kTasksPerThread = 4;

using Block = std::array<float, kHadamardWidth>;

void hadamard(Block& values) {
  for (size_t stride = 1; stride < values.size(); stride *= 2) {
    for (size_t first = 0; first < values.size(); first += 2 * stride) {
      for (size_t i = first; i < first + stride; ++i) {
        const float low = values[i];
        values[i] = low + values[i + stride];
        values[i + stride] = low - values[i + stride];
      }
    }
  }
  for (float& value : values) value *= kHadamardScale;
}

float factor_at(const std::byte* factors, int index) {
  uint16_t half = 0;
  std::memcpy(&half, factors + index * sizeof half, sizeof half);
  return half_to_float(half);
}

// Calls task(row, its matrix, first column) for each block of `width` columns, in the rows that have a matrix.
template <typename Task>
void for_each_block(const Workspace& work, const LinearArgs& args, const RowSources& sources, int width,
                    const Task& task) {
  const int blocks = width / kHadamardWidth;
  work.for_each(int64_t{args.out.rows} * blocks, [&](int64_t index, int /*thread*/) {
    const int64_t row = index / blocks;
    const std::byte* start = sources.picks == nullptr ? args.weights.data : sources.slots[sources.picks[row]];
    if (start != nullptr) task(row, start + sources.matrix_offset, static_cast<int>(index % blocks) * kHadamardWidth);
  });
}

void rotate_inputs(const Workspace& work, const LinearArgs& args, const RowSources& sources, Bf16* rotated) {
  const MatrixShape& shape = args.weights.shape;
  for_each_block(work, args, sources, shape.columns, [&](int64_t row, const std::byte* matrix, int first) {
    const Bf16* input = args.input.row(row / sources.outputs_per_input) + first;
    for (int module = 0; module < shape.module_count(); ++module) {
      const std::byte* factors = matrix + shape.input_factors_offset(module);
      Block values;
      for (int i = 0; i < kHadamardWidth; ++i) values[i] = to_float(input[i]) * factor_at(factors, first + i);
      hadamard(values);
      Bf16* out = row_of(rotated, int64_t{module} * args.out.rows + row, shape.columns) + first;
      for (int i = 0; i < kHadamardWidth; ++i) out[rotated_place(i)] = {float_to_half(values[i])};
    }
  });
}

void rotate_sums(const Workspace& work, const LinearArgs& args, const RowSources& sources, const LinearArgs& matmul) {
  const MatrixShape& shape = args.weights.shape;
  const bool gated = args.output == LinearOutput::kSwiglu;
  const int width = args.out.width;
  for_each_block(work, args, sources, width, [&](int64_t row, const std::byte* matrix, int first) {
    const auto results_from = [&, factors = matrix + shape.output_factors_offset()](int column) {
      Block values;
      std::copy_n(matmul.out.as<float>().row(row) + column, values.size(), values.begin());
      hadamard(values);
      for (int i = 0; i < kHadamardWidth; ++i) values[i] *= factor_at(factors, column + i);
      return values;
    };
    Block results = results_from(first);
    if (gated) std::ranges::transform(results, results_from(width + first), results.begin(), args.swiglu);
    if (args.output == LinearOutput::kFloat) {
      std::ranges::copy(results, args.out.as<float>().row(row) + first);
    } else {
      std::ranges::transform(results, args.out.as<Bf16>().row(row) + first, to_bf16);
    }
  });
}

struct DecodeArrays {
  DecodeArrays(BumpAllocator& allocator, int64_t rows, int columns)
      : inputs(allocator.take<InputTile>(rows * (columns / kTileColumns))) {}

  InputTile* inputs;  // [tile][row]
};

struct PrefillArrays {
  PrefillArrays(BumpAllocator& allocator, int threads) : per_thread(allocator.take<GemmScratch>(threads)) {}

  GemmScratch* per_thread;
};

// Points `outs`, which must outlive the result, at the rows from `first_row` on.
Matmul part_of(const LinearArgs& args, int first_strip, int strips, int first_row, std::span<std::byte*> outs) {
  const auto rows = static_cast<int>(outs.size());
  for (int row = 0; row < rows; ++row) outs[row] = output_place(args, first_row + row, first_strip);
  return {args.weights, first_strip, strips, rows, args.output, args.swiglu, outs.data()};
}

void multiply_decode_rows(const Workspace& work, const LinearArgs& args) {
  const MatrixShape& shape = args.weights.shape;
  BumpAllocator allocator(work.memory);
  const DecodeArrays arrays(allocator, args.out.rows, shape.columns);
  work.for_each(args.out.rows, [&](int64_t row, int /*thread*/) {
    arrange_input(work, args.input.row(row), shape, arrays.inputs + row, args.out.rows);
  });

  const auto by_bytes = static_cast<int>(kGemvTaskBytes / shape.strip_bytes());
  const int strips_per_task = std::max(1, std::min(by_bytes, shape.strips() / (kTasksPerThread * work.pool.size())));
  const auto weights_of = [&](int64_t task) {
    return args.weights.data + task * strips_per_task * shape.strip_bytes();
  };
  work.for_each_reading(ceil_div(shape.strips(), strips_per_task), weights_of, [&](int64_t task, int /*thread*/) {
    const int first_strip = static_cast<int>(task) * strips_per_task;
    const int strips = std::min(strips_per_task, shape.strips() - first_strip);
    std::array<std::byte*, kGemvRows> outs{};
    for (int first_row = 0; first_row < args.out.rows; first_row += kGemvRows) {
      const int rows = std::min(kGemvRows, args.out.rows - first_row);
      const Matmul matmul = part_of(args, first_strip, strips, first_row, std::span(outs).first(rows));
      (is_ggml(shape.format) ? work.kernels.ggml_gemv : work.kernels.gemv)(matmul, arrays.inputs + first_row,
                                                                           args.out.rows);
    }
  });
}

void multiply_prefill_rows(const Workspace& work, const LinearArgs& args) {
  BumpAllocator allocator(work.memory);
  const PrefillArrays arrays(allocator, work.pool.size());
  const int64_t strip_groups = args.weights.shape.strips() / kGemmStrips;
  work.for_each(ceil_div(args.out.rows, kGemmRows) * strip_groups, [&](int64_t task, int thread) {
    const int first_strip = static_cast<int>(task % strip_groups) * kGemmStrips;
    const int first_row = static_cast<int>(task / strip_groups) * kGemmRows;
    const int rows = std::min(kGemmRows, args.out.rows - first_row);
    std::array<const Bf16*, kGemmRows> inputs{};
    for (int row = 0; row < rows; ++row) inputs[row] = args.input.row(first_row + row);
    std::array<std::byte*, kGemmRows> outs{};
    const Matmul matmul = part_of(args, first_strip, kGemmStrips, first_row, std::span(outs).first(rows));
    work.kernels.gemm(matmul, inputs.data(), arrays.per_thread[thread]);
  });
}

}  // namespace

void arrange_input(const Workspace& work, const Bf16* input, const MatrixShape& shape, InputTile* tiles,
                   int tile_stride) {
  const ColumnOrder& columns = work.kernels.column_order(shape.format);
  for (int tile = 0; tile < shape.tiles_per_strip(); ++tile, input += kTileColumns) {
    auto& out = row_of(tiles, tile, tile_stride)->values;
    if (is_rotated(shape.format)) {
      for (int place = 0; place < kTileColumns; ++place) out[place] = half_to_float(input[columns[place]].bits);
    } else {
      for (int place = 0; place < kTileColumns; ++place) out[place] = to_float(input[columns[place]]);
    }
  }
}

std::byte* output_place(const LinearArgs& args, int64_t row, int first_strip) {
  return output_as_bytes(args).row(row) + output_bytes(args.output, first_strip);
}

uint64_t rotation_scratch_bytes(const OpLimits& limits) {
  return bytes_taken_by<RotatedArrays>(most_rotated_counts(limits));
}

void multiply(const Workspace& work, const LinearArgs& args, const RowSources& sources,
              const MultiplyTiles& multiply_tiles) {
  if (!is_rotated(args.weights.shape.format)) return multiply_tiles(args, sources);
  BumpAllocator allocator(work.rotation_memory);
  const RotatedArrays arrays(allocator, rotated_counts(args));
  rotate_inputs(work, args, sources, arrays.inputs);
  const LinearArgs matmul = trellis_matmul(args, arrays.inputs, arrays.sums);
  for_each_trellis_part(matmul, false, [&](const LinearArgs& part, size_t offset) {
    multiply_tiles(part, {1, sources.matrix_offset + offset, sources.picks, sources.slots});
  });
  rotate_sums(work, args, sources, matmul);
}

uint64_t linear_scratch_bytes(const OpLimits& limits, int threads) {
  return std::max(bytes_taken_by<DecodeArrays>(limits.decode_rows, limits.widest_input),
                  bytes_taken_by<PrefillArrays>(threads));
}

void linear(const Workspace& work, const LinearArgs& args) {
  multiply(work, args, {}, [&work](LinearArgs part, const RowSources& sources) {
    part.weights.data += sources.matrix_offset;
    (part.kind == RowKind::kDecode ? multiply_decode_rows : multiply_prefill_rows)(work, part);
  });
}

}  // namespace sluice::ops::cpu
