#include "model/vision/tower.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace sluice::model {
namespace {

// For the largest segment. Smaller chunks would leave much of a GPU idle.
constexpr int kLeastChunkPatches = 1024;

int merged_patches(const VisionInput& input) { return input.merge_side * input.merge_side; }

int most_patches(const VisionInput& input, const TowerLimits& limits) {
  return static_cast<int>(
      std::min<int64_t>(int64_t{limits.segment_rows} * merged_patches(input), kMaxVideoSegmentPatches));
}

int wide_values(const TowerWeights& weights) {
  const TowerLayerWeights& layer = weights.layers.front();
  return std::max({weights.patch_embedding.shape.columns, layer.projections.matrix.shape.rows,
                   layer.up.matrix.shape.rows, weights.projector_up.matrix.shape.rows});
}

int narrow_values(const TowerWeights& weights) {
  return std::max(weights.patch_embedding.shape.rows, weights.projector_down.matrix.shape.rows);
}

ops::PatchGrid grid_of(const MediaSegment& segment, const VisionInput& input) {
  return {segment.groups(input), segment.height() / input.patch_side, segment.width() / input.patch_side,
          input.merge_side};
}

}  // namespace

Tower::Arrays Tower::lay_out(const TowerWeights& weights, const checkpoint::TowerSettings& settings, int patches,
                             int chunk, BumpAllocator& allocator) {
  const size_t rows = round_up(patches, ops::kBlockPatches);
  const size_t plane_bytes = 2 * sizeof(Bf16) * settings.heads * ops::kPatchHeadWidth;
  const size_t pixel_bytes =
      ops::CutPatchesArgs{.side = settings.input.patch_side, .group_frames = settings.input.group_frames}.width();
  auto* shared = allocator.take<uint8_t>(rows * std::max(plane_bytes, pixel_bytes));
  return {.residual = allocator.take<Bf16>(rows * weights.patch_embedding.shape.rows),
          .normed = allocator.take<Bf16>(rows * weights.patch_embedding.shape.rows),
          .planes = reinterpret_cast<Bf16*>(shared),
          .pixels = shared,
          .wide = allocator.take<Bf16>(static_cast<size_t>(chunk) * wide_values(weights)),
          .narrow = allocator.take<Bf16>(static_cast<size_t>(chunk) * narrow_values(weights))};
}

uint64_t Tower::least_scratch_bytes(const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits) {
  const checkpoint::TowerSettings& settings = checkpoint.weights().tower->settings;
  BumpAllocator counter;
  lay_out(measure_tower(checkpoint), settings, most_patches(settings.input, limits),
          std::min(limits.chunk_patches, kLeastChunkPatches), counter);
  return counter.used();
}

uint64_t Tower::adapter_bytes(const TowerLimits& limits) {
  constexpr int kProjections = 3;
  return sizeof(Bf16) * limits.chunk_patches * kProjections * round_up(limits.adapter_rank, ops::kRankMultiple);
}

int64_t Tower::prefill_inputs(const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits) {
  const TowerWeights weights = measure_tower(checkpoint);
  return int64_t{limits.chunk_patches} * std::max(wide_values(weights), narrow_values(weights));
}

Tower::Tower(ops::Backend& backend, const checkpoint::Checkpoint& checkpoint, const TowerLimits& limits, int threads)
    : backend_(backend),
      ops_(backend.vision()),
      settings_(checkpoint.weights().tower->settings),
      limits_(limits),
      width_(checkpoint.weights().tower->sizes.hidden_width),
      weights_(load_tower(checkpoint, backend.device(), memory_, limits.on_host ? &host_memory_ : nullptr, threads)) {
  if (limits.on_host) fetched_ = {backend.device(), weights_.largest_layer_matrix_bytes()};
  if (limits.adapter_rank > 0) adapter_hidden_ = {backend.device(), adapter_bytes(limits) / sizeof(Bf16)};
}

