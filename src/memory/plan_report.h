#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "memory/plan.h"

namespace sluice {

// For the log: a line for each tier.
std::vector<std::string> describe(const MemoryNeeds& needs, const MemoryPlan& plan, std::string_view cache_format);

}  // namespace sluice
