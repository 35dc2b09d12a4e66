#include "support/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/error.h"

namespace sluice {

namespace fs = std::filesystem;

TempFolder::TempFolder() {
  std::string pattern = fs::temp_directory_path() / "sluice-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot make " + pattern);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

std::string read_bytes(const fs::path& file) {
  const std::ifstream in(file, std::ios::binary);
  if (!in) throw Error("cannot read " + file.string());
  std::ostringstream bytes;
  bytes << in.rdbuf();
  return std::move(bytes).str();
}

void write_bytes(const fs::path& file, std::string_view bytes) {
  fs::create_directories(file.parent_path());
  if (!(std::ofstream(file, std::ios::binary) << bytes << std::flush)) throw Error("cannot write " + file.string());
}

std::optional<fs::path> real_folder() {
  const char* chosen = std::getenv("SLUICE_REAL_DIR");
  fs::path folder = chosen != nullptr ? chosen : "../shared/real";
  if (!fs::is_directory(folder)) return std::nullopt;
  return folder;
}

std::string read_real_file(const fs::path& name) {
  const auto folder = real_folder();
  if (!folder) throw Error(std::string(kNoRealFolder));
  return read_bytes(*folder / name);
}

}  // namespace sluice
