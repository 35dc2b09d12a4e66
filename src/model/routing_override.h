#pragma once

// A way to route tokens other than by the router, given to the engine at start-up. Serving has none. The router still
// runs, and takes its usual time; its picks are just not used.

#include <memory>
#include <span>

#include "checkpoint/sharding/shard.h"
#include "device/device.h"
#include "ops/rows.h"

namespace sluice::model {

struct TokenRun;  // in model/forward_batch.h

// In the device's memory, as ops/route.h writes them.
struct Routes {
  const int32_t* picks = nullptr;
  const float* weights = nullptr;
};

// The routes of one batch at a time. Every rank makes the same calls.
class RouteTable {
 public:
  virtual ~RouteTable() = default;
  virtual void assign(std::span<const TokenRun> runs) = 0;
  // It may be captured in a graph, once for each number of rows.
  virtual void upload() = 0;
  virtual Routes at(int layer, int first_row) const = 0;
  // In the device's memory, as ExpertStore::observe_rankings() takes them. Only a step that is ranked has any.
  virtual const int32_t* rankings() const = 0;
};

class RoutingOverride {
 public:
  virtual ~RoutingOverride() = default;
  virtual std::unique_ptr<RouteTable> open(device::Device& device, const checkpoint::RankShard& shard,
                                           device::Collectives* collectives, ops::RowKind kind, int max_rows) = 0;
};

}  // namespace sluice::model
