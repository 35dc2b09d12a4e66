// The baseline's products of a few queries with a stage of keys. It follows key_stage.glsl.

shared vec4 query_quads[kQuads][kScoredQueries];

// Fills `scores`. A thread takes two tokens and a quarter of the queries. Afterwards `staged` is free.
void score_stage(Fetched keys) {
  const int kOwnQueries = kQueries / 4;
  const ivec2 tokens = thread() % 32 + ivec2(0, 32);
  const int first_query = thread() / 32 * kOwnQueries;
  barrier();
  store_stage(keys);
  barrier();

  vec2 sums[kOwnQueries];
  [[unroll]] for (int query = 0; query < kOwnQueries; ++query)
    sums[query] = vec2(0);
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const uvec4 first = staged[tokens.x * kStageStride + chunk];
    const uvec4 second = staged[tokens.y * kStageStride + chunk];
    [[unroll]] for (int quad = 0; quad < 2; ++quad) {
      const vec4 firsts = from_bf16s(quad == 0 ? first.xy : first.zw);
      const vec4 seconds = from_bf16s(quad == 0 ? second.xy : second.zw);
      [[unroll]] for (int query = 0; query < kOwnQueries; ++query) {
        const vec4 values = query_quads[2 * chunk + quad][first_query + query];
        [[unroll]] for (int i = 0; i < 4; ++i)
          sums[query] = fma(vec2(values[i]), vec2(firsts[i], seconds[i]), sums[query]);
      }
    }
  }
  [[unroll]] for (int i = 0; i < 2; ++i) {
    [[unroll]] for (int query = 0; query < kOwnQueries; ++query)
      scores[tokens[i] * kScoreStride + first_query + query] = sums[query][i];
  }
  barrier();
}
