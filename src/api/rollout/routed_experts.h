#pragma once

#include <string>

#include "api/generation/generation.h"

namespace sluice::api {

// A JSON string: the base64 of a .npy array, [tokens][layers][picks]. Its tokens are the prompt's last `prompt_tokens`,
// which may be negative to skip some of the reply too, and all of the reply's but the last, which has not been read.
std::string routed_experts_json(const ReplyDelta& reply, int prompt_tokens, const ServedModel& model);

}  // namespace sluice::api
