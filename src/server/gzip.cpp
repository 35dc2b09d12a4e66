#include "server/gzip.h"

#define ZLIB_CONST
#include <fmt/format.h>
#include <zlib.h>

#include <array>
#include <memory>
#include <new>

#include "api/errors.h"
#include "base/units.h"

namespace sluice {

std::string gunzip(std::string_view packed, size_t most_bytes, const std::function<void(size_t)>& on_growth) {
  constexpr int kGzipWrapper = 16;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + kGzipWrapper) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> release(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.avail_in = static_cast<uInt>(packed.size());

  std::string text;
  std::array<char, 16384> piece{};
  for (;;) {
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = piece.size();
    const int result = inflate(&stream, Z_NO_FLUSH);
    if (result != Z_OK && result != Z_STREAM_END) {
      throw ApiError(400, "the request body is not valid gzip, or is cut short", "invalid_gzip");
    }
    text.append(piece.data(), piece.size() - stream.avail_out);
    if (text.size() > most_bytes) {
      throw ApiError(413, fmt::format("the request body unpacks to more than {}", format_bytes(most_bytes)),
                     "body_too_large");
    }
    on_growth(text.size());
    if (result == Z_STREAM_END) {
      if (stream.avail_in == 0) return text;
      inflateReset(&stream);  // gzip files may be joined end to end
    }
  }
}

}  // namespace sluice
