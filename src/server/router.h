#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "api/endpoints.h"
#include "server/access/admin_key.h"
#include "server/access/allowed_hosts.h"
#include "server/access/api_keys.h"
#include "server/access/cors.h"
#include "server/access/request_head.h"

namespace sluice::server {

// Decides who may ask for what, and hands each request to its API. Every method may be called from any thread.
class Router {
 public:
  // What admit() found out. A request keeps it, so it ends as it began though the keys are replaced meanwhile.
  struct Ticket {
    bool is_for_anyone = false;  // the page, or a route that needs no key
    api::Caller caller;
    std::shared_future<std::string> cache_scope;  // none without a key
    bool has_other_keys = false;
    bool is_admin = false;
  };

  // Without `keys`, anyone may ask. `root_path` is empty, or like "/llm". Without `admin_key` there are no admin
  // routes, and with it the model's generator must have a Control.
  explicit Router(std::optional<ApiKeys> keys, Cors cors = {}, AllowedHosts hosts = {}, std::string root_path = {},
                  std::optional<AdminKey> admin_key = {});

  // Until this is called, requests are answered with 503. `model` must outlive the server.
  void open(const api::ServedModel& model) { model_ = &model; }
  // From now on new requests get a 503, but for /metrics. Those that were admitted go on.
  void drain() { draining_ = true; }
  bool is_draining() const { return draining_; }
  const Cors& cors() const { return cors_; }
  // For the requests that follow. Throws Error if the admin key is among them.
  void replace_keys(ApiKeys keys);

  // A RequestHead's path. Some proxies take the root path off and some leave it, so a route has both addresses.
  std::string without_root(std::string path) const;

  // Throws ApiError for a request that can be refused before its body is read.
  Ticket admit(const RequestHead& head) const;
  // For a request that was admitted. Only a POST has memory of its own. parse() throws as the endpoints do.
  std::shared_ptr<api::RequestMemory::Reservation> reserve() const { return model_.load()->request_memory->reserve(); }
  api::ParsedRequest parse(const RequestHead& head, const Ticket& ticket, std::string_view body, api::Wake wake,
                           std::shared_ptr<api::RequestMemory::Reservation> memory) const;

  // The route's; for a path that has no route, that of the first route which shares the most of it.
  static api::ErrorShape error_shape(std::string_view path);
  // For a 405's Allow header.
  static std::string_view allowed_methods(std::string_view path);

 private:
  struct KeySet {
    ApiKeys keys;
    api::Accounts accounts;
  };

  std::shared_ptr<const KeySet> key_set() const;

  mutable std::mutex mutex_;
  std::shared_ptr<const KeySet> key_set_;  // guarded by the mutex; null on a server without keys
  Cors cors_;
  AllowedHosts hosts_;
  std::string root_path_;
  std::optional<AdminKey> admin_key_;
  std::atomic<bool> draining_ = false;
  std::atomic<const api::ServedModel*> model_ = nullptr;
};

}  // namespace sluice::server
