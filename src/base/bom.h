#pragma once

#include <string_view>

namespace sluice {

// Editors on Windows put a byte order mark at the start of a file.
constexpr std::string_view without_bom(std::string_view text) {
  constexpr std::string_view kBom = "\xEF\xBB\xBF";
  return text.starts_with(kBom) ? text.substr(kBom.size()) : text;
}

}  // namespace sluice
