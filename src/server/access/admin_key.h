#pragma once

#include "server/access/api_keys.h"

namespace sluice::server {

// The key of the admin routes. It opens the other routes too, since a trainer has one address for all of them.
class AdminKey {
 public:
  // As ApiKeys::add().
  AdminKey(std::string_view line, std::string_view source);

  // It may also be the password of HTTP's Basic scheme, which clients with no setting for a key take from the URL.
  const ApiKeys::Key* admit(const RequestHead& head) const;
  bool is_among(const ApiKeys& keys) const { return keys_.shares_a_key_with(keys); }
  const std::shared_ptr<const api::Accounts>& accounts() const { return accounts_; }

 private:
  ApiKeys keys_;
  std::shared_ptr<const api::Accounts> accounts_;
};

}  // namespace sluice::server
