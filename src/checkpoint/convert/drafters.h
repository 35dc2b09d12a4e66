#pragma once

// The drafters' part of a conversion.

#include "checkpoint/convert/plan.h"

namespace sluice {

// As the MLX conversions hold them: a shard each, with 8-bit stacked projections, and a key of the config.
void add_dspark(const std::filesystem::path& folder, ConversionPlan& plan);
void add_dflash2(const std::filesystem::path& folder, ConversionPlan& plan);

// As the release holds it.
void copy_dspark(const std::filesystem::path& folder, ConversionPlan& plan);

}  // namespace sluice
