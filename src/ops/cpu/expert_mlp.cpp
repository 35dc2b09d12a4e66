// A call's picks are sorted by expert and cut into batches, so that an expert's weights are read once for all the rows
// of a batch. One parallel loop then does every batch's gated matmul, and another every down matmul.

#include <algorithm>
#include <numeric>

#include "ops/cpu/low_rank.h"
#include "ops/cpu/matmul.h"

namespace sluice::ops::cpu {
namespace {

// A lone miss is one expert for all the threads, so tasks are short enough to end together.
constexpr int kIntegerTaskStrips = 2;
constexpr int kQuantizeTaskTiles = 8;
static_assert(kWidthMultiple % (kIntegerTaskStrips * kStripRows) == 0);
static_assert(kDividedColumns % (kIntegerTaskStrips * kHalfStripRows) == 0);
static_assert(kDividedRows % (kIntegerTaskStrips * kStripRows) == 0);

struct Batch {
  const std::byte* expert = nullptr;
  std::span<const int32_t> picks;  // each is row * picks_per_row + i
};

struct BatchArrays {
  BatchArrays(BumpAllocator& allocator, int64_t picks)
      : sorted_picks(allocator.take<int32_t>(picks)), batches(allocator.take<Batch>(picks)) {}

  int32_t* sorted_picks;
  Batch* batches;
};

struct IntegerArrays : BatchArrays {
  IntegerArrays(BumpAllocator& allocator, int64_t rows, int picks_per_row, int hidden_width, int inner_width)
      : BatchArrays(allocator, rows * picks_per_row),
        inputs(allocator.take<QuantizedTile>(rows * (hidden_width / kTileColumns))),
        inner(allocator.take<Bf16>(rows * picks_per_row * inner_width)),
        inner_tiles(allocator.take<QuantizedTile>(rows * picks_per_row * (inner_width / kTileColumns))) {}

  QuantizedTile* inputs;       // [row][tile]
  Bf16* inner;                 // [pick][inner width]
  QuantizedTile* inner_tiles;  // [pick][tile]
};
static_assert(sizeof(GgmlInputTile) <= sizeof(QuantizedTile), "ggml's types use the same arrays");
static_assert(sizeof(FloatBlocksTile) <= sizeof(QuantizedTile), "and so do the other formats");

struct FloatArrays : BatchArrays {
  FloatArrays(BumpAllocator& allocator, int64_t picks, int64_t decode_picks, int hidden_width, int inner_width,
              int threads)
      : BatchArrays(allocator, picks),
        inner(allocator.take<Bf16>(picks * inner_width)),
        decode_inputs(allocator.take<InputTile>(decode_picks * (std::max(hidden_width, inner_width) / kTileColumns))),
        per_thread(allocator.take<GemmScratch>(threads)) {}

  Bf16* inner;               // [pick][inner width]
  InputTile* decode_inputs;  // [tile][sorted pick]
  GemmScratch* per_thread;
};

struct GridArrays : BatchArrays {
  GridArrays(BumpAllocator& allocator, int64_t picks, int widest_input, int inner_width)
      // Rows that are a multiple of 4 KiB apart would share their sets of the first-level cache.
      : BatchArrays(allocator, picks),
        stride(widest_input + kTileColumns),
        integers(allocator.take<int16_t>(picks * stride)),
        rows(allocator.take<GridRow>(picks)),
        inner(allocator.take<Bf16>(picks * inner_width)) {}

