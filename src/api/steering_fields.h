#pragma once

#include "api/field.h"
#include "api/served_model.h"

namespace sluice {

// From the three penalties, `logit_bias`, `allowed_token_ids`, `bad_words` and `min_tokens`.
Steering read_steering(const Field& body, const ServedModel& model);

}  // namespace sluice
