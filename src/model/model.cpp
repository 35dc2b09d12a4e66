#include "model/model.h"

#include <algorithm>

#include "base/fail.h"

namespace sluice {
namespace {

int max_rows(const ModelLimits& limits) { return std::max(limits.prompt_rows, limits.reply_rows); }
int max_blocks(const ModelLimits& limits) { return ceil_div(limits.window, kBlockTokens); }

OpLimits op_limits(const ModelConfig& config, const ModelLimits& limits) {
  return {.prompt_rows = limits.prompt_rows,
          .reply_rows = limits.reply_rows,
          .hidden_width = config.hidden_width,
          .widest_input = std::max({config.hidden_width, config.query_heads() * kHeadWidth, config.dense_width,
                                    config.shared_width, config.expert_width}),
          .expert_width = config.expert_width,
          .experts = config.experts,
          .picks_per_row = config.experts_per_token,
          .kv_heads = config.kv_heads,
          .max_blocks = max_blocks(limits),
          .vocabulary = config.vocabulary};
}

}  // namespace

PageLayout Model::page_layout(const ModelConfig& config, CacheFormat format) {
  PageLayout layout(format, config.kv_heads);
  for (const LayerKind& kind : config.layers) layout.add_layer(kind.sparse_attention);
  return layout;
}

uint64_t Model::scratch_bytes(const Backend& backend, const ModelConfig& config, const ModelLimits& limits) {
  return backend.scratch_bytes(op_limits(config, limits)) + Decoder::bytes_needed(config, max_rows(limits)) +
         Head::bytes_needed(config, limits.reply_rows) +
         Pass::bytes_needed(limits.prompt_rows + limits.reply_rows, config.hidden_width) +
         sizeof(int32_t) * limits.sequences * max_blocks(limits);
}

Model::Model(Backend& backend, const Checkpoint& checkpoint, const ModelLimits& limits, int threads,
             const Progress& progress)
    : backend_(backend),
      config_(checkpoint.config()),
      limits_(limits),
      weights_(backend, checkpoint, threads, progress),
      pages_(backend.device().allocate(limits.pages * page_layout(config_, limits.cache_format).bytes())),
      cache_(backend.device(), page_layout(config_, limits.cache_format), pages_.get(), limits.pages, limits.sequences,
             max_blocks(limits)),
      decoder_(backend, config_, weights_, cache_, max_rows(limits)),
      head_(backend, config_, weights_.dense().head, limits.candidates, limits.reply_rows),
      prompt_(backend.device(), RowKind::kPrompt, limits.prompt_rows, config_.hidden_width),
      reply_(backend.device(), RowKind::kReply, limits.reply_rows, config_.hidden_width) {
  backend.reserve(op_limits(config_, limits));
}

std::span<const SampleResult> Model::step(std::span<const TokenRun> runs, std::span<const SampleRequest> requests,
                                          const AdjustmentSource& adjustments) {
  reply_.assign(runs);
  const int rows = reply_.rows().count;
  if (static_cast<int>(requests.size()) != rows) fail("{} sampling requests for {} rows", requests.size(), rows);
  head_.assign(requests);
  Replay& replay = steps_[rows];
  if (!replay) {
    replay = backend_.device().record([this] {
      reply_.upload();
      head_.upload();
      decoder_.embed(reply_);
      for (int layer = 0; layer < static_cast<int>(config_.layers.size()); ++layer) decoder_.run_layer(reply_, layer);
      head_.project(reply_.normed());
    });
  }
  replay();
  return head_.sample(adjustments);
}

void Model::begin_prompt(std::span<const TokenRun> runs) {
  prompt_.assign(runs);
  prompt_.upload();
  decoder_.embed(prompt_);
  next_prompt_layer_ = 0;
}

bool Model::advance_prompt(int layers) {
  const int total = static_cast<int>(config_.layers.size());
  for (; layers > 0 && next_prompt_layer_ < total; --layers) decoder_.run_layer(prompt_, next_prompt_layer_++);
  if (next_prompt_layer_ < total) return false;
  backend_.device().synchronize();
  return true;
}

std::span<const SampleResult> Model::sample_prompt(std::span<const int32_t> rows,
                                                   std::span<const SampleRequest> requests,
                                                   const AdjustmentSource& adjustments) {
  if (requests.size() != rows.size()) fail("{} sampling requests for {} rows", requests.size(), rows.size());
  head_.assign(requests);
  head_.upload();
  head_.project_rows(prompt_.normed(), rows);
  return head_.sample(adjustments);
}

}  // namespace sluice
