#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "api/answer.h"
#include "api/served_model.h"

namespace sluice {

// What comes before a request's body.
struct RequestHead {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string x_api_key;
};

// Decides who may ask for what, and hands each request to its API. Every method may be called from any thread.
class Router {
 public:
  explicit Router(std::optional<std::string> api_key);

  // Until this is called, requests are answered with 503. `model` must outlive the server.
  void open(const ServedModel& model) { model_ = &model; }

  // Throws ApiError for a request that can be refused before its body is read.
  void admit(const RequestHead& head) const;
  // For a request that was admitted. Throws as the endpoints do.
  std::unique_ptr<Answer> answer(const RequestHead& head, std::string_view body, Wake wake) const;

  // That of the route; for a path that has none, that of the first route which shares the most of it.
  static ErrorShape error_shape(std::string_view path);
  // For a 405's Allow header.
  static std::string_view allowed_methods(std::string_view path);

 private:
  bool has_key(const RequestHead& head) const;

  std::optional<std::string> api_key_;
  std::atomic<const ServedModel*> model_ = nullptr;
};

}  // namespace sluice
