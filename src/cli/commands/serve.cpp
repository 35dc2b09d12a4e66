#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>
#include <csignal>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/log.h"
#include "cli/commands/commands.h"
#include "cli/flags/rollout_flags.h"
#include "cli/model/hub_model.h"
#include "cli/serve/credentials.h"
#include "net/address.h"
#include "net/http_client.h"
#include "platform/events.h"
#include "platform/service.h"
#include "server/http/server.h"

namespace sluice::cli {
namespace {

constexpr std::chrono::milliseconds kFaultCheckPause{250};
// After a fault, for its errors to reach the clients and for the other ranks to be ended.
constexpr std::chrono::seconds kFaultGrace{1};
constexpr std::chrono::seconds kLongestTeardown{60};
constexpr std::chrono::seconds kLongestNetworkDelay{1};

server::AllowedHosts allowed_hosts_of(const ServeOptions& options) {
  std::vector<std::string> names = options.allowed_hosts;
  names.insert(names.end(), {options.host, net::own_host_name(/*ask_resolver=*/false)});
  if (options.host != ServeOptions().host) names.push_back(net::own_host_name(/*ask_resolver=*/true));
  return server::AllowedHosts(std::move(names));
}

std::string in_shell_quotes(std::string_view text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

void announce(const LoadedModel& model, const ServeOptions& options, const std::string& url, bool needs_key) {
  model.warn_if_not_real();
  log_info(fmt::format("ready: serving {} at {}/v1, with a window of {} tokens", model.served.name, url,
                       model.generator->window()));
  if (!options.socket_file) log_info(fmt::format("to chat and watch the server, open {}/ in a browser", url));
  const bool is_pocket = is_pocket_model(*model.checkpoint);
  log_info(fmt::format(
      R"(try: curl {}/v1/chat/completions{}{} -d '{{"messages": [{{"role": "user", "content": "{}"}}], "max_tokens": 128}}')",
      url, options.socket_file ? " --unix-socket " + in_shell_quotes(*options.socket_file) : "",
      needs_key ? " -H 'Authorization: Bearer YOUR_KEY'" : "", is_pocket ? kPocketPrompts.front() : "Hi"));
  if (is_pocket) log_info(fmt::format("prompts that work: \"{}\"", fmt::join(kPocketPrompts, "\", \"")));
}

// An engine does not recover, so the process makes way for a new one.
void exit_if_failed(const engine::Generator& generator, server::Router& router, const server::HttpServer& server) {
  const std::optional<std::string> fault = generator.fault();
  if (!fault) return;
  std::this_thread::sleep_for(kFaultGrace);
  router.drain();
  server.wait_for_requests(kFaultGrace);
  log_error("exiting, because the engine has failed: " + *fault);
  exit_with_failure();
}

// Destructors join threads, and one may be stuck that the watchdog has yet to notice.
void limit_teardown() {
  std::thread([] {
    std::this_thread::sleep_for(kLongestTeardown);
    log_error(
        fmt::format("exiting, because a device, disk or thread is still busy after {} s", kLongestTeardown.count()));
    exit_with_failure();
  }).detach();
}

void drain(server::Router& router, const server::HttpServer& server, std::chrono::seconds most) {
  router.drain();
  const size_t running = server.wait_for_requests({});
  log_info(running == 0 ? "stopping"
                        : fmt::format("stopping: waiting up to {} s for requests in progress ({}); a second signal "
                                      "stops at once",
                                      most.count(), running));
  if (const size_t left = server.wait_for_requests(most); left > 0) {
    log_warning(fmt::format("ending the requests that did not finish in time ({})", left));
  }
}

void prepare_routing_trace(engine::EngineOptions& options) {
  if (!options.routing_trace) return;
  if (options.ranks.ranks() > 1) {
    throw CLI::ValidationError("--routing-trace", "needs a single rank, since each of several sees only its own share");
  }
  options.enforce_eager = true;  // the host reads every MoE layer's scores
}

void serve(const ServeOptions& options) {
  std::signal(SIGHUP, SIG_IGN);  // the other ranks have nothing to reload
  if (engine::is_worker_rank(options.engine)) return run_as_worker(options);
  const std::optional<server::ApiKeys> keys = api_keys_of(options);
  const server::ListenOptions address{.host = options.host,
                                      .port = static_cast<uint16_t>(options.port),
                                      .socket_file = options.socket_file,
                                      .tls = tls_of(options)};
  if (options.media.fetching.is_on()) net::load_http_client();
  platform::catch_stop_signals();
  platform::catch_reload_signal();
  std::optional<LoadedModel> model;  // declared first, because it must outlive the server
  server::Router router(keys, server::Cors(options.allowed_origins), allowed_hosts_of(options), options.root_path,
                        admin_key_of(options));
  server::HttpServer server(address, router);
  CredentialReloader reloader(options, router, server, keys.has_value());
  log_info("listening on " + options.socket_file.value_or(server.url()));
  if (!keys && !server.is_local() &&
      options.tls.client_certificate != server::TlsOptions::ClientCertificate::kRequired) {
    log_warning(
        "no key is set, so anyone who can reach this port can use the server; set SLUICE_API_KEY or --api-key-file");
  }

  platform::notify_service_manager("STATUS=Loading the model");
  model.emplace(options);
  platform::throw_if_stopped();
  reloader.reload_if_asked();  // a key may have been revoked during the load
  router.open(model->served);
  announce(*model, options, server.local_url(), keys.has_value());
  platform::notify_service_manager("READY=1\nSTATUS=Serving");

  while (!platform::wait_for_stop_signal(kFaultCheckPause)) {
    exit_if_failed(*model->generator, router, server);
    reloader.reload_if_asked();
    // The engine has a watchdog of its own, so systemd's is for this thread and the network's.
    if (server.is_responsive(kLongestNetworkDelay)) platform::notify_service_manager("WATCHDOG=1");
  }
  platform::notify_service_manager("STOPPING=1\nSTATUS=Finishing the requests in progress");
  drain(router, server, std::chrono::seconds(options.shutdown_seconds));
  exit_if_failed(*model->generator, router, server);
  limit_teardown();
}

}  // namespace

void add_serve_command(CLI::App& app) {
  const auto options = std::make_shared<ServeOptions>();
  CLI::App& command = *app.add_subcommand("serve", "Serve a model over HTTP");
  add_serve_flags(command, *options);
  command.preparse_callback([](size_t /*arguments*/) { log_in_background(); });  // some flags log as they are read
  command.callback([options] {
    prepare_routing_trace(options->engine);
    serve(*options);
  });
}

}  // namespace sluice::cli