  int stride;
  int16_t* integers;
  GridRow* rows;
  Bf16* inner;
};

std::span<const Batch> make_batches(const ExpertMlpArgs& args, int most_rows, const BatchArrays& arrays) {
  const int picks = args.rows * args.picks_per_row;
  std::array<int32_t, kMaxExperts + 1> starts{};
  for (int pick = 0; pick < picks; ++pick) ++starts[args.picks[pick] + 1];
  std::partial_sum(starts.begin(), starts.begin() + args.experts + 1, starts.begin());

  size_t count = 0;
  for (int expert = 0; expert < args.experts; ++expert) {
    if (args.slots[expert] == nullptr) continue;
    for (int first = starts[expert]; first < starts[expert + 1]; first += most_rows) {
      const size_t rows = std::min(most_rows, starts[expert + 1] - first);
      arrays.batches[count++] = {args.slots[expert], {arrays.sorted_picks + first, rows}};
    }
  }
  for (int pick = 0; pick < picks; ++pick) arrays.sorted_picks[starts[args.picks[pick]]++] = pick;
  return {arrays.batches, count};
}

// Calls task(matmul, picks, thread) for each batch and each `strips` strips. The task supplies matmul.outs.
template <typename Task>
void for_each_part(const Workspace& work, std::span<const Batch> batches, const LinearArgs& args, size_t matrix_offset,
                   int strips, const Task& task) {
  const int parts = args.weights.shape.strips() / strips;
  const auto weights_of = [&](int64_t index) {
    return batches[index / parts].expert + matrix_offset +
           (index % parts * strips + strips / 2) * args.weights.shape.strip_bytes();
  };
  work.for_each_reading(std::ssize(batches) * parts, weights_of, [&](int64_t index, int thread) {
    const Batch& batch = batches[index / parts];
    const Matmul matmul{.weights = {args.weights.shape, batch.expert + matrix_offset},
                        .first_strip = static_cast<int>(index % parts) * strips,
                        .strips = strips,
                        .rows = static_cast<int>(batch.picks.size()),
                        .output = args.output,
                        .swiglu = args.swiglu};
    task(matmul, batch.picks, thread);
  });
}

template <typename Multiply>
void run_adapted(const Workspace& work, const ExpertMlpArgs& args, const Multiply& multiply_stage) {
  run_adapted_experts(args, multiply_stage, [&](const ActivateArgs& activation) { activate(work, activation); });
}

void quantize_tile(WeightFormat format, const Bf16* inputs, GgmlInputTile& out) {
  for (int t = 0; t < kTileColumns / ggml::kCellColumns; ++t, inputs += ggml::kCellColumns) {
    uint32_t largest = 0;
    for (int i = 0; i < ggml::kCellColumns; ++i) largest = std::max<uint32_t>(largest, inputs[i].bits & 0x7FFF);
    const BlockQuantizer quantizer = ggml_quantizer(largest);
    int32_t total = 0;
    for (int place = 0; place < ggml::kCellColumns; ++place) {
      const int32_t integer = quantizer.integer(inputs[cell_column(format, place)]);
      auto& pairs = out.integers[place / 4 * 2 + place % 2];
      pairs[4 * t + place / 2 % 2] = pairs[4 * t + 2 + place / 2 % 2] = static_cast<int16_t>(integer);
      total += integer;
    }
    out.total[2 * t] = out.total[2 * t + 1] = static_cast<float>(total);
    out.step[2 * t] = out.step[2 * t + 1] = 2 * quantizer.step();
  }
}

void quantize_tile(WeightFormat /*format*/, const Bf16* inputs, QuantizedTile& out) {
  for (int t = 0; t < kTileColumns / kNvfp4Block; ++t, inputs += kNvfp4Block) {
    uint32_t largest = 0;
    for (int i = 0; i < kNvfp4Block; ++i) largest = std::max<uint32_t>(largest, inputs[i].bits & 0x7FFF);
    const BlockQuantizer quantizer(largest);
    std::array<int32_t, kNvfp4Block> integers{};
    for (int i = 0; i < kNvfp4Block; ++i) integers[i] = quantizer.integer(inputs[i]);

    for (int place = 2 * t; place < 2 * t + 2; ++place) {
      for (int quad = 0; quad < 4; ++quad) {
        for (int byte = 0; byte < 4; ++byte) {
          const int32_t integer = integers[8 * (quad / 2) + nibble_column(2 * byte + quad % 2)];
          out.low[quad][4 * place + byte] = static_cast<int8_t>(integer);
          out.high[quad][4 * place + byte] = static_cast<int8_t>((integer + 128) >> 8);
        }
      }
      out.correction[place] = -QuantizedTile::kCodeBias * std::accumulate(integers.begin(), integers.end(), 0);
      out.step[place] = quantizer.step() / kE4m3ViaF16Factor;
    }
  }
}

void quantize_tile(WeightFormat /*format*/, const Bf16* inputs, FloatBlocksTile& out) {
  for (int t = 0; t < kTileColumns / kNvfp4Block; ++t, inputs += kNvfp4Block) {
    const auto magnitude = [](Bf16 input) { return input.bits & 0x7FFF; };
    const BlockQuantizer quantizer(magnitude(std::ranges::max(std::span(inputs, kNvfp4Block), {}, magnitude)));
    float total = 0;
    for (int i = 0; i < kNvfp4Block; ++i)
      total += out.integers[i][t] = static_cast<float>(quantizer.integer(inputs[i]));
    out.total[t] = total;
    out.step[t] = 2 * quantizer.step();
  }
}

// Quantises the rows of `values` for which `wanted` holds.
template <typename Wanted, typename Tile>
void quantize_rows(const Workspace& work, WeightFormat format, View<const Bf16> values, const Wanted& wanted,
                   Tile* out) {
  const int tiles_per_row = values.width / kTileColumns;
  const int parts = ceil_div(tiles_per_row, kQuantizeTaskTiles);
  work.for_each(int64_t{values.rows} * parts, [&](int64_t index, int /*thread*/) {
    const int64_t row = index / parts;
    if (!wanted(row)) return;
    const int first = static_cast<int>(index % parts) * kQuantizeTaskTiles;
    for (int tile = first; tile < std::min(first + kQuantizeTaskTiles, tiles_per_row); ++tile) {
      quantize_tile(format, row_of(values.row(row), tile, kTileColumns), out[row * tiles_per_row + tile]);
    }
  });
}

// Computes the outputs for which wanted(expert, whether the matmul is the gated one, output) holds.
template <typename Wanted>
void run_in_integers(const Workspace& work, const ExpertMlpArgs& args, const Wanted& wanted) {
  BumpAllocator allocator(work.memory);
  const IntegerArrays arrays(allocator, args.rows, args.picks_per_row, args.shape.hidden_width(),
                             args.shape.inner_width());
  const auto batches = make_batches(args, kGemvRows, arrays);

  const auto run_kernel = [&]<typename Tile>(auto kernel, const LinearArgs& stage, size_t offset, Tile* quantized) {
    const int picks_per_input = stage.out.rows / stage.input.rows;
    const int tiles = stage.weights.shape.tiles_per_strip();
    const auto served = [&](int64_t row) {
      return std::ranges::any_of(std::span(row_of(args.picks, row, picks_per_input), picks_per_input),
                                 [&](int32_t expert) { return args.slots[expert] != nullptr; });
    };
    quantize_rows(work, stage.weights.shape.format, stage.input, served, quantized);
    const bool gated = stage.output == LinearOutput::kSwiglu;
    const auto task = [&](Matmul matmul, std::span<const int32_t> picks, int /*thread*/) {
      if (!wanted(args.picks[picks.front()], gated, matmul.first_strip * (gated ? kHalfStripRows : kStripRows))) return;
      std::array<const Tile*, kGemvRows> inputs{};
      std::array<std::byte*, kGemvRows> outs{};
      for (size_t i = 0; i < picks.size(); ++i) {
        inputs[i] = row_of(quantized, picks[i] / picks_per_input, tiles);
        outs[i] = output_place(stage, picks[i], matmul.first_strip);
      }
      matmul.outs = outs.data();
      kernel(matmul, inputs.data());
    };
    for_each_part(work, batches, stage, offset, kIntegerTaskStrips, task);
  };
  const auto run_stage = [&](const LinearArgs& stage, size_t offset, QuantizedTile* quantized) {
    if (has_block_values(stage.weights.shape.format))
      return run_kernel(work.kernels.block_gemv, stage, offset, reinterpret_cast<FloatBlocksTile*>(quantized));
    if (!is_ggml(stage.weights.shape.format)) return run_kernel(work.kernels.integer_gemv, stage, offset, quantized);
    run_kernel(work.kernels.ggml_integer_gemv, stage, offset, reinterpret_cast<GgmlInputTile*>(quantized));
  };
  if (args.is_adapted()) {
    return run_adapted(work, args, [&](const LinearArgs& stage, size_t offset) {
      run_stage(stage, offset, offset == 0 ? arrays.inputs : arrays.inner_tiles);
    });
  }
  if (args.part == ExpertPart::kDown) return run_stage(down_matmul(args, args.input), 0, arrays.inner_tiles);
  if (args.part == ExpertPart::kGated) return run_stage(gated_matmul(args, args.out), 0, arrays.inputs);
  run_stage(gated_matmul(args, arrays.inner), 0, arrays.inputs);
  run_stage(down_matmul(args, arrays.inner), args.shape.down_offset(), arrays.inner_tiles);
}

void run_in_integers(const Workspace& work, const ExpertMlpArgs& args) {
  const DividedExpert divided = args.divided != nullptr ? *args.divided : DividedExpert{};
  run_in_integers(work, args, [&](int expert, bool gated, int output) {
    return gated ? output >= divided.columns_of(expert) : !divided.skips(expert, output);
  });
  if (args.part != ExpertPart::kWhole || divided.columns == 0) return;
  std::vector<const std::byte*> slots(args.experts);
  slots[divided.expert] = divided.weights;
  ExpertMlpArgs first_strips = args;
  first_strips.part = ExpertPart::kGated;
  first_strips.slots = slots.data();
  first_strips.out = args.inner;
  run_in_integers(work, first_strips,
                  [&](int /*expert*/, bool /*gated*/, int column) { return column < divided.columns; });
}

void multiply_as_tensor_core(const Workspace& work, const GridArrays& arrays, std::span<const Batch> batches,
                             const LinearArgs& args, size_t matrix_offset) {
  work.for_each(args.input.rows, [&](int64_t row, int /*thread*/) {
    arrays.rows[row] =
        work.kernels.round_to_grid(args.input.row(row), args.input.width, row_of(arrays.integers, row, arrays.stride));
  });
  const auto task = [&](Matmul matmul, std::span<const int32_t> picks, int /*thread*/) {
    std::array<GridRow, kTensorCoreRows> inputs;
    std::array<std::byte*, kTensorCoreRows> outs{};
    for (size_t i = 0; i < picks.size(); ++i) {
      inputs[i] = arrays.rows[picks[i] / (args.out.rows / args.input.rows)];
      outs[i] = output_place(args, picks[i], matmul.first_strip);
    }
    matmul.outs = outs.data();
    work.kernels.tensor_core_gemm(matmul, *work.tensor_core, inputs.data());
  };
  for_each_part(work, batches, args, matrix_offset, kIntegerTaskStrips, task);
}

void run_as_tensor_core(const Workspace& work, const ExpertMlpArgs& args) {
  const ExpertShape& shape = args.shape;
  BumpAllocator allocator(work.memory);
  const GridArrays arrays(allocator, args.rows * args.picks_per_row,
                          std::max(shape.hidden_width(), shape.inner_width()), shape.inner_width());
  const auto batches = make_batches(args, kTensorCoreRows, arrays);
  if (args.is_adapted()) {
    return run_adapted(work, args, [&](const LinearArgs& stage, size_t offset) {
      multiply_as_tensor_core(work, arrays, batches, stage, offset);
    });
  }
  multiply_as_tensor_core(work, arrays, batches, gated_matmul(args, arrays.inner), 0);
  multiply_as_tensor_core(work, arrays, batches, down_matmul(args, arrays.inner), shape.down_offset());
}

// `args` has a row for each pick.
void multiply_batches(const Workspace& work, const FloatArrays& arrays, std::span<const Batch> batches,
                      const LinearArgs& args, const RowSources& sources) {
  const MatrixShape& shape = args.weights.shape;
  const bool decode = args.kind == RowKind::kDecode;
  const auto input_of = [&](int32_t pick) { return args.input.row(pick / sources.outputs_per_input); };
  const auto arranged = [&](const int32_t& sorted_pick) {
    return arrays.decode_inputs + (&sorted_pick - arrays.sorted_picks);
  };
  if (decode) {
    work.for_each(std::ssize(batches), [&](int64_t batch, int /*thread*/) {
      for (const int32_t& pick : batches[batch].picks)
        arrange_input(work, input_of(pick), shape, arranged(pick), args.out.rows);
    });
  }
  const auto task = [&](Matmul matmul, std::span<const int32_t> picks, int thread) {
    std::array<const Bf16*, kGemmRows> inputs{};
    std::array<std::byte*, kGemmRows> outs{};
    for (size_t i = 0; i < picks.size(); ++i) {
      inputs[i] = input_of(picks[i]);
      outs[i] = output_place(args, picks[i], matmul.first_strip);
    }
    matmul.outs = outs.data();
    if (decode) return work.kernels.gemv(matmul, arranged(picks.front()), args.out.rows);
    work.kernels.gemm(matmul, inputs.data(), arrays.per_thread[thread]);
  };
  for_each_part(work, batches, args, sources.matrix_offset, kGemmStrips, task);
}

void run_in_floats(const Workspace& work, const ExpertMlpArgs& args) {
  const bool decode = args.kind == RowKind::kDecode;
  const int picks = args.rows * args.picks_per_row;
  BumpAllocator allocator(work.memory);
  const FloatArrays arrays(allocator, picks, decode ? picks : 0, args.shape.hidden_width(), args.shape.inner_width(),
                           work.pool.size());
  const auto batches = make_batches(args, decode ? kGemvRows : kGemmRows, arrays);
  const auto multiply_tiles = [&](const LinearArgs& part, const RowSources& sources) {
    multiply_batches(work, arrays, batches, part, sources);
  };
  if (args.is_adapted()) {
    return run_adapted(work, args, [&](const LinearArgs& stage, size_t offset) {
      multiply(work, stage, {stage.out.rows / stage.input.rows, offset, args.picks, args.slots},
               std::cref(multiply_tiles));
    });
  }
  multiply(work, gated_matmul(args, arrays.inner), {args.picks_per_row, 0, args.picks, args.slots},
           std::cref(multiply_tiles));
  multiply(work, down_matmul(args, arrays.inner), {1, args.shape.down_offset(), args.picks, args.slots},
           std::cref(multiply_tiles));
}

}  // namespace

uint64_t expert_mlp_scratch_bytes(const OpLimits& limits, int threads, bool imitates) {
  const int rows = std::max(limits.prefill_rows, limits.decode_rows);
  return std::max({bytes_taken_by<IntegerArrays>(limits.decode_rows, limits.picks_per_row, limits.hidden_width,
                                                 limits.expert_width),
                   bytes_taken_by<FloatArrays>(rows * limits.picks_per_row, limits.decode_rows * limits.picks_per_row,
                                               limits.hidden_width, limits.expert_width, threads),
                   imitates ? bytes_taken_by<GridArrays>(limits.prefill_rows * limits.picks_per_row,
                                                         limits.widest_input, limits.expert_width)
                            : 0});
}

void expert_mlp(const Workspace& work, const ExpertMlpArgs& args) {
  if (args.kind == RowKind::kDecode && args.shape.decodes_in_integers()) return run_in_integers(work, args);
  if (!args.shape.is_nvfp4()) return run_in_floats(work, args);
  (work.tensor_core != nullptr ? run_as_tensor_core : run_in_floats)(work, args);
}

void tensor_core_linear(const Workspace& work, const LinearArgs& args) {
  BumpAllocator allocator(work.memory);
  const GridArrays arrays(allocator, args.input.rows, args.input.width, 0);
  const std::vector<int32_t> picks(args.input.rows);
  const ExpertMlpArgs one_expert{
      .rows = args.input.rows, .picks = picks.data(), .picks_per_row = 1, .slots = &args.weights.data, .experts = 1};
  multiply_as_tensor_core(work, arrays, make_batches(one_expert, kTensorCoreRows, arrays), args, 0);
}

}  // namespace sluice::ops::cpu
