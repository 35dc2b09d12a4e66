#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sluice {

// An empty folder that is removed, with all that it holds, when this is destroyed.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

std::string read_bytes(const std::filesystem::path& file);

// Makes the file's folders too.
void write_bytes(const std::filesystem::path& file, std::string_view bytes);

// The folder of MiniMax's own configs, templates and tokenizer, which are not ours to ship: $SLUICE_REAL_DIR, or
// ../shared/real. Empty where it is absent.
std::optional<std::filesystem::path> real_folder();

// A test that needs them begins: if (!real_folder()) GTEST_SKIP() << kNoRealFolder;
inline constexpr std::string_view kNoRealFolder = "MiniMax's own files are absent: set SLUICE_REAL_DIR";

// The bytes of a file in that folder, such as "MiniMax-M3/config.json".
std::string read_real_file(const std::filesystem::path& name);

}  // namespace sluice
