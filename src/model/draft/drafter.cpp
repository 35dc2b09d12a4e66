#include "model/draft/drafter.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/fail.h"

namespace sluice::model {
namespace {

constexpr size_t kInputsPerRow = 3;
constexpr ops::Swiglu kSilu{.alpha = 1, .limit = std::numeric_limits<float>::infinity(), .offset = 0};

// Drafting borrows the head's logits, which have room for one decode step.
int most_blocks(const checkpoint::DrafterConfig& config, const DraftLimits& limits) {
  return limits.decode_rows / config.block_rows;
}

}  // namespace

// Queues one forward pass of the drafter.
class Drafter::BlockForward {
 public:
  BlockForward(Drafter& drafter, int blocks) : drafter_(drafter), blocks_(blocks) {}

  void run() {
    const DenseWeights& model = drafter_.target_.weights;
    drafter_.inputs_.upload(0, kInputsPerRow * rows_);
    drafter_.requests_.upload(0, blocks_);
    backend_.gather({model.embedding, tokens_, hidden(work_.residual), model.affine_embedding, model.ggml_embedding});
    const Bf16* delta = nullptr;
    for (int index = 0; index < config_.layers; ++index) {
      const DrafterLayerWeights& layer = weights_.layers[index];
      add_norm(delta, layer.input_norm);
      attend(index, convolve_input(layer.attention_convolution));
      add_norm(convolve_output(layer.attention_convolution), layer.post_attention_norm);
      linear(convolve_input(layer.mlp_convolution), layer.gate_up, ops::LinearOutput::kSwiglu, work_.inner);
      linear(work_.inner, layer.down, ops::LinearOutput::kBf16, work_.delta);
      delta = convolve_output(layer.mlp_convolution);
    }
    add_norm(delta, weights_.final_norm);
    choose();
    drafter_.drafts_.download(0, blocks_);
  }

 private:
  void attend(int layer, const Bf16* input) {
    linear(input, weights_.layers[layer].projections, ops::LinearOutput::kBf16, work_.projections);
    const ops::Rows rows{ops::RowKind::kDecode, rows_, positions_, sequences_};
    const ops::DraftHeadsArgs heads = drafter_.context_.heads(layer, rows, config_.query_heads, work_.projections);
    backend_.draft_ops().prepare_heads(heads);
    backend_.draft_ops().attention({.blocks = blocks_,
                                    .block_rows = config_.block_rows,
                                    .positions = positions_,
                                    .sequences = sequences_,
                                    .query_heads = config_.query_heads,
                                    .queries = work_.projections,
                                    .query_stride = heads.heads() * kHeadWidth,
                                    .window = config_.window,
                                    .cache = heads.cache,
                                    .scratch = work_.attention_scratch,
                                    .out = work_.attended});
    linear(work_.attended, weights_.layers[layer].output, ops::LinearOutput::kBf16, work_.delta);
  }

  // DFlash2 convolves before and after a sub-layer. convolve_input() makes the dynamic weights for both.
  const Bf16* convolve_input(const ConvolutionWeights& weights) {
    if (weights.base != nullptr) linear(work_.normed, weights.projection, ops::LinearOutput::kFloat, work_.dynamic);
    return convolve(weights, 0, work_.normed);
  }
  const Bf16* convolve_output(const ConvolutionWeights& weights) { return convolve(weights, 1, work_.delta); }

  const Bf16* convolve(const ConvolutionWeights& weights, ptrdiff_t side, const Bf16* input) {
    if (weights.base == nullptr) return input;
    const ptrdiff_t start = side * 2 * config_.hidden_width;
    backend_.draft_ops().convolve({.rows = rows_,
                                   .block_rows = config_.block_rows,
                                   .width = config_.hidden_width,
                                   .group = config_.convolution_group,
                                   .input = input,
                                   .base = weights.base + start,
                                   .dynamic = work_.dynamic + start / config_.convolution_group,
                                   .dynamic_stride = weights.projection.shape.rows,
                                   .out = work_.convolved});
    return work_.convolved;
  }

  void choose() {
    const DraftTarget& target = drafter_.target_;
    if (!config_.is_dspark()) linear(work_.normed, weights_.selector_gate, ops::LinearOutput::kFloat, work_.gates);
    target.head.broadcast_and_project(work_.normed, rows_);
    backend_.draft_ops().choose_drafts({.blocks = blocks_,
                                        .block_rows = config_.block_rows,
                                        .first_row = config_.first_drafting_row(),
                                        .tokens = tokens_,
                                        .requests = drafter_.requests_.data(),
                                        .logits = target.head.logit_memory(),
                                        .logit_stride = target.head.logit_stride(),
                                        .candidates = target.candidates,
                                        .best = config_.selector_candidates,
                                        .rank = config_.rank,
                                        .predecessors = weights_.predecessors,
                                        .successors = weights_.successors,
                                        .gates = config_.is_dspark() ? nullptr : work_.gates,
                                        .hidden = work_.normed,
                                        .width = config_.hidden_width,
                                        .confidence_weights = weights_.confidence_weights,
                                        .confidence_bias = weights_.confidence_bias,
                                        .shortlists = work_.shortlists,
                                        .drafts = drafter_.drafts_.data()});
  }

  void linear(const Bf16* input, const ops::Matrix& weights, ops::LinearOutput output, void* out) {
    const ops::Swiglu activation =
        config_.is_dspark() ? ops::Swiglu{config_.swiglu_alpha, config_.swiglu_limit} : kSilu;
    backend_.linear(ops::dense_linear(ops::RowKind::kDecode, rows_, input, weights, out, output, activation));
  }

