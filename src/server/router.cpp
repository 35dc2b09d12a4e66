#include "server/router.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <utility>

#include "api/anthropic_routes.h"
#include "api/endpoints.h"
#include "api/responses_routes.h"

namespace sluice {
namespace {

enum class Verb { kGet, kPost };
enum class Access { kWithKey, kOpen };

struct Route {
  Verb verb;
  std::string_view path;
  std::unique_ptr<Answer> (*endpoint)(const ApiRequest&);
  ErrorShape error_shape = openai_error;
  Access access = Access::kWithKey;
};

constexpr auto kRoutes = std::to_array<Route>({
    {Verb::kPost, "/v1/chat/completions", create_chat_completion},
    {Verb::kPost, "/v1/completions", create_completion},
    {Verb::kPost, "/v1/responses", create_response},
    {Verb::kPost, "/v1/responses/input_tokens", count_response_tokens},
    {Verb::kPost, "/v1/messages", create_message, anthropic_error},
    {Verb::kPost, "/v1/messages/count_tokens", count_message_tokens, anthropic_error},
    {Verb::kPost, "/anthropic/v1/messages", create_message, anthropic_error},
    {Verb::kPost, "/anthropic/v1/messages/count_tokens", count_message_tokens, anthropic_error},
    {Verb::kGet, "/anthropic/v1/models", list_anthropic_models, anthropic_error},
    {Verb::kGet, "/v1/models", list_models},
    {Verb::kPost, "/tokenize", tokenize},
    {Verb::kPost, "/detokenize", detokenize},
    {Verb::kGet, "/health", check_health, openai_error, Access::kOpen},
    {Verb::kGet, "/metrics", report_metrics, openai_error, Access::kOpen},
});

const Route& route_for(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  if (route != kRoutes.end()) return *route;
  std::array<std::string_view, kRoutes.size()> paths;
  std::ranges::transform(kRoutes, paths.begin(), &Route::path);
  throw ApiError(404, fmt::format("there is no such route; this server has {}", fmt::join(paths, ", ")), "not_found");
}

// Takes a time that depends on the length of `offered` alone, so a guess teaches nothing about the key.
bool same_secret(std::string_view offered, std::string_view key) {
  volatile size_t difference = offered.size() ^ key.size();
  for (size_t index = 0; index < offered.size(); ++index) {
    difference = difference | static_cast<unsigned char>(offered[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(const std::string& authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (strncasecmp(authorization.c_str(), kScheme.data(), kScheme.size()) != 0) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return start == std::string::npos ? std::string_view() : std::string_view(authorization).substr(start);
}

}  // namespace

Router::Router(std::optional<std::string> api_key) : api_key_(std::move(api_key)) {
  // An empty key is usually a shell variable that was not set, and must not leave the server open.
  const auto printable = [](char letter) { return letter > ' ' && letter <= '~'; };
  if (api_key_ && (api_key_->empty() || !std::ranges::all_of(*api_key_, printable))) {
    throw Error("--api-key must be one or more printable ASCII characters, with no spaces");
  }
}

bool Router::has_key(const RequestHead& head) const {
  return !api_key_ || same_secret(bearer_token(head.authorization), *api_key_) ||
         same_secret(head.x_api_key, *api_key_);
}

void Router::admit(const RequestHead& head) const {
  const Route& route = route_for(head.path);
  if (route.access == Access::kWithKey && !has_key(head)) {
    throw ApiError(401, "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'", "invalid_api_key");
  }
  if (route.verb == Verb::kPost ? head.method != "POST" : head.method != "GET" && head.method != "HEAD") {
    throw ApiError(405, fmt::format("{} takes {}", route.path, allowed_methods(route.path)), "method_not_allowed");
  }
  if (model_ == nullptr) throw ApiError(503, "the model is still loading", "loading");
}

std::unique_ptr<Answer> Router::answer(const RequestHead& head, std::string_view body, Wake wake) const {
  return route_for(head.path).endpoint({*model_, body, std::move(wake)});
}

ErrorShape Router::error_shape(std::string_view path) {
  const std::string folder = std::string(path) + '/';
  const auto segments_shared = [&folder](const Route& route) {
    const std::string other = std::string(route.path) + '/';
    return std::count(folder.begin(), std::ranges::mismatch(folder, other).in1, '/');
  };
  return std::ranges::max_element(kRoutes, {}, segments_shared)->error_shape;
}

std::string_view Router::allowed_methods(std::string_view path) {
  return route_for(path).verb == Verb::kPost ? "POST" : "GET, HEAD";
}

}  // namespace sluice
