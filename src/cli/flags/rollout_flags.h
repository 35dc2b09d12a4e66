#pragma once

#include "cli/flags/serve_flags.h"
#include "server/access/admin_key.h"

namespace sluice::cli {

// Those for adapters and for trainers.
void add_rollout_flags(CLI::App& command, ServeOptions& options);

// From the flag or the environment. Nothing without --enable-admin-routes.
std::optional<server::AdminKey> admin_key_of(const ServeOptions& options);

}  // namespace sluice::cli
