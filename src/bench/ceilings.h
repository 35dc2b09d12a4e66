#pragma once

#include <string>

#include "engine/startup/start.h"
#include "text/json/json.h"

namespace sluice::bench {

// How fast the machine can do one thing alone, in bytes or operations a second. What does not apply is 0.
struct Ceilings {
  double gpu_read = 0;
  double gpu_flops = 0;  // dense bf16, with the kernel set's own instructions
  double link = 0;       // copies from pinned memory to the GPU
  double host_read = 0;
};

// It takes about a second, and gives back the memory that it uses.
Ceilings measure_ceilings(const engine::EngineOptions& options);
// The same, on a back end that is open already and has no model yet.
Ceilings measure_ceilings(const engine::EngineOptions& options, ops::Backend& backend);

std::string describe(const Ceilings& ceilings);
Json ceilings_as_json(const Ceilings& ceilings);

}  // namespace sluice::bench
