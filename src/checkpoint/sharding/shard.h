#pragma once

// What one rank has of a model.
//
// A stage's ranks divide each layer's heads and the inner width of its MLPs, so that each makes a part of the layer's
// two outputs. All of them have the norms, the router and the indexer's keys. The first stage's ranks also divide the
// head's vocabulary, and rank 0 alone has the embedding and the vision tower.

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sluice::checkpoint {

inline constexpr int kMaxTensorRanks = 8;
inline constexpr int kMaxRanks = 64;

// How a model is divided. Its layers go to `pipeline` stages, each of which is `tensor` neighbouring ranks.
struct RankLayout {
  int tensor = 1;  // a power of two
  int pipeline = 1;
  bool expert_parallel = false;  // a stage's ranks then have some experts each, and not a slice of every one

  int ranks() const { return tensor * pipeline; }
};

struct Portion {
  int first = 0;
  int count = 0;

  int end() const { return first + count; }
};

// The default is the shard of a lone rank.
struct RankShard {
  RankLayout layout;  // with expert_parallel as it turned out
  int rank = 0;
  std::vector<Portion> stages;      // the layers of each
  std::vector<Portion> vocabulary;  // of each rank of the first stage
  Portion query_heads;
  int width_unit = kWidthMultiple;  // in which an MLP is divided
  Portion experts{0, kMaxExperts};
  // Where there is too little of an MLP to go round, a rank computes some of it all the same, and adds none.
  bool adds_dense_mlp = true;
  bool adds_shared_expert = true;
  std::vector<int> taps;  // the layers whose output rank 0's drafter reads

  int stage() const { return rank / layout.tensor; }
  int place() const { return rank % layout.tensor; }  // in the stage
  int first_layer() const { return stages.empty() ? 0 : stages[stage()].first; }
};

// Depends on the headers alone. Throws an Error that names the flag, if the model cannot be divided so.
RankShard shard_of(const Checkpoint& whole, const RankLayout& layout, int rank);

// A smaller model, whose layers count from 0 and whose tensors read only the shard's bytes. Its config keeps the
// whole's vocabulary and number of experts. `whole` must outlive it.
std::unique_ptr<Checkpoint> view_shard(const Checkpoint& whole, const RankShard& shard);

// The channels that a rank has of the whole model's, in each of its layers.
struct ShardChannels {
  Portion queries, keys;  // the keys' are also the values' and the index queries'
  Portion dense, shared, expert;
};
ShardChannels channels_of(const ModelConfig& whole, const RankShard& shard);

// For the log.
std::string describe_shard(const ModelConfig& whole, const RankShard& shard);

}  // namespace sluice::checkpoint
