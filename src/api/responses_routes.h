#pragma once

// OpenAI's Responses API, without its storage: every request brings its whole history.

#include <memory>

#include "api/endpoints.h"

namespace sluice {

std::unique_ptr<Answer> create_response(const ApiRequest& request);
std::unique_ptr<Answer> count_response_tokens(const ApiRequest& request);

}  // namespace sluice
