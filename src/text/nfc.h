#pragma once

#include <string>
#include <string_view>

namespace sluice {

// Normalization form C as of Unicode 9, whose tables the `tokenizers` library uses. `text` must be UTF-8.
std::string to_nfc(std::string_view text);

}  // namespace sluice
