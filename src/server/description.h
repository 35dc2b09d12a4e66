#pragma once

// What the server says of itself, whatever its model.

#include <string>
#include <string_view>

namespace sluice::server {

// For a trainer, which chooses what to call by vLLM's version, and would take Sluice's own for a very old one.
std::string trainer_version_json();
std::string version_json(std::string_view root_path);
// The file openapi.json, with the version and the root path filled in.
std::string openapi_json(std::string_view root_path);

}  // namespace sluice::server
