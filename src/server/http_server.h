#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/limits.h"
#include "server/router.h"

namespace sluice {

// HTTP/1.1 on threads of its own, from construction to destruction.
class HttpServer {
 public:
  // Port 0 picks a free one. Throws Error if it cannot listen there. `router` must outlive the server.
  HttpServer(const std::string& host, uint16_t port, const Router& router, const HttpLimits& limits = {});
  // Ends each request in flight with an error, and destroys every Answer.
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  uint16_t port() const;
  std::string url() const;  // "http://HOST:PORT"

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sluice
