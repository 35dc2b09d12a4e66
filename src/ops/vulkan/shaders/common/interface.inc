// What the host and the shaders agree on, in the part of the language that C++ and GLSL share. ../../launch.h holds the
// constants to their originals in ops/.

// Sizes of the model and of the operations.
const int kHeadWidth = 128;
const int kQueriesPerKvHead = 16;
const int kBlockTokens = 128;
const int kMaxKeptBlocks = 32;
const int kMaxExperts = 1024;
const int kMaxExpertsPerToken = 32;
const int kMaxTopLogprobs = 20;
const int kMaxDrafts = 7;
const int kMaxDraftRank = 1024;
const int kShortlistClasses = 32;
const int kShortlistDepth = 32;
const int kClassRun = 8;
const int kPatchHeadWidth = 80;
const int kBlockPatches = 128;
const int kHadamardWidth = 128;
const int kSplitNibblesOffset = 1024;
const int kSplitBasesOffset = 1536;
const int kSplitTileBytes = 1552;
const int kSplitUpperBitsBytes = 512;

// WeightFormat
const int kSplitBf16 = -1;
const int kBf16Weights = 0;
const int kMxfp8 = 1;
const int kNvfp4 = 2;
const int kMxfp4 = 3;
const int kFp8 = 4;
const int kAffine3 = 5;
const int kAffine4 = 6;
const int kAffine8 = 7;
const int kTrellis = 8;  // ggml's types follow, in ops/ggml_layout.inc

// CacheFormat
const int kBf16Cache = 0;
const int kFp8Cache = 1;
const int kNvfp4Cache = 2;

// LinearOutput
const int kBf16Output = 0;
const int kFloatOutput = 1;
const int kSwigluOutput = 2;

// The structures that shaders read from memory, in bytes.
const int kRequestBytes = 40;
const int kResultBytes = 180;
const int kAdjustmentBytes = 32;
const int kEditBytes = 12;
const int kDraftBytes = 56;

// How the kernels divide their work.
const int kWorkgroupSize = 256;  // of all that do not say otherwise
const int kGemvRows = 4;
const int kMostGemvStrips = 2;
const int kGemmThreads = 128;
const int kGemmRows = 64;
const int kMatrixGemmRows = 128;
const int kGemmStrips = 8;
const int kScoredQueries = 16;
const int kAttentionThreads = 128;
const int kStagesPerBlock = 2;
const int kStageTokens = kBlockTokens / kStagesPerBlock;
const int kMostSplits = 32;
const int kPartialFloats = kHeadWidth + 4;  // of a query's attention to one split: sums, largest score, total, padding
const int kIndependentProducts = 8;
const int kMostCells = 1024;
const int kCellDraws = 3;
const int kCellWords = 4 + 2 * kCellDraws;

// The arguments. They hold only scalars, so std430 lays them out as C++ does. Every stride counts bytes.

struct Strided {
  Address data;
  int stride;
  int width;  // in values
};

struct GatherArguments {
  Strided outputs;
  Address table;
  Address indices;
  Address codes;
  Address scales;
  Address biases;
  int group;
};

struct GgmlGatherArguments {
  Strided outputs;
  Address table;
  Address indices;
  Address codebooks;
};

struct AddNormArguments {
  Strided residual;
  Strided delta;
  Strided pick_outputs;
  Strided pick_weights;
  Strided normed;
  Address weight;
  float epsilon;
};

struct AddPartsArguments {
  Strided parts;
  Strided last;
  Strided outputs;
  Address weights;
  int count;
};

struct CopyRowsArguments {
  Strided from;  // zeros if absent
  Strided to;
  Address first_row;  // of `to`; optional
};

struct RouteArguments {
  Strided logit_terms;
  Strided picks;
  Strided pick_weights;
  Address bias;
  int experts;
  float scale;
  int first_own;
  int own_experts;
};

// Of ops/low_rank.h, to which ../../low_rank.cpp holds them.
const int kRankMultiple = 8;
const int kUpdateTile = 128;
const int kMaxLowRankParts = 5;
const int kLowRankBytes = 128;
const int kLowRankPartsOffset = 24;
const int kLowRankPartBytes = 20;
const int kAddToFloat = 1;
const int kSetBf16 = 2;

struct LowRankArguments {
  Strided inputs;
  Strided hidden;
  Strided outputs;
  Address adapters;
  Address row_adapters;
  Address picks;
  Address tokens;
  int picks_per_row;
  int picks_per_input;
  int experts;
  int kind;  // an UpdateOutput
};

