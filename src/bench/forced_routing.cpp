#include "bench/forced_routing.h"

#include "experts/ranking.h"
#include "ops/route.h"

namespace sluice::bench {

class ForcedRouting::Table final : public model::RouteTable {
 public:
  Table(const ForcedRouting& routing, device::Device& device, const checkpoint::RankShard& own,
        device::Collectives* collectives, ops::RowKind kind, int max_rows)
      : lookup_(routing.lookup_), config_(routing.whole_.config()), collectives_(collectives), kind_(kind) {
    for (int rank = 0; rank < (own.rank == 0 ? own.layout.ranks() : 1); ++rank) {
      const checkpoint::RankShard shard = rank == 0 ? own : checkpoint::shard_of(routing.whole_, own.layout, rank);
      const int layers =
          shard.stages.empty() ? static_cast<int>(config_.layers.size()) : shard.stages[shard.stage()].count;
      parts_.push_back(
          {shard, layers, {device, std::max(words(layers, max_rows), words(layers, experts::kMostRankedRows))}});
    }
  }

  void assign(std::span<const model::TokenRun> runs) override {
    rows_ = 0;
    for (const model::TokenRun& run : runs) rows_ += std::ssize(run.tokens);
    if (parts_.front().shard.rank > 0) return;
    ptrdiff_t row = 0;
    int draft = -1;
    for (const model::TokenRun& run : runs) {
      // In a step, each draft is a run of its own after its sequence's.
      draft = kind_ == ops::RowKind::kDecode && row > 0 && (&run)[-1].sequence == run.sequence ? draft + 1 : -1;
      for (Part& part : parts_) fill(part, run, lookup_(run.request, draft), row);
      row += std::ssize(run.tokens);
    }
  }

  void upload() override {
    if (Part& own = parts_.front(); own.shard.rank > 0) return collectives_->receive(0, own.words.data(), bytes(own));
    std::vector<device::Outgoing> outgoing;
    for (Part& part : parts_) {
      part.words.upload(0, bytes(part) / sizeof(int32_t));
      if (part.shard.rank > 0) outgoing.push_back({part.shard.rank, part.words.data(), bytes(part)});
    }
    if (!outgoing.empty()) collectives_->exchange(outgoing, {});
  }

  model::Routes at(int layer, int first_row) const override {
    const Part& own = parts_.front();
    return {own.words.data() + index(layer, first_row),
            reinterpret_cast<const float*>(own.words.data() + index(own.layers + layer, first_row))};
  }

  const int32_t* rankings() const override { return parts_.front().words.data() + index(2 * parts_.front().layers, 0); }

 private:
  struct Part {
    checkpoint::RankShard shard;
    int layers;
    device::MirroredArray<int32_t> words;  // picks[layers][rows][picks a row], and then their weights and the rankings
  };

  ptrdiff_t index(int layer, ptrdiff_t row) const { return (layer * rows_ + row) * config_.experts_per_token; }
  int ranking_size(size_t rows) const {
    return kind_ == ops::RowKind::kDecode && rows <= experts::kMostRankedRows ? config_.experts : 0;
  }
  size_t words(size_t layers, size_t rows) const {
    return layers * rows * (2 * config_.experts_per_token + ranking_size(rows));
  }
  uint64_t bytes(const Part& part) const { return sizeof(int32_t) * words(part.layers, rows_); }

  void fill(Part& part, const model::TokenRun& run, const ForcedPicks& forced, ptrdiff_t first_row) {
    const ops::RouteArgs own{.first_own = part.shard.experts.first, .own_experts = part.shard.experts.count};
    const auto weight = static_cast<int32_t>(float_bits(config_.routed_scale / config_.experts_per_token));
    const int ranks = ranking_size(rows_);
    for (int layer = 0; layer < part.layers; ++layer) {
      int32_t* picks = part.words.host() + index(layer, first_row);
      int32_t* weights = part.words.host() + index(part.layers + layer, first_row);
      int32_t* rankings = part.words.host() + index(2 * part.layers, 0) + (layer * rows_ + first_row) * ranks;
      for (int row = 0; row < std::ssize(run.tokens); ++row) {
        const std::span ranking = forced.ranking(run.first_position + row, part.shard.first_layer() + layer);
        for (const int expert : ranking.first(config_.experts_per_token)) {
          *picks = own.own_place(expert);
          *weights++ = *picks++ == own.own_experts ? 0 : weight;
        }
        for (int rank = 0; rank < ranks; ++rank) {
          *rankings++ = rank < std::ssize(ranking) ? own.own_place(ranking[rank]) : own.own_experts;
        }
      }
    }
  }

  const Lookup& lookup_;
  const checkpoint::ModelConfig& config_;
  device::Collectives* collectives_;
  ops::RowKind kind_;
  std::vector<Part> parts_;  // this rank's, and on rank 0 the others' too
  ptrdiff_t rows_ = 0;
};

std::unique_ptr<model::RouteTable> ForcedRouting::open(device::Device& device, const checkpoint::RankShard& shard,
                                                       device::Collectives* collectives, ops::RowKind kind,
                                                       int max_rows) {
  return std::make_unique<Table>(*this, device, shard, collectives, kind, max_rows);
}

}  // namespace sluice::bench
