// Attention and the indexer take keys a stage at a time, which is the half of a block that fits shared memory. The
// shader first defines kWidth, kQueries and load_plane_chunk().

const int kThreads = kAttentionThreads;
layout(local_size_x = kThreads) in;

const int kQuads = kWidth / 4;
const int kChunks = kWidth / 8;
const int kOwnChunks = kStageTokens * kChunks / kThreads;
// These two put neighbouring tokens in other banks.
const int kStageStride = kChunks + 1;
const int kScoreStride = kScoredQueries + 4;
const int kRuns = kThreads / kScoredQueries;
const int kRunTokens = kStageTokens / kRuns;

shared uvec4 staged[kStageTokens * kStageStride];  // bf16
shared float scores[kStageTokens * kScoreStride];
shared float run_values[kRuns][kScoredQueries];

// The stage that starts at token `start` of its block. Only its own tokens from `first` up to `end` count.
struct Stage {
  int start;
  int first;
  int end;
};

// The nth stage of a block, of which the tokens from `first` up to `end` count. It may have none of those.
Stage stage_of(int nth, int first, int end) {
  const int start = nth * kStageTokens;
  return Stage(start, max(first - start, 0), min(end - start, kStageTokens));
}

struct Fetched {
  uvec4 chunks[kOwnChunks];
};

// A token that does not count may hold anything, so one that does is read in its place.
Fetched fetch_stage(Address plane, Stage stage) {
  Fetched fetched;
  [[unroll]] for (int i = 0; i < kOwnChunks; ++i) {
    const int place = i * kThreads + thread();
    const int token = stage.start + clamp(place / kChunks, stage.first, stage.end - 1);
    fetched.chunks[i] = load_plane_chunk(plane, token, place % kChunks);
  }
  return fetched;
}

void store_stage(Fetched fetched) {
  [[unroll]] for (int i = 0; i < kOwnChunks; ++i) {
    const int place = i * kThreads + thread();
    staged[place / kChunks * kStageStride + place % kChunks] = fetched.chunks[i];
  }
}

// For reductions over the tokens, a thread takes one query's scores in a run of them.
int run_query() { return thread() % kScoredQueries; }
int own_run() { return thread() / kScoredQueries; }
int run_place(int i) { return (own_run() * kRunTokens + i) * kScoreStride + run_query(); }

struct Run {
  float scores[kRunTokens];
};

// Of run_query(), with minus infinity for the tokens that do not count.
Run load_run(Stage stage) {
  Run run;
  [[unroll]] for (int i = 0; i < kRunTokens; ++i) {
    const int token = own_run() * kRunTokens + i;
    const float score = scores[run_place(i)];
    run.scores[i] = token >= stage.first && token < stage.end && run_query() < kQueries ? score : -kInfinity;
  }
  return run;
}

// In all of run_query()'s runs.
float largest_score(Run own) {
  float largest = -kInfinity;
  [[unroll]] for (int i = 0; i < kRunTokens; ++i)
    largest = max(largest, own.scores[i]);
  run_values[own_run()][run_query()] = largest;
  barrier();
  [[unroll]] for (int run = 0; run < kRuns; ++run)
    largest = max(largest, run_values[run][run_query()]);
  return largest;
}
