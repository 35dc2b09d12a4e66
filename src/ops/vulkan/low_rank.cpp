#include "ops/vulkan/low_rank.h"

#include <cstddef>

namespace sluice::ops::vulkan {
namespace {

static_assert(shader::kRankMultiple == kRankMultiple && shader::kUpdateTile == kUpdateTile &&
              shader::kMaxLowRankParts == kMaxLowRankParts && shader::kLowRankBytes == sizeof(LowRank) &&
              shader::kLowRankPartsOffset == offsetof(LowRank, parts) &&
              shader::kLowRankPartBytes == sizeof(LowRankPart));
static_assert(shader::kAddToFloat == static_cast<int>(UpdateOutput::kAddToFloat) &&
              shader::kSetBf16 == static_cast<int>(UpdateOutput::kSetBf16));

class VulkanAdapterOps final : public AdapterOps {
 public:
  explicit VulkanAdapterOps(Context& context) : context_(context) {}

  void low_rank(const LowRankArgs& args) override {
    const shader::LowRankArguments arguments{shader::strided(args.input),
                                             shader::strided(args.hidden),
                                             args.output == UpdateOutput::kAddToFloat
                                                 ? shader::strided(args.out.as<float>())
                                                 : shader::strided(args.out.as<Bf16>()),
                                             args.adapters,
                                             args.row_adapters,
                                             args.picks,
                                             args.tokens,
                                             args.picks_per_row,
                                             args.input.rows == args.out.rows ? 1 : args.picks_per_row,
                                             args.experts,
                                             static_cast<int>(args.output)};
    const int64_t rows = args.out.rows;
    context_.launch({"shrink"}, {rows * (args.hidden.width / kRankMultiple)}, arguments);
    context_.launch({"expand"}, {rows * (args.out.width / kUpdateTile), 1 << 15}, arguments);
  }

  void activate(const ActivateArgs& args) override { vulkan::activate(context_, args); }

 private:
  Context& context_;
};

}  // namespace

void activate(Context& context, const ActivateArgs& args) {
  context.launch({"activate"}, {args.out.rows},
                 shader::ActivateArguments{shader::strided(args.sums), shader::strided(args.update),
                                           shader::strided(args.out), args.picks, args.slots, args.swiglu.alpha,
                                           args.swiglu.limit, args.swiglu.offset, args.interleaved ? 1 : 0});
}

std::unique_ptr<AdapterOps> make_adapter_ops(Context& context) { return std::make_unique<VulkanAdapterOps>(context); }

}  // namespace sluice::ops::vulkan