void Tower::check(const MediaSegment& segment) const {
  const auto require = [&](bool holds, const char* rule, int number) {
    if (holds) return;
    throw InvalidInput("media", fmt::format("media of {} frames of {} by {} pixels {} {}", segment.frames(),
                                            segment.height(), segment.width(), rule, number));
  };
  const int side = input().row_side();
  require(segment.height() % side == 0 && segment.width() % side == 0, "has a side that is not a multiple of", side);
  require(segment.frames() <= input().segment_frames(), "has more frames than", input().segment_frames());
  const ops::PatchGrid grid = grid_of(segment, input());
  require(std::max(grid.rows, grid.columns) <= kMaxPatchSide, "has a side above", kMaxPatchSide * input().patch_side);
  const int most = most_patches(input(), limits_);
  require(grid.patches() <= most, "makes more tokens than", most / merged_patches(input()));
}

void Tower::begin(const MediaSegment& segment, std::span<std::byte> scratch, Sink sink, const AdaptedRows& adapted) {
  const ops::PatchGrid grid = grid_of(segment, input());
  BumpAllocator counter;
  lay_out(weights_, settings_, grid.patches(), 0, counter);
  const size_t block_bytes = sizeof(Bf16) * ops::kBlockPatches * (wide_values(weights_) + narrow_values(weights_));
  const int most_blocks = static_cast<int>(
      std::min<size_t>((scratch.size() - counter.used()) / block_bytes, limits_.chunk_patches / ops::kBlockPatches));
  const int chunk = ops::kBlockPatches * std::min(grid.blocks(), most_blocks);
  BumpAllocator allocator(scratch.data());
  arrays_ = lay_out(weights_, settings_, grid.patches(), chunk, allocator);
  heads_ = {.grid = grid,
            .heads = settings_.heads,
            .head_width = width_ / settings_.heads,
            .stride = weights_.patch_embedding.shape.rows,
            .queries = arrays_.normed,
            .planes = arrays_.planes};
  sink_ = std::move(sink);
  adapted_ = adapted;

  device::Device& device = backend_.device();
  device.synchronize();
  device.copy_now(arrays_.pixels, segment.pixels().data(), segment.pixels().size());
  const ops::CutPatchesArgs picture{.grid = grid,
                                    .pixels = arrays_.pixels,
                                    .frames = segment.frames(),
                                    .side = input().patch_side,
                                    .group_frames = input().group_frames,
                                    .mean = settings_.pixel_mean,
                                    .deviation = settings_.pixel_deviation,
                                    .copies = weights_.patch_terms,
                                    .out = arrays_.wide,
                                    .stride = weights_.patch_embedding.shape.columns};
  work_.clear();
  add_stage([this, picture](PatchRange part) { embed(part, picture); }, chunk);
  for (const TowerLayerWeights& layer : weights_.layers) {
    const NormWeights next_norm = &layer == &weights_.layers.back() ? NormWeights{} : (&layer + 1)->attention_norm;
    add_stage([this, &layer](PatchRange part) { project_heads(part, layer); }, chunk);
    add_stage([this](PatchRange part) { ops_.attention({heads_, part.first, part.rows}); },
              device.is_gpu() ? grid.patches() : chunk);
    add_stage([this, &layer, next_norm](PatchRange part) { feed_forward(part, layer, next_norm); }, chunk);
    if (device.is_gpu()) work_.emplace_back();
  }
  add_stage([this](PatchRange part) { merge(part); }, chunk);
  if (device.is_gpu()) work_.emplace_back();
}

void Tower::add_stage(const std::function<void(PatchRange)>& stage, int chunk) {
  const int patches = heads_.grid.patches();
  for (int first = 0; first < patches; first += chunk) {
    work_.emplace_back([stage, part = PatchRange{first, std::min(chunk, patches - first)}] { stage(part); });
    if (!backend_.device().is_gpu()) work_.emplace_back();
  }
}

bool Tower::advance() {
  for (; work_.front(); work_.pop_front()) work_.front()();
  work_.pop_front();
  backend_.device().synchronize();
  return work_.empty();
}

void Tower::embed(PatchRange chunk, ops::CutPatchesArgs patches) {
  patches.first_patch = chunk.first;
  patches.rows = chunk.rows;
  ops_.cut_patches(patches);
  linear(chunk.rows, arrays_.wide, weights_.patch_embedding, arrays_.narrow);
  ops_.layer_norm({.rows = chunk.rows,
                   .width = width_,
                   .stride = heads_.stride,
                   .residual = arrays_.narrow,
                   .normed = rows_of(arrays_.residual, chunk),
                   .weight = weights_.first_norm.weight,
                   .bias = weights_.first_norm.bias,
                   .epsilon = settings_.norm_epsilon});
  add_norm(chunk, nullptr, weights_.layers.front().attention_norm);
}