  void add_norm(const Bf16* delta, const float* weight) {
    backend_.add_norm({.residual = hidden(work_.residual),
                       .delta = hidden(delta),
                       .weight = weight,
                       .epsilon = config_.norm_epsilon,
                       .normed = hidden(work_.normed)});
  }

  template <typename T>
  ops::View<T> hidden(T* data) const {
    return {data, rows_, config_.hidden_width};
  }

  Drafter& drafter_;
  int blocks_;
  ops::Backend& backend_ = drafter_.backend_;
  const checkpoint::DrafterConfig& config_ = drafter_.config_;
  const DrafterWeights& weights_ = drafter_.weights_;
  const Activations& work_ = drafter_.activations_;
  int rows_ = blocks_ * config_.block_rows;
  const TokenId* tokens_ = drafter_.inputs_.data();
  const int32_t* positions_ = tokens_ + rows_;
  const int32_t* sequences_ = positions_ + rows_;
};

// Drafters were not trained with 4-bit keys, and theirs are a small part of a page.
void Drafter::add_layers(const checkpoint::DrafterConfig& config, memory::PageLayout& layout) {
  const ops::CacheFormat format =
      layout.format() == ops::CacheFormat::kBf16 ? ops::CacheFormat::kBf16 : ops::CacheFormat::kFp8;
  for (int layer = 0; layer < config.layers; ++layer) layout.add_layer(format, config.kv_heads, false);
}

Drafter::Activations Drafter::lay_out(ops::Backend& backend, const checkpoint::DrafterConfig& config, int blocks,
                                      BumpAllocator& allocator) {
  const size_t rows = static_cast<size_t>(blocks) * config.block_rows;
  const size_t hidden = rows * config.hidden_width;
  const int dynamic = config.is_dspark() ? 0 : 4 * config.hidden_width / config.convolution_group;
  return {.residual = allocator.take<Bf16>(hidden),
          .normed = allocator.take<Bf16>(hidden),
          .convolved = allocator.take<Bf16>(hidden),
          .dynamic = allocator.take<float>(rows * round_up(dynamic, kWidthMultiple)),
          .projections = allocator.take<Bf16>(rows * (config.query_heads + 2 * config.kv_heads) * kHeadWidth),
          .attention_scratch = allocator.take<std::byte>(
              backend.draft_ops().attention_scratch_bytes(blocks, config.block_rows, config.query_heads)),
          .attended = allocator.take<Bf16>(rows * config.query_heads * kHeadWidth),
          .inner = allocator.take<Bf16>(rows * config.mlp_width),
          .delta = allocator.take<Bf16>(hidden),
          .gates = allocator.take<float>(rows * config.rank),
          .shortlists = allocator.take<uint64_t>(rows * ops::kShortlistSize)};
}

uint64_t Drafter::scratch_bytes(ops::Backend& backend, const checkpoint::DrafterConfig& config,
                                const DraftLimits& limits) {
  const int blocks = most_blocks(config, limits);
  BumpAllocator counter;
  lay_out(backend, config, blocks, counter);
  return counter.used() + DraftContext::bytes_needed(config, limits) +
         blocks * (sizeof(int32_t) * kInputsPerRow * config.block_rows + sizeof(ops::SampleRequest) + sizeof(Draft));
}

Drafter::Drafter(ops::Backend& backend, const checkpoint::DrafterCheckpoint& checkpoint, const DraftTarget& target,
                 const DraftLimits& limits, int threads)
    : backend_(backend),
      config_(checkpoint.config()),
      target_(target),
      most_blocks_(most_blocks(config_, limits)),
      weights_(DrafterWeights::load(backend.device(), checkpoint, threads)),
      context_(backend, config_, weights_, target.cache, target.layers, limits),
      inputs_(backend.device(), kInputsPerRow * most_blocks_ * config_.block_rows),
      requests_(backend.device(), most_blocks_),
      drafts_(backend.device(), most_blocks_) {
  BumpAllocator counter;
  lay_out(backend, config_, most_blocks_, counter);
  memory_ = backend.device().allocate(counter.used());
  BumpAllocator allocator(memory_.get());
  activations_ = lay_out(backend, config_, most_blocks_, allocator);
}

std::span<const Draft> Drafter::draft(std::span<const DraftRequest> requests) {
  const int blocks = static_cast<int>(requests.size());
  if (blocks < 1 || blocks > most_blocks_) fail("{} sequences to draft for, where 1 to {} fit", blocks, most_blocks_);
  context_.absorb();
  const int block_rows = config_.block_rows;
  const ptrdiff_t rows = ptrdiff_t{blocks} * block_rows;
  int32_t* tokens = inputs_.host();
  ops::SampleRequest* sampling = requests_.host();
  for (const DraftRequest& request : requests) {
    std::fill_n(tokens, block_rows, config_.mask_token);
    tokens[0] = request.anchor;
    std::iota(tokens + rows, tokens + rows + block_rows, request.sampling.position - 1);
    std::fill_n(tokens + 2 * rows, block_rows, request.sequence);
    *sampling++ = request.sampling;
    tokens += block_rows;
  }
  target_.head.announce(blocks * block_rows, /*captured=*/true);
  graphs_.run(blocks * block_rows, [this, blocks] { BlockForward(*this, blocks).run(); });
  backend_.device().synchronize();
  return {drafts_.host(), requests.size()};
}

}  // namespace sluice::model
