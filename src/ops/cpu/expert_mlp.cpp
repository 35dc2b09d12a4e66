// A call's picks are sorted by expert and cut into batches, so that an expert's weights are read once for all the rows
// of a batch. One parallel loop then does every batch's gated product, and another every down product.

#include <algorithm>
#include <numeric>

#include "ops/cpu/operations.h"

namespace sluice::cpu {
namespace {

// The strips of one task. Those of a gated matrix give one tile of the down product's input.
constexpr int kTaskStrips = kGemmStrips;
static_assert(kTaskStrips * kHalfStripRows == kTileColumns);

struct Batch {
  const std::byte* expert = nullptr;
  std::span<const int32_t> picks;  // each is row * picks_per_row + i
};

struct BatchArrays {
  BatchArrays(Scratch& scratch, int64_t picks)
      : sorted_picks(scratch.take<int32_t>(picks)), batches(scratch.take<Batch>(picks)) {}

  int32_t* sorted_picks;
  Batch* batches;
};

struct IntegerArrays : BatchArrays {
  IntegerArrays(Scratch& scratch, int64_t rows, int picks_per_row, int hidden_width, int inner_width)
      : BatchArrays(scratch, rows * picks_per_row),
        inputs(scratch.take<QuantizedTile>(rows * (hidden_width / kTileColumns))),
        inner(scratch.take<QuantizedTile>(rows * picks_per_row * (inner_width / kTileColumns))) {}

  QuantizedTile* inputs;  // [row][tile]
  QuantizedTile* inner;   // [pick][tile]
};

struct BlockedArrays : BatchArrays {
  BlockedArrays(Scratch& scratch, int64_t rows, int picks_per_row, int inner_width, int threads)
      : BatchArrays(scratch, rows * picks_per_row),
        inner(scratch.take<Bf16>(rows * picks_per_row * inner_width)),
        per_thread(scratch.take<GemmScratch>(threads)) {}

  Bf16* inner;  // [pick][inner width]
  GemmScratch* per_thread;
};

std::span<const Batch> make_batches(const ExpertMlpArgs& args, int most_rows, const BatchArrays& arrays) {
  const int picks = args.rows * args.picks_per_row;
  std::array<int32_t, kMaxExperts + 1> starts{};
  for (int pick = 0; pick < picks; ++pick) ++starts[args.picks[pick] + 1];
  std::partial_sum(starts.begin(), starts.begin() + args.experts + 1, starts.begin());

  size_t count = 0;
  for (int expert = 0; expert < args.experts; ++expert) {
    for (int first = starts[expert]; first < starts[expert + 1]; first += most_rows) {
      const size_t rows = std::min(most_rows, starts[expert + 1] - first);
      arrays.batches[count++] = {args.slots[expert], {arrays.sorted_picks + first, rows}};
    }
  }
  for (int pick = 0; pick < picks; ++pick) arrays.sorted_picks[starts[args.picks[pick]]++] = pick;
  return {arrays.batches, count};
}

// One of an expert's two products.
struct Stage {
  MatrixShape shape;
  size_t offset = 0;
  LinearOutput output = LinearOutput::kBf16;
  Swiglu swiglu;
};

Stage gated_stage(const ExpertMlpArgs& args) { return {args.shape.gate_up, 0, LinearOutput::kSwiglu, args.swiglu}; }
Stage down_stage(const ExpertMlpArgs& args) { return {args.shape.down, args.shape.down_offset()}; }

// Calls task(product, picks, thread) for each batch and each kTaskStrips strips. The task supplies product.outs.
template <typename Task>
void for_each_part(const Workspace& work, std::span<const Batch> batches, const Stage& stage, const Task& task) {
  const int parts = stage.shape.strips() / kTaskStrips;
  work.for_each(std::ssize(batches) * parts, [&](int64_t index, int thread) {
    const Batch& batch = batches[index / parts];
    const Product product{.weights = {stage.shape, batch.expert + stage.offset},
                          .first_strip = static_cast<int>(index % parts) * kTaskStrips,
                          .strips = kTaskStrips,
                          .rows = static_cast<int>(batch.picks.size()),
                          .output = stage.output,
                          .swiglu = stage.swiglu};
    task(product, batch.picks, thread);
  });
}

std::byte* first_output(const Product& product, Bf16* row) {
  return reinterpret_cast<std::byte*>(row) + output_bytes(product.output, product.first_strip);
}

void quantize_tile(const Bf16* inputs, QuantizedTile& out) {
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
      out.step[place] = quantizer.step() / kWidenedE4m3Factor;
    }
  }
}

