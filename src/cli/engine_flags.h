#pragma once

#include <CLI/CLI.hpp>
#include <string>

#include "engine/start.h"

namespace sluice {

// Adds --device, --max-model-len, --max-num-seqs, --max-num-batched-tokens and --threads. `options` must outlive the
// parsing of the command line.
void add_engine_flags(CLI::App& command, EngineOptions& options);

// For Option::transform: a decimal number within the bounds. On its own CLI11 reads "010" as 8.
CLI::Validator whole_number(int least, int most);

}  // namespace sluice
