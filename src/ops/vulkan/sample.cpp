#include <algorithm>

#include "ops/vulkan/operations.h"

namespace sluice::ops::vulkan {
namespace {

// Rows go in waves, which bounds the scratch.
constexpr int kSampleWaveRows = 32;
constexpr double kSamplerCostPerToken = 512;

struct SampleArrays {
  SampleArrays(BumpAllocator& allocator, int64_t rows, int vocabulary)
      : cell_words(allocator.take<uint64_t>(rows * shader::kCellWords * shader::kMostCells)),
        adjusted(allocator.take<float>(rows * vocabulary)) {}

  uint64_t* cell_words;
  float* adjusted;
};

}  // namespace

uint64_t sample_scratch_bytes(const OpLimits& limits) {
  return bytes_taken_by<SampleArrays>(std::min(kSampleWaveRows, limits.decode_rows), limits.vocabulary);
}

void sample(Context& context, const SampleArgs& args) {
  BumpAllocator allocator(context.scratch);
  const SampleArrays arrays(allocator, std::min(kSampleWaveRows, args.rows), args.vocabulary);
  const bool adjusts = args.adjustments != nullptr;
  const View<const float> logits{args.logits, args.rows, args.vocabulary, args.logit_stride};
  const int cell_tokens = round_up(ceil_div(args.vocabulary, shader::kMostCells), shader::kWorkgroupSize);
  for (int first = 0; first < args.rows; first += kSampleWaveRows) {
    const int rows = std::min(kSampleWaveRows, args.rows - first);
    shader::SampleArguments arguments{.logits = shader::strided(logits.slice(first, rows)),
                                      .requests = args.requests + first,
                                      .results = args.results + first,
                                      .adjustments = adjusts ? args.adjustments + first : nullptr,
                                      .adjusted = arrays.adjusted,
                                      .cell_words = arrays.cell_words,
                                      .candidates = args.candidates,
                                      .cells = ceil_div(args.vocabulary, cell_tokens),
                                      .cell_tokens = cell_tokens};
    if (adjusts) {
      context.launch({"adjust_logits"}, {int64_t{rows} * ceil_div(args.candidates, shader::kWorkgroupSize), 1 << 14},
                     arguments);
    }
    for (; arguments.pass <= shader::kCellDraws; ++arguments.pass) {
      context.launch({"survey_cells"}, {int64_t{rows} * arguments.cells, kSamplerCostPerToken * cell_tokens},
                     arguments);
    }
    context.launch({"sample"}, {rows, kSamplerCostPerToken * args.vocabulary}, arguments);
  }
}

}  // namespace sluice::ops::vulkan
