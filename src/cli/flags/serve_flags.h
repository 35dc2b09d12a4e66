#pragma once

#include <CLI/CLI.hpp>
#include <optional>
#include <string>
#include <vector>

#include "cli/model/loaded_model.h"
#include "server/access/api_keys.h"
#include "server/http/tls.h"

namespace sluice::cli {

struct ServeOptions : ModelOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::optional<std::string> socket_file;
  std::string root_path;
  server::TlsOptions tls;  // off without a certificate
  bool refreshes_tls = false;
  std::vector<std::string> api_keys;
  std::optional<std::string> api_key_file;
  std::optional<std::string> admin_key;
  std::vector<std::string> allowed_origins;
  std::vector<std::string> allowed_hosts;
  int shutdown_seconds = 25;  // Kubernetes kills after 30
};

// `options` must outlive the parsing of the command line.
void add_model_flags(CLI::App& command, ModelOptions& options);  // those that `chat` has too
void add_serve_flags(CLI::App& command, ServeOptions& options);

// Adds the flags of vLLM's that Sluice has no use for under that name, so that a launch line can be pasted. Each does
// what one of ours does, or logs why it has no effect, or is refused where ignoring it would mislead. The help does not
// list them. Call this after the command's own flags have been added.
void add_vllm_flags(CLI::App& command, ModelOptions& options);

// The keys of the flags and the config file, or else of the environment, as the files are now. Nothing if none has any.
std::optional<server::ApiKeys> api_keys_of(const ServeOptions& options);

}  // namespace sluice::cli
