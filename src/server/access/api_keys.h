#pragma once

#include <future>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "api/generation/account.h"
#include "server/access/request_head.h"

namespace sluice::server {

// The keys that open the server. No error quotes one; each names `source`, which is where the key came from.
class ApiKeys {
 public:
  struct Key {
    std::string settings;  // as they were written
    api::KeyLimits limits;
    std::shared_ptr<api::Account> account;  // shared with the other keys of its name
    // See ApiRequest. It is slow to compute, so that is left to the key's first request.
    std::shared_future<std::string> cache_scope;
  };

  // The key may be followed by settings, as in "KEY name=ann max-requests=8". An empty key is usually a shell variable
  // that was not set, and must not leave the server open, so it is an error.
  void add(std::string_view line, std::string_view source);
  // One key on each line, and at least one. Blank lines and those that start with # are skipped.
  void add_lines(std::string_view text, std::string_view source);
  void add_file(const std::string& path);

  // Goes on with the usage of the keys and names that `earlier` has too.
  void take_over_from(const ApiKeys& earlier);

  // The key that the request carries, or null. If it carries two, that of its Authorization header.
  const Key* admit(const RequestHead& head) const;
  bool shares_a_key_with(const ApiKeys& other) const;
  size_t size() const { return keys_.size(); }
  api::Accounts accounts() const;

 private:
  std::map<std::string, Key> keys_;                                // by their secrets
  std::map<std::string, std::shared_ptr<api::Account>> accounts_;  // by name, or else by a space and the secret
};

}  // namespace sluice::server
