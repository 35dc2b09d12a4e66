#pragma once

#include <string>

namespace sluice::server {

// What comes before a request's body.
struct RequestHead {
  std::string method;
  std::string path;  // without the query
  std::string host;
  std::string authorization;
  std::string x_api_key;
  std::string origin;
  std::string fetch_site;     // Sec-Fetch-Site
  std::string asked_headers;  // Access-Control-Request-Headers
  std::string accept;
  std::string query;
};

}  // namespace sluice::server