struct ActivateArguments {
  Strided sums;
  Strided update;
  Strided outputs;
  Address picks;
  Address slots;
  float alpha;
  float limit;
  float offset;
  int interleaved;
};

struct ReadMemoryArguments {
  Address memory;
  Address sink;
  int chunks;  // of 16 bytes, for each workgroup
};

struct MultiplyRegistersArguments {
  Address sink;
  int rounds;
};

// Which matrix each output row takes. A linear operation has one for all. An expert's matmul has a row for each pick.
struct MatrixSource {
  Address weights;  // or null, for the next two
  Address picks;
  Address slots;
  Address batches;  // from sort_picks, or null to make each pick a batch
  Address sorted_picks;
  int offset;  // of the matrix, from `weights` or from a slot
  int picks_per_input;
};

struct Activation {
  int kind;  // a LinearOutput
  float alpha;
  float limit;
  float offset;
};

struct MatmulArguments {
  MatrixSource source;
  Strided inputs;
  Strided outputs;
  Activation activation;
  Address input_exponents;  // for matrix_gemm; or ggml's codebooks, since the push constants have no more room
  int rows;
  int batches;
  int strips;
  int trellis_bits;
};

struct SortPicksArguments {
  MatrixSource source;
  int picks;
  int experts;
  int batch_rows;
  int batches;
};

struct RowsToFp16Arguments {
  Strided inputs;
  Strided outputs;
  Address exponents;
};

// For both sides of a trellis matrix's matmul.
struct RotateArguments {
  MatrixSource source;
  Strided inputs;
  Strided outputs;
  Activation activation;
  int rows;
  int factors_offset;
};

struct KvPages {
  Address first_page;
  Address page_table;
  Address positions;  // these two are of the batch's rows
  Address sequences;
  int max_blocks;
  int kv_heads;
};

struct PrepareHeadsArguments {
  KvPages cache;
  Strided projections;
  Address query_norm;
  Address key_norm;
  Address index_query_norm;
  Address index_key_norm;
  Address frequencies;
  int query_heads;
  int rotary_pairs;
  float epsilon;
  float amplitude;
};

struct SelectBlocksArguments {
  KvPages cache;
  Strided queries;
  Address scores;  // [query][max_blocks], from first_query on
  Address selection;
  int first_query;       // query q is head q mod kv_heads of row q / kv_heads
  int queries_together;  // in one pass over the keys; all of one sequence
  int query_count;
  int workgroups_per_pass;
  int kept;
  int initial;
  int local;
};

struct AttentionArguments {
  KvPages cache;
  Strided queries;
  Strided outputs;
  Address selection;
  Address partials;  // [row][query head][split][kPartialFloats], from first_row on
  int first_row;
  int kept_blocks;
  int group;  // the query heads that share a KV head
  int splits;
  int window;  // these two are 0 but for a drafter
  int block_rows;
};

struct SampleArguments {
  Strided logits;
  Address requests;
  Address results;
  Address adjustments;
  Address adjusted;  // [row][candidates]
  Address cell_words;  // [row][kCellWords][cells]
  int candidates;
  int cells;
  int cell_tokens;
  int pass;
};

struct ConvolveArguments {
  Strided inputs;
  Strided dynamic;
  Address base;
  Address outputs;
  int block_rows;
  int group;
};

struct ChooseDraftsArguments {
  Strided logits;
  Strided hidden;
  Address tokens;
  Address requests;
  Address predecessors;
  Address successors;
  Address gates;
  Address confidence_weights;
  Address confidence_bias;
  Address shortlists;
  Address drafts;
  int block_rows;
  int first_row;
  int best;
  int rank;
};

struct Grid {
  int rows;
  int columns;
  int merge_side;
  int patches;
};

struct CutPatchesArguments {
  Grid grid;
  Strided outputs;
  Address pixels;
  float mean[3];
  float deviation[3];
  int first_patch;
  int frames;
  int side;
  int group_frames;
  int copies;
};

struct LayerNormArguments {
  Strided residual;
  Address delta;
  Address normed;
  Address delta_bias;
  Address weight;
  Address bias;
  float epsilon;
};

struct AddBiasArguments {
  Strided values;
  Address bias;
  int gelu;
};

// A plane is [patch][kPatchHeadWidth].
struct PatchHeadsArguments {
  Grid grid;
  Strided queries;
  Address planes;
  Address projections;
  Address bias;
  Address rotations;
  int heads;
  int head_width;
  int first_patch;
  int rows;
};
