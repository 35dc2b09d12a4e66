#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

// StopStrings for regular expressions: passes text on up to the first match, holding back only what may yet begin one.
// A copy shares the compiled patterns.
class StopPatterns {
 public:
  static constexpr size_t kLongestMatch = 1024;  // bytes; a longer one may be missed

  StopPatterns() = default;
  // Throws InvalidInput for `field` if a pattern does not compile.
  StopPatterns(const std::vector<std::string>& patterns, std::string field);

  // `text` is whole characters. With `keep`, the match is passed on too. Throws InvalidInput if the search takes too
  // many steps, since it runs on a thread that other replies need.
  std::string push(std::string_view text, bool keep);
  // Returns what was held back. No match spans the text before it and after it.
  std::string finish();

  const std::optional<std::string>& found() const { return found_; }

 private:
  struct Compiled;

  std::shared_ptr<const Compiled> compiled_;
  std::string recent_;   // some text that was passed on, for patterns to look back at, and then what is held
  size_t released_ = 0;  // where the one ends and the other begins
  std::optional<std::string> found_;
};

}  // namespace sluice