void Tower::project_heads(PatchRange chunk, const TowerLayerWeights& layer) {
  adapted_linear(site_of(SiteKind::kTowerProjections, layer), chunk.rows, rows_of(arrays_.normed, chunk),
                 layer.projections.matrix, arrays_.wide);
  ops_.prepare_heads({heads_, chunk.first, chunk.rows, arrays_.wide, layer.projections.bias, weights_.rotations});
}

void Tower::feed_forward(PatchRange chunk, const TowerLayerWeights& layer, const NormWeights& next_norm) {
  adapted_linear(site_of(SiteKind::kTowerOutput, layer), chunk.rows, rows_of(arrays_.normed, chunk),
                 layer.output.matrix, arrays_.narrow);
  add_norm(chunk, layer.output.bias, layer.mlp_norm);
  biased_linear(site_of(SiteKind::kTowerUp, layer), chunk.rows, rows_of(arrays_.normed, chunk), layer.up, /*gelu=*/true,
                arrays_.wide);
  adapted_linear(site_of(SiteKind::kTowerDown, layer), chunk.rows, arrays_.wide, layer.down.matrix, arrays_.narrow);
  add_norm(chunk, layer.down.bias, next_norm);
}

// The patches that merge are neighbouring rows, so joining them moves nothing.
void Tower::merge(PatchRange chunk) {
  const int merged = merged_patches(input());
  const int rows = chunk.rows / merged;
  biased_linear({SiteKind::kProjectorUp}, chunk.rows, rows_of(arrays_.residual, chunk), weights_.projector_up,
                /*gelu=*/true, arrays_.wide);
  biased_linear({SiteKind::kProjectorDown}, chunk.rows, arrays_.wide, weights_.projector_down, /*gelu=*/false,
                arrays_.narrow);
  biased_linear({SiteKind::kMergerUp}, rows, arrays_.narrow, weights_.merger_up, /*gelu=*/true, arrays_.wide);
  biased_linear({SiteKind::kMergerDown}, rows, arrays_.wide, weights_.merger_down, /*gelu=*/false, arrays_.narrow);
  sink_(chunk.first / merged, rows, arrays_.narrow);
}

void Tower::linear(int rows, const Bf16* input, const ops::Matrix& weights, Bf16* out) {
  ops::Matrix matrix = weights;
  // The few matrices after the layers are far larger, and are read where they lie.
  if (limits_.on_host && matrix.shape.bytes() > fetched_.size()) {
    matrix.data = host_memory_.on_device(weights.data);
  } else if (limits_.on_host) {
    backend_.device().copy(fetched_.data(), weights.data, weights.shape.bytes());
    matrix.data = fetched_.data();
  }
  backend_.linear(ops::dense_linear(ops::RowKind::kPrefill, rows, input, matrix, out));
}

void Tower::adapted_linear(SiteId site, int rows, const Bf16* input, const ops::Matrix& weights, Bf16* out) {
  linear(rows, input, weights, out);
  if (!adapted_.has(site)) return;
  ops::LowRankArgs update = adapted_.arguments(site, ops::RowKind::kPrefill, rows, adapter_hidden_.data());
  update.input = {input, rows, weights.shape.columns};
  update.out = {out, rows, weights.shape.rows};
  backend_.adapter_ops().low_rank(update);
}

void Tower::biased_linear(SiteId site, int rows, const Bf16* input, const BiasedMatrix& weights, bool gelu, Bf16* out) {
  adapted_linear(site, rows, input, weights.matrix, out);
  ops_.add_bias({rows, weights.matrix.shape.rows, out, weights.bias, gelu});
}

void Tower::add_norm(PatchRange chunk, const float* delta_bias, const NormWeights& norm) {
  ops_.layer_norm({.rows = chunk.rows,
                   .width = width_,
                   .stride = heads_.stride,
                   .residual = rows_of(arrays_.residual, chunk),
                   .delta = delta_bias == nullptr ? nullptr : arrays_.narrow,
                   .normed = rows_of(arrays_.normed, chunk),
                   .delta_bias = delta_bias,
                   .weight = norm.weight,
                   .bias = norm.bias,
                   .epsilon = settings_.norm_epsilon});
}

}  // namespace sluice::model
