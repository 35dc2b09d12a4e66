#pragma once

// The admin routes, which follow vLLM's: adapters that come and go, and what an RL trainer calls between its steps.

#include "api/endpoints.h"

namespace sluice::api {

// The release of vLLM whose routes these follow. Trainers choose what to call by it.
inline constexpr std::string_view kFollowedVllmVersion = "0.36.0";

ParsedRequest parse_adapter_load(const ApiRequest& request);
// prime-rl's route, which always replaces, and answers in JSON.
ParsedRequest parse_adapter_replacement(const ApiRequest& request);
ParsedRequest parse_adapter_unload(const ApiRequest& request);
// Loads `folder` and gives it the name, without the checks that a request's path gets.
void add_adapter(const ServedModel& model, const std::string& name, const std::string& path, const std::string& folder);

ParsedRequest parse_pause(const ApiRequest& request);
ParsedRequest parse_resume(const ApiRequest& request);
ParsedRequest parse_sleep(const ApiRequest& request);
ParsedRequest parse_wake_up(const ApiRequest& request);
std::unique_ptr<Answer> report_paused(const ApiRequest& request);
std::unique_ptr<Answer> report_sleeping(const ApiRequest& request);
std::unique_ptr<Answer> abort_requests(const ApiRequest& request);
std::unique_ptr<Answer> reset_prefix_cache(const ApiRequest& request);
std::unique_ptr<Answer> describe_server(const ApiRequest& request);
std::unique_ptr<Answer> report_world_size(const ApiRequest& request);

// Token ids in, and token ids out.
ParsedRequest parse_generate(const ApiRequest& request);

}  // namespace sluice::api
