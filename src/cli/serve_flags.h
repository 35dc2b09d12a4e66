#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "api/served_model.h"
#include "engine/start.h"
#include "server/api_keys.h"

namespace sluice {

struct ServeOptions {
  std::string model = "synthetic:tiny";
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string served_name;
  std::vector<std::string> api_keys;
  std::optional<std::string> api_key_file;
  std::vector<std::string> allowed_origins;
  std::optional<std::string> template_path;
  std::string template_variables = "{}";
  std::optional<std::string> effort;
  int max_queued = kDefaultMaxQueued;
  int shutdown_seconds = 25;  // Kubernetes kills after 30
  MediaOptions media;
  EngineOptions engine;
};

// `options` must outlive the parsing of the command line.
void add_serve_flags(CLI::App& command, ServeOptions& options);

// Those of the flags, or else of the environment. Nothing if neither has any.
std::optional<ApiKeys> api_keys_of(const ServeOptions& options);
ChatDefaults chat_defaults_of(const ServeOptions& options);

}  // namespace sluice
