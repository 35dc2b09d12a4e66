#pragma once

struct pcre2_real_code_8;

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace sluice::text {

// Normalization form C as of Unicode 9, whose tables the `tokenizers` library uses. `text` must be UTF-8.
std::string to_nfc(std::string_view text);
// About how many bytes that adds, found without holding the result.
size_t nfc_growth(std::string_view text);

// Cuts text into the words that BPE merges within: the matches of a regex written for Oniguruma, run on PCRE2.
class WordSplitter {
 public:
  // Throws Error if the pattern does not compile.
  explicit WordSplitter(std::string_view pattern);

  // `text` must be UTF-8. What the pattern does not match is left out.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_word) const;

 private:
  std::unique_ptr<pcre2_real_code_8, void (*)(pcre2_real_code_8*)> code_;
};

}  // namespace sluice::text
