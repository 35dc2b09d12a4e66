#include "base/digest.h"

#include <fmt/ranges.h>
#include <sodium/crypto_generichash_blake2b.h>
#include <xxhash.h>

#include <charconv>

namespace sluice {

Digester& Digester::bytes(std::span<const std::byte> field) {
  const uint64_t length = field.size();
  const size_t start = input_.size();
  input_.resize(start + sizeof length + length);
  std::memcpy(input_.data() + start, &length, sizeof length);
  if (length > 0) std::memcpy(input_.data() + start + sizeof length, field.data(), length);
  return *this;
}

// Without sodium_init(), which can wait for entropy, this is the library's portable code.
Digest Digester::finish() const {
  Digest digest{};
  crypto_generichash_blake2b(digest.data(), digest.size(), reinterpret_cast<const unsigned char*>(input_.data()),
                             input_.size(), nullptr, 0);
  return digest;
}

std::string to_hex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

std::optional<Digest> digest_from_hex(std::string_view hex) {
  Digest digest{};
  if (hex.size() != 2 * digest.size()) return std::nullopt;
  for (size_t index = 0; index < digest.size(); ++index) {
    std::from_chars(hex.data() + 2 * index, hex.data() + 2 * index + 2, digest[index], 16);
  }
  return to_hex(digest) == hex ? std::optional(digest) : std::nullopt;
}

uint64_t checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace sluice
