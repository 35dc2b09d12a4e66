#pragma once

#include <algorithm>
#include <tuple>

#include "engine/depth_policy.h"
#include "engine/sequence.h"
#include "memory/prefix_cache.h"
#include "model/pass.h"

namespace sluice {

// A sequence, and how far the cache has got with it.
struct Task {
  Sequence sequence;
  Chain chain;
  bool is_preparation = false;

  // These have a meaning while it runs.
  int slot = 0;
  int computed = 0;  // leading positions that need not be run
  bool in_pass = false;

  DraftHistory draft_history;
  int drafted_at = 0;  // the sequence's size then

  // The lower goes first.
  auto rank() const { return std::tuple(is_preparation, sequence.priority(), sequence.id()); }

  bool runnable() const { return !sequence.finished() && chain.placed() && !sequence.held_up(); }
  bool reading() const { return runnable() && computed < sequence.prompt_size(); }
  bool replying() const { return runnable() && !reading() && !needs_block(); }
  bool needs_block() const { return chain.size() * kBlockTokens < sequence.size(); }
  TokenRun run(int first, int rows) const {
    return {sequence.tokens().subspan(first, rows), first, slot, sequence.forced_picks(), sequence.media()};
  }

  // The first position from `position` on that has to be run, given the rows that `rows_of` says a block has. The last
  // one always has, since the next token comes from it.
  int next_missing(int position, const auto& rows_of) const {
    const int last = sequence.size() - 1;
    while (position < last) {
      const int index = position / kBlockTokens;
      const int end = index * kBlockTokens + rows_of(chain[index]);
      if (end <= position) break;
      position = end;
    }
    return std::min(position, last);
  }
  void skip_computed() {
    computed = next_missing(computed, [](const Block& block) { return block.rows(); });
  }
};

}  // namespace sluice
