#pragma once

// Anthropic's Messages API.

#include <memory>

#include "api/anthropic_format.h"
#include "api/endpoints.h"

namespace sluice {

std::unique_ptr<Answer> create_message(const ApiRequest& request);
std::unique_ptr<Answer> count_message_tokens(const ApiRequest& request);
std::unique_ptr<Answer> list_anthropic_models(const ApiRequest& request);

}  // namespace sluice
