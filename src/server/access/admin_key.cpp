#include "server/access/admin_key.h"

#include <sodium.h>

#include "base/strings.h"

namespace sluice::server {
namespace {

std::string basic_password(std::string_view authorization) {
  constexpr std::string_view kScheme = "basic ";
  if (in_lower_case(authorization.substr(0, kScheme.size())) != kScheme) return {};
  authorization.remove_prefix(kScheme.size());
  std::string pair(authorization.size(), '\0');
  size_t size = 0;
  if (sodium_base642bin(reinterpret_cast<unsigned char*>(pair.data()), pair.size(), authorization.data(),
                        authorization.size(), " ", &size, nullptr, sodium_base64_VARIANT_ORIGINAL) != 0) {
    return {};
  }
  pair.resize(size);
  const size_t colon = pair.find(':');
  return colon == std::string::npos ? "" : pair.substr(colon + 1);
}

}  // namespace

AdminKey::AdminKey(std::string_view line, std::string_view source) {
  keys_.add(line, source);
  accounts_ = std::make_shared<const api::Accounts>(keys_.accounts());
}

const ApiKeys::Key* AdminKey::admit(const RequestHead& head) const {
  if (const ApiKeys::Key* key = keys_.admit(head)) return key;
  return keys_.admit({.x_api_key = basic_password(head.authorization)});
}

}  // namespace sluice::server