void run_in_integers(const Workspace& work, const ExpertMlpArgs& args) {
  const int hidden_width = args.shape.hidden_width();
  const int input_tiles = args.shape.gate_up.tiles_per_strip();
  const int inner_tiles = args.shape.down.tiles_per_strip();
  Scratch scratch(work.memory);
  const IntegerArrays arrays(scratch, args.rows, args.picks_per_row, hidden_width, args.shape.inner_width());
  const auto batches = make_batches(args, kStreamRows, arrays);

  work.for_each(args.rows, [&](int64_t row, int /*thread*/) {
    for (int64_t tile = row * input_tiles; tile < (row + 1) * input_tiles; ++tile) {
      quantize_tile(row_of(args.input, tile, kTileColumns), arrays.inputs[tile]);
    }
  });

  for_each_part(work, batches, gated_stage(args), [&](Product product, std::span<const int32_t> picks, int /*thread*/) {
    std::array<std::array<Bf16, kTileColumns>, kStreamRows> activations;
    std::array<const QuantizedTile*, kStreamRows> inputs{};
    std::array<std::byte*, kStreamRows> outs{};
    for (size_t i = 0; i < picks.size(); ++i) {
      inputs[i] = row_of(arrays.inputs, picks[i] / args.picks_per_row, input_tiles);
      outs[i] = reinterpret_cast<std::byte*>(activations[i].data());
    }
    product.outs = outs.data();
    work.kernels.integer_product(product, inputs.data());
    const int tile = product.first_strip / kTaskStrips;
    for (size_t i = 0; i < picks.size(); ++i) {
      quantize_tile(activations[i].data(), row_of(arrays.inner, picks[i], inner_tiles)[tile]);
    }
  });

  for_each_part(work, batches, down_stage(args), [&](Product product, std::span<const int32_t> picks, int /*thread*/) {
    std::array<const QuantizedTile*, kStreamRows> inputs{};
    std::array<std::byte*, kStreamRows> outs{};
    for (size_t i = 0; i < picks.size(); ++i) {
      inputs[i] = row_of(arrays.inner, picks[i], inner_tiles);
      outs[i] = first_output(product, row_of(args.out, picks[i], hidden_width));
    }
    product.outs = outs.data();
    work.kernels.integer_product(product, inputs.data());
  });
}

void run_blocked(const Workspace& work, const ExpertMlpArgs& args) {
  Scratch scratch(work.memory);
  const BlockedArrays arrays(scratch, args.rows, args.picks_per_row, args.shape.inner_width(), work.pool.size());
  const auto batches = make_batches(args, kGemmRows, arrays);

  const auto run_stage = [&](const Stage& stage, const Bf16* input, int picks_per_input, Bf16* out, int out_width) {
    for_each_part(work, batches, stage, [&](Product product, std::span<const int32_t> picks, int thread) {
      std::array<const Bf16*, kGemmRows> inputs{};
      std::array<std::byte*, kGemmRows> outs{};
      for (size_t i = 0; i < picks.size(); ++i) {
        inputs[i] = row_of(input, picks[i] / picks_per_input, stage.shape.columns);
        outs[i] = first_output(product, row_of(out, picks[i], out_width));
      }
      product.outs = outs.data();
      work.kernels.blocked_product(product, inputs.data(), arrays.per_thread[thread]);
    });
  };
  run_stage(gated_stage(args), args.input, args.picks_per_row, arrays.inner, args.shape.inner_width());
  run_stage(down_stage(args), arrays.inner, 1, args.out, args.shape.hidden_width());
}

}  // namespace

uint64_t expert_mlp_scratch_bytes(const OpLimits& limits, int threads) {
  const int rows = std::max(limits.prompt_rows, limits.reply_rows);
  return std::max(
      bytes_taken_by<IntegerArrays>(limits.reply_rows, limits.picks_per_row, limits.hidden_width, limits.expert_width),
      bytes_taken_by<BlockedArrays>(rows, limits.picks_per_row, limits.expert_width, threads));
}

void expert_mlp(const Workspace& work, const ExpertMlpArgs& args) {
  if (args.kind == RowKind::kReply && args.shape.is_nvfp4()) {
    run_in_integers(work, args);
  } else {
    run_blocked(work, args);
  }
}

}  // namespace sluice::cpu
