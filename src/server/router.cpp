#include "server/router.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "api/anthropic/routes.h"
#include "api/endpoints.h"
#include "api/responses/routes.h"
#include "api/rollout/routes.h"
#include "base/strings.h"
#include "server/description.h"
#include "server/page.h"

namespace sluice::server {
namespace {

enum class Verb { kGet, kPost };
enum class Access { kWithKey, kOpen, kAdmin };

struct Route {
  Verb verb;
  std::string_view path;
  api::ParsedRequest (*endpoint)(const api::ApiRequest&);
  api::ErrorShape error_shape = api::openai_error;
  Access access = Access::kWithKey;
  api::ParsedRequest (*deletion)(const api::ApiRequest&) = nullptr;  // where it takes DELETE too
  std::string (*document)(std::string_view root_path) = nullptr;     // in place of an endpoint, so it needs no model
};

constexpr Route admin_route(Verb verb, std::string_view path, api::ParsedRequest (*endpoint)(const api::ApiRequest&)) {
  return {verb, path, endpoint, api::openai_error, Access::kAdmin};
}

constexpr std::string_view kAnyId = "{id}";

constexpr auto kRoutes = std::to_array<Route>({
    {Verb::kPost, "/v1/chat/completions", api::parse_chat_completion},
    {Verb::kPost, "/v1/completions", api::parse_completion},
    {Verb::kPost, "/v1/responses", api::parse_response},
    {Verb::kPost, "/v1/responses/input_tokens", api::parse_response_count},
    {Verb::kPost, "/v1/responses/compact", api::parse_compaction},
    {Verb::kGet, "/v1/responses/{id}", api::at_once<api::read_stored_response>, api::openai_error, Access::kWithKey,
     api::at_once<api::delete_stored_response>},
    {Verb::kPost, "/v1/messages", api::parse_message, api::anthropic_error},
    {Verb::kPost, "/v1/messages/count_tokens", api::parse_message_count, api::anthropic_error},
    {Verb::kPost, "/anthropic/v1/messages", api::parse_message, api::anthropic_error},
    {Verb::kPost, "/anthropic/v1/messages/count_tokens", api::parse_message_count, api::anthropic_error},
    {Verb::kGet, "/anthropic/v1/models", api::at_once<api::list_models>, api::anthropic_error},
    {Verb::kGet, "/anthropic/v1/models/{id}", api::at_once<api::describe_model>, api::anthropic_error},
    {Verb::kGet, "/v1/models", api::at_once<api::list_models>},
    {Verb::kGet, "/v1/models/{id}", api::at_once<api::describe_model>},
    {Verb::kPost, "/tokenize", api::parse_tokenize},
    {Verb::kPost, "/detokenize", api::at_once<api::detokenize>},
    {Verb::kGet, "/tokenizer_info", api::at_once<api::describe_tokenizer>},
    {Verb::kGet, "/status", api::at_once<api::report_status>},
    {Verb::kGet, "/health", api::at_once<api::check_health>, api::openai_error, Access::kOpen},
    {Verb::kGet, "/", api::at_once<api::check_health>, api::openai_error, Access::kOpen},  // Claude Code probes it
    {Verb::kGet, "/metrics", api::at_once<api::report_metrics>, api::openai_error, Access::kOpen},
    {.verb = Verb::kGet, .path = "/version", .access = Access::kOpen, .document = version_json},
    {.verb = Verb::kGet, .path = "/openapi.json", .access = Access::kOpen, .document = openapi_json},
    admin_route(Verb::kPost, "/v1/load_lora_adapter", api::parse_adapter_load),
    admin_route(Verb::kPost, "/v1/unload_lora_adapter", api::parse_adapter_unload),
    admin_route(Verb::kPost, "/load_lora_adapter", api::parse_adapter_replacement),
    admin_route(Verb::kPost, "/pause", api::parse_pause),
    admin_route(Verb::kPost, "/resume", api::parse_resume),
    admin_route(Verb::kGet, "/is_paused", api::at_once<api::report_paused>),
    admin_route(Verb::kPost, "/abort_requests", api::at_once<api::abort_requests>),
    admin_route(Verb::kPost, "/sleep", api::parse_sleep),
    admin_route(Verb::kPost, "/wake_up", api::parse_wake_up),
    admin_route(Verb::kGet, "/is_sleeping", api::at_once<api::report_sleeping>),
    admin_route(Verb::kPost, "/reset_prefix_cache", api::at_once<api::reset_prefix_cache>),
    admin_route(Verb::kGet, "/server_info", api::at_once<api::describe_server>),
    admin_route(Verb::kGet, "/get_world_size", api::at_once<api::report_world_size>),
    admin_route(Verb::kPost, "/inference/v1/generate", api::parse_generate),
});

std::string_view without_last_slash(std::string_view path) {
  return path.size() > 1 && path.ends_with('/') ? path.substr(0, path.size() - 1) : path;
}

// An id is all the rest of the path, since a model's name may have slashes.
std::string_view before_id(const Route& route) { return route.path.substr(0, route.path.find(kAnyId)); }

const Route* find_route(std::string_view path) {
  path = without_last_slash(path);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  if (route == kRoutes.end()) {
    route = std::ranges::find_if(kRoutes, [path](const Route& other) {
      return other.path.ends_with(kAnyId) && path.starts_with(before_id(other));
    });
  }
  return route == kRoutes.end() ? nullptr : route;
}

const Route& route_for(std::string_view path) {
  if (const Route* route = find_route(path)) return *route;
  std::vector<std::string_view> paths;
  for (const Route& route : kRoutes) {
    if (route.access != Access::kAdmin) paths.push_back(route.path);
  }
  throw api::ApiError(404, fmt::format("there is no such route; this server has {}", fmt::join(paths, ", ")),
                      "not_found");
}

}  // namespace

Router::Router(std::optional<ApiKeys> keys, Cors cors, AllowedHosts hosts, std::string root_path,
               std::optional<AdminKey> admin_key)
    : cors_(std::move(cors)),
      hosts_(std::move(hosts)),
      root_path_(std::move(root_path)),
      admin_key_(std::move(admin_key)) {
  if (keys) replace_keys(std::move(*keys));
}

void Router::replace_keys(ApiKeys keys) {
  if (admin_key_ && admin_key_->is_among(keys))
    throw Error("the admin key is also an API key, and must be one of its own");
  const std::lock_guard lock(mutex_);
  if (key_set_) keys.take_over_from(key_set_->keys);
  api::Accounts accounts = keys.accounts();
  key_set_ = std::make_shared<const KeySet>(KeySet{std::move(keys), std::move(accounts)});
}

std::shared_ptr<const Router::KeySet> Router::key_set() const {
  const std::lock_guard lock(mutex_);
  return key_set_;
}

std::string Router::without_root(std::string path) const {
  if (path.starts_with(root_path_ + '/') && find_route(path) == nullptr) path.erase(0, root_path_.size());
  return path;
}

Router::Ticket Router::admit(const RequestHead& head) const {
  const std::shared_ptr<const KeySet> set = key_set();
  if (!set) hosts_.admit(head);
  cors_.admit(head);
  if (cors_.is_preflight(head) || page_file_for(head) != nullptr) return {.is_for_anyone = true};
  // The page names its files relative to itself.
  if (!root_path_.empty() && head.path == root_path_ && find_route(head.path) == nullptr) {
    throw api::ApiError(307, fmt::format("the server is at {}/", root_path_), "moved");
  }
  const Route& route = route_for(head.path);
  const ApiKeys::Key* key = admin_key_ ? admin_key_->admit(head) : nullptr;
  const bool is_admin = key != nullptr;
  if (route.access == Access::kAdmin && !is_admin) {
    if (!admin_key_) throw api::ApiError(404, fmt::format("{} needs --enable-admin-routes", route.path), "not_found");
    throw api::ApiError(
        401, "the admin key is missing or wrong; send it as 'Authorization: Bearer KEY', or as the URL's password",
        "invalid_admin_key");
  }
  if (set && !is_admin) key = set->keys.admit(head);
  const bool lacks_key = set && key == nullptr;
  // A page that rebinds its name has no key, so this is all that it could read from a server with keys.
  if (lacks_key && route.endpoint == api::at_once<api::report_metrics>) hosts_.admit(head);
  if (lacks_key && route.access == Access::kWithKey) {
    throw api::ApiError(401,
                        "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
                        "invalid_api_key");
  }
  const bool is_usual =
      route.verb == Verb::kPost ? head.method == "POST" : head.method == "GET" || head.method == "HEAD";
  if (!is_usual && (head.method != "DELETE" || route.deletion == nullptr)) {
    throw api::ApiError(405, fmt::format("{} takes {}", route.path, allowed_methods(route.path)), "method_not_allowed");
  }
  if (route.document != nullptr) return {.is_for_anyone = true, .is_admin = is_admin};
  if (model_ == nullptr) throw api::ApiError(503, "the model is still loading", "loading");
  if (draining_ && route.endpoint != api::at_once<api::report_metrics>) throw api::shutting_down();

  const bool has_other_keys = set && set->keys.size() + (admin_key_ ? 1 : 0) > 1;
  Ticket ticket{.is_for_anyone = route.access == Access::kOpen, .has_other_keys = has_other_keys};
  if (key == nullptr) return ticket;
  ticket.caller = {.account = key->account, .limits = key->limits};
  ticket.caller.all_accounts = set ? std::shared_ptr<const api::Accounts>(set, &set->accounts) : admin_key_->accounts();
  ticket.cache_scope = key->cache_scope;
  return ticket;
}

api::ParsedRequest Router::parse(const RequestHead& head, const Ticket& ticket, std::string_view body, api::Wake wake,
                                 std::shared_ptr<api::RequestMemory::Reservation> memory) const {
  if (cors_.is_preflight(head)) return api::answered(api::text_answer("", "text/plain"));
  if (const PageFile* file = page_file_for(head)) {
    return api::answered(api::text_answer(std::string(file->text), std::string(content_type_of(*file))));
  }
  const Route& route = route_for(head.path);
  if (route.document == version_json && ticket.is_admin) return api::answered(api::json_answer(trainer_version_json()));
  if (route.document != nullptr) return api::answered(api::json_answer(route.document(root_path_)));
  const auto endpoint = head.method == "DELETE" ? route.deletion : route.endpoint;
  return endpoint({.model = *model_,
                   .body = body,
                   .wake = std::move(wake),
                   .cache_scope = ticket.cache_scope.valid() ? ticket.cache_scope.get() : "",
                   .has_other_keys = ticket.has_other_keys,
                   .memory = std::move(memory),
                   .id = without_percent_escapes(without_last_slash(head.path).substr(before_id(route).size())),
                   .caller = ticket.caller,
                   .query = head.query});
}

api::ErrorShape Router::error_shape(std::string_view path) {
  const std::string folder = std::string(path) + '/';
  const auto segments_shared = [&folder](const Route& route) {
    const std::string other = std::string(route.path) + '/';
    return std::count(folder.begin(), std::ranges::mismatch(folder, other).in1, '/');
  };
  return std::ranges::max_element(kRoutes, {}, segments_shared)->error_shape;
}

std::string_view Router::allowed_methods(std::string_view path) {
  const Route& route = route_for(path);
  if (route.deletion != nullptr) return "GET, HEAD, DELETE";
  return route.verb == Verb::kPost ? "POST" : "GET, HEAD";
}

}  // namespace sluice::server
