#pragma once

#include <memory>

#include "ops/low_rank.h"
#include "ops/vulkan/launch.h"

namespace sluice::ops::vulkan {

void activate(Context& context, const ActivateArgs& args);
std::unique_ptr<AdapterOps> make_adapter_ops(Context& context);

}  // namespace sluice::ops::vulkan
