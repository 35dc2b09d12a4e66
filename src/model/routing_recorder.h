#pragma once

// Records a routing trace by standing between the decoder and the expert store, so a model that records nothing runs
// none of this. It waits for the device at each MoE layer and only reads, so replies keep their bits.

#include <functional>
#include <memory>
#include <string>

#include "experts/expert_store.h"

namespace sluice::model {

// In the device's memory, as ops/route.h reads them.
struct RouterOutputs {
  ops::View<const float> logit_terms;  // of the rows that were routed last
  const float* bias = nullptr;
};
using RouterLookup = std::function<RouterOutputs(ops::RowKind kind, int layer)>;

// Only for a lone rank. A trace that can take no more ends with a warning, and the model runs on.
std::unique_ptr<experts::ExpertStore> record_routing(std::unique_ptr<experts::ExpertStore> store,
                                                     const experts::ExpertLayout& layout, device::Device& device,
                                                     RouterLookup router, const std::string& path);

}  // namespace sluice::model
