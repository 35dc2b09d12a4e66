// What reads and writes the KV cache, for the model and for its drafters.

#include <algorithm>

#include "ops/vulkan/operations.h"

namespace sluice::ops::vulkan {
namespace {

static_assert(shader::kBf16Cache == static_cast<int>(CacheFormat::kBf16) &&
              shader::kFp8Cache == static_cast<int>(CacheFormat::kFp8) &&
              shader::kNvfp4Cache == static_cast<int>(CacheFormat::kNvfp4));

// A decode row's tokens are divided among this many workgroups, which is what fills a GPU with few rows.
constexpr int kDecodeSplits = shader::kMostSplits;
constexpr int kDraftSplits = 8;
// More rows than these go in waves, which bounds the scratch.
constexpr int kDecodeWaveRows = 32;
constexpr int kScoreWaveQueries = 1024;

constexpr int kFewQueries = 4;  // the model's KV heads, for which scoring has a kernel of its own
constexpr int kScoringWorkgroups = 512;
constexpr double kBlockCost = 2.0 * shader::kScoredQueries * kBlockTokens * kHeadWidth;

shader::KvPages pages_of(const KvLayer& cache, const int32_t* positions, const int32_t* sequences) {
  return {cache.first_page, cache.page_table, positions, sequences, cache.max_blocks, cache.kv_heads};
}

Kernel for_cache(std::string_view name, const KvLayer& cache, int queries = 0) {
  return {name, {static_cast<int>(cache.format), queries}};
}

int blocks_up_to_end(const RowRun& run) { return ceil_div(run.first_position + run.rows, kBlockTokens); }

uint64_t partial_bytes(int rows, int query_heads, int splits) {
  return sizeof(float) * shader::kPartialFloats * splits * query_heads * rows;
}

// `blocks` is the most that a row reads.
void attend(Context& context, const KvLayer& cache, const shader::AttentionArguments& arguments, int rows, int blocks) {
  const int64_t groups = int64_t{rows} * cache.kv_heads;
  context.launch(for_cache("attention", cache),
                 {groups * arguments.splits, kBlockCost * ceil_div(blocks, arguments.splits)}, arguments);
  if (arguments.splits > 1) context.launch({"merge_attention"}, {groups * arguments.group}, arguments);
}

// A wave's queries all fit the scratch, and each of its passes has `together` of them.
void select_for(Context& context, const SelectBlocksArgs& args, int first_row, int rows, int together, int blocks) {
  const int kv_heads = args.cache.kv_heads;
  shader::SelectBlocksArguments arguments{.cache = pages_of(args.cache, args.rows.positions, args.rows.sequences),
                                          .queries = shader::strided(args.index_queries),
                                          .scores = context.scratch.data(),
                                          .selection = args.selection,
                                          .queries_together = together,
                                          .kept = args.rule.kept,
                                          .initial = args.rule.initial,
                                          .local = args.rule.local};
  const int wave = kScoreWaveQueries / together * together;
  const int end = (first_row + rows) * kv_heads;
  for (arguments.first_query = first_row * kv_heads; arguments.first_query < end; arguments.first_query += wave) {
    arguments.query_count = std::min(wave, end - arguments.first_query);
    const int passes = ceil_div(arguments.query_count, together);
    arguments.workgroups_per_pass = std::min(blocks, std::max(kScoringWorkgroups / passes, 32));
    if (blocks > args.rule.kept) {
      context.launch(
          for_cache("score_blocks", args.cache, together <= kFewQueries ? kFewQueries : shader::kScoredQueries),
          {int64_t{passes} * arguments.workgroups_per_pass,
           kBlockCost * ceil_div(blocks, arguments.workgroups_per_pass)},
          arguments);
    }
    context.launch({"choose_blocks"}, {arguments.query_count}, arguments);
  }
}

}  // namespace

uint64_t attention_scratch_bytes(const OpLimits& limits) {
  const int queries = std::min(kScoreWaveQueries, std::max(limits.prefill_rows, limits.decode_rows) * limits.kv_heads);
  return std::max<uint64_t>(
      sizeof(float) * queries * limits.max_blocks,
      partial_bytes(std::min(kDecodeWaveRows, limits.decode_rows), limits.kv_heads * kQueriesPerKvHead, kDecodeSplits));
}

void prepare_heads(Context& context, const PrepareHeadsArgs& args) {
  context.launch(
      for_cache("prepare_heads", args.cache), {int64_t{args.rows.count} * args.layout.heads(), 1 << 14},
      shader::PrepareHeadsArguments{pages_of(args.cache, args.rows.positions, args.rows.sequences),
                                    shader::strided(args.projections), args.query_norm, args.key_norm,
                                    args.index_query_norm, args.index_key_norm, context.constant(args.frequencies),
                                    args.layout.first_key(), kRotaryWidth / 2, args.epsilon, args.amplitude});
}

void prepare_draft_heads(Context& context, const DraftHeadsArgs& args) {
  const int width = args.heads() * kHeadWidth;
  context.launch(for_cache("prepare_heads", args.cache), {int64_t{args.rows} * args.heads(), 1 << 14},
                 shader::PrepareHeadsArguments{.cache = pages_of(args.cache, args.positions, args.sequences),
                                               .projections = shader::strided(args.projections, width, width),
                                               .query_norm = args.query_norm,
                                               .key_norm = args.key_norm,
                                               .frequencies = context.constant(args.frequencies),
                                               .query_heads = args.query_heads,
                                               .rotary_pairs = args.rotary_width / 2,
                                               .epsilon = args.epsilon,
                                               .amplitude = 1});
}

void select_blocks(Context& context, const SelectBlocksArgs& args) {
  if (args.rows.kind == RowKind::kPrefill) {
    for (const RowRun& run : args.rows.runs) {
      select_for(context, args, run.first_row, run.rows, shader::kScoredQueries, blocks_up_to_end(run));
    }
    return;
  }
  // Decode rows are of any sequences, so a pass must stay within a row.
  int together = std::min(args.cache.kv_heads, shader::kScoredQueries);
  while (args.cache.kv_heads % together != 0) --together;
  select_for(context, args, 0, args.rows.count, together, args.cache.max_blocks);
}

void attention(Context& context, const AttentionArgs& args) {
  const int width = args.queries.width;
  shader::AttentionArguments arguments{.cache = pages_of(args.cache, args.rows.positions, args.rows.sequences),
                                       .queries = shader::strided(args.queries),
                                       .outputs = shader::strided(args.out, width, width),
                                       .selection = args.selection,
                                       .partials = context.scratch.data(),
                                       .kept_blocks = args.kept_blocks,
                                       .group = kQueriesPerKvHead,
                                       .splits = 1};
  const bool sparse = args.selection != nullptr;
  if (args.rows.kind == RowKind::kPrefill) {
    int blocks = 0;
    for (const RowRun& run : args.rows.runs) blocks = std::max(blocks, blocks_up_to_end(run));
    if (sparse) blocks = args.kept_blocks;
    const std::optional<MatrixSizes>& sizes = context.matrices;
    if (!sizes) return attend(context, args.cache, arguments, args.rows.count, blocks);
    const Kernel kernel = matrix_kernel("matrix_attention", static_cast<int>(args.cache.format), *sizes,
                                        shader::kAttentionThreads / sizes->subgroup_size);
    return context.launch(kernel, {int64_t{args.rows.count} * args.cache.kv_heads, kBlockCost * blocks}, arguments);
  }
  arguments.splits = kDecodeSplits;
  for (; arguments.first_row < args.rows.count; arguments.first_row += kDecodeWaveRows) {
    attend(context, args.cache, arguments, std::min(kDecodeWaveRows, args.rows.count - arguments.first_row),
           sparse ? args.kept_blocks : args.cache.max_blocks);
  }
}

uint64_t draft_attention_scratch_bytes(int rows, int query_heads) {
  return partial_bytes(rows, query_heads, kDraftSplits);
}

void draft_attention(Context& context, const BlockAttentionArgs& args) {
  const int width = args.query_heads * kHeadWidth;
  const shader::AttentionArguments arguments{.cache = pages_of(args.cache, args.positions, args.sequences),
                                             .queries = shader::strided(args.queries, width, args.query_stride),
                                             .outputs = shader::strided(args.out, width, width),
                                             .partials = args.scratch,
                                             .group = args.group(),
                                             .splits = kDraftSplits,
                                             .window = args.window,
                                             .block_rows = args.block_rows};
  attend(context, args.cache, arguments, args.blocks * args.block_rows,
         std::min(args.window / kBlockTokens + 2, args.cache.max_blocks));
}

}  // namespace sluice::ops::vulkan
