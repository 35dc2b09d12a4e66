#pragma once

#include "checkpoint/config.h"
#include "checkpoint/json.h"

namespace sluice {

// Positions per radian.
float rope_period(double theta, int pair, int pairs);

// Sets `rope` and `max_positions` from the object that holds the text model's keys.
void read_rope(const JsonValue& text, ModelConfig& config);

}  // namespace sluice
