// The baseline's attention. To sum the values, a thread takes two queries and eight of their columns.

#include "attention/running_softmax.glsl"
#include "attention/scores.glsl"

vec4 value_sums[4] = vec4[](vec4(0), vec4(0), vec4(0), vec4(0));  // the ith is own_quad(i) of own_query(i)

int own_chunk() { return thread() % 16; }
int own_quad(int i) { return 2 * own_chunk() + i % 2; }
int own_query(int i) { return thread() / 16 * 2 + i / 2; }

// At least one of the stage's tokens must count.
void attend_stage(Address key_plane, Address value_plane, Stage stage, float scale) {
  const Fetched keys = fetch_stage(key_plane, stage);
  const Fetched values = fetch_stage(value_plane, stage);
  score_stage(keys);
  store_stage(values);

  Run run = load_run(stage);
  const float shrink = weigh(run, scale);
  [[unroll]] for (int i = 0; i < kRunTokens; ++i)
    scores[run_place(i)] = run.scores[i];
  if (own_run() == 0) query_values[run_query()] = shrink;
  barrier();

  if (own_chunk() >= kChunks) return;
  precise vec4 sums[4];
  [[unroll]] for (int i = 0; i < 4; ++i)
    sums[i] = value_sums[i] * query_values[own_query(i)];
  for (int first = stage.first / 8 * 8; first < stage.end; first += 8) {
    [[unroll]] for (int next = 0; next < 8; ++next) {
      const uvec4 chunk = staged[(first + next) * kStageStride + own_chunk()];
      [[unroll]] for (int i = 0; i < 4; ++i) {
        const float weight = scores[(first + next) * kScoreStride + own_query(i)];
        sums[i] = fma(vec4(weight), from_bf16s(i % 2 == 0 ? chunk.xy : chunk.zw), sums[i]);
      }
    }
  }
  value_sums = sums;
}
