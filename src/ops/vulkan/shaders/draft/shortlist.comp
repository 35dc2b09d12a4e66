#version 460
// The shortlists of ops/drafting.h. A workgroup for each class of each row.

#define ARGUMENTS ChooseDraftsArguments
#include "common/prelude.glsl"

layout(local_size_x = kWorkgroupSize) in;

int own_class() { return workgroup() % kShortlistClasses; }

uint64_t key_at(int index) {
  const int token = (index / kClassRun * kShortlistClasses + own_class()) * kClassRun + index % kClassRun;
  return ranking_key(load_float(row_of(args.logits, workgroup() / kShortlistClasses), token), token);
}
#include "common/radix_select.glsl"

void main() {
  const int kRound = kShortlistClasses * kClassRun;
  const int tokens = args.logits.width;
  const int size = tokens / kRound * kClassRun + clamp(tokens % kRound - own_class() * kClassRun, 0, kClassRun);
  find_best_keys(size, 1ul, kShortlistDepth);
  if (thread() >= kShortlistDepth) return;
  store_pair(args.shortlists, workgroup() * kShortlistDepth + thread(),
             thread() < size ? best_keys[thread()] : uvec2(0));
}
