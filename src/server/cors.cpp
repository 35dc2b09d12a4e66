#include "server/cors.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/fail.h"

namespace sluice {

Cors::Cors(std::vector<std::string> origins) : origins_(std::move(origins)) {
  for (std::string& origin : origins_) {
    // Browsers send an origin in lower case, and without the slash that their address bar shows.
    if (origin.ends_with('/')) origin.pop_back();
    std::ranges::transform(origin, origin.begin(), [](unsigned char letter) { return std::tolower(letter); });
    const size_t host = origin.find("://");
    if (origin != "*" && (host == std::string::npos || origin.find_first_of("/* ", host + 3) != std::string::npos)) {
      fail("--allowed-origins: '{}' is neither * nor an origin, such as http://localhost:3000", origin);
    }
  }
}

bool Cors::allows(const std::string& origin) const {
  return !origin.empty() &&
         std::ranges::any_of(origins_, [&](const std::string& allowed) { return allowed == "*" || allowed == origin; });
}

// The values that are sent back come from parsed headers, so they hold no line break.
std::string Cors::headers_for(const RequestHead& head) const {
  if (origins_.empty()) return {};
  std::string headers = "Vary: Origin\r\n";
  if (!allows(head.origin)) return headers;
  headers += fmt::format("Access-Control-Allow-Origin: {}\r\n", head.origin);
  if (!is_preflight(head)) return headers + "Access-Control-Expose-Headers: Retry-After\r\n";
  if (!head.asked_headers.empty()) headers += fmt::format("Access-Control-Allow-Headers: {}\r\n", head.asked_headers);
  return headers + "Access-Control-Allow-Methods: GET, HEAD, POST\r\nAccess-Control-Max-Age: 600\r\n";
}

}  // namespace sluice
