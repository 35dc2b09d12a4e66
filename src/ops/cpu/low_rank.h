#pragma once

#include "ops/cpu/operations.h"
#include "ops/low_rank.h"

namespace sluice::ops::cpu {

// Neither uses the workspace's memory.
void activate(const Workspace& work, const ActivateArgs& args);
std::unique_ptr<AdapterOps> make_adapter_ops(const Workspace& work);

}  // namespace sluice::ops::cpu
