#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// Cuts streamed text into pieces of 5 to 200 characters, as MiniMax's provider verifier asks: neither a token at a time
// nor all at once. Only a text that is shorter in all gives a shorter piece.
class Fragments {
 public:
  static constexpr size_t kShortest = 5;
  static constexpr size_t kLongest = 200;

  // `text` is whole characters.
  std::vector<std::string> push(std::string_view text);
  // Gives the last piece, which is empty if there was no text, and starts afresh.
  std::string finish();

 private:
  std::string held_;
};

}  // namespace sluice
