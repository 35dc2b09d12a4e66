#include "checkpoint/gguf/file_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "base/strings.h"
#include "checkpoint/io/file.h"
#include "checkpoint/io/safetensors.h"

namespace sluice::checkpoint::gguf {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPartPattern = "-00000-of-00000";

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  std::ranges::sort(entries);
  return entries;
}

bool has_folder_of_its_own(const FileSet& set) {
  const std::string folder = in_lower_case(set.stem.parent_path().filename().string());
  const std::string name = in_lower_case(set.stem.filename().string());
  return !folder.empty() && name.ends_with('-' + folder);
}

// Ollama's blobs, for one, have no extension.
bool begins_as_gguf(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return false;
  const File file(path, File::Mode::kRead);
  return file.size() >= 4 && file.read_string(0, 4) == "GGUF";
}

}  // namespace

FileKind kind_of(const fs::path& file) {
  const std::string name = in_lower_case(file.filename().string());
  if (name.starts_with('.')) return FileKind::kOther;  // such as macOS's ._ files
  if (name.ends_with("indexers.bin") || name.ends_with("indexers.gguf")) return FileKind::kIndexers;
  if (!name.ends_with(".gguf") || name.starts_with("imatrix") || name.ends_with("imatrix.gguf"))
    return FileKind::kOther;
  if (name.find("mmproj") != std::string::npos) return FileKind::kVision;
  return name.find("dspark") != std::string::npos ? FileKind::kDrafter : FileKind::kModel;
}

fs::path FileSet::part(int index) const {
  if (parts == 0) return stem.string() + extension;
  return fmt::format("{}-{:05}-of-{:05}{}", stem.string(), index + 1, parts, extension);
}

std::string FileSet::quantisation() const {
  if (has_folder_of_its_own(*this)) return stem.parent_path().filename();
  const std::string name = stem.filename();
  const size_t word = name.find_last_of("-.") + 1;
  return name.substr(name.substr(0, word).ends_with("-UD-") ? word - 3 : word);
}

bool FileSet::is_called(std::string_view name) const {
  const std::string wanted = in_lower_case(name);
  const std::string own = '-' + in_lower_case(stem.filename().string());
  return own.ends_with('-' + wanted) || own.ends_with('.' + wanted) ||
         in_lower_case(stem.parent_path().filename().string()) == wanted;
}

FileSet set_of(const fs::path& file) {
  const std::string stem = fs::path(file).replace_extension();
  const std::string end = stem.substr(stem.size() - std::min(stem.size(), kPartPattern.size()));
  const auto fits = [](char letter, char pattern) {
    return pattern == '0' ? letter >= '0' && letter <= '9' : letter == pattern;
  };
  const int parts = std::ranges::equal(end, kPartPattern, fits) ? std::stoi(end.substr(end.rfind('-') + 1)) : 0;
  return {parts == 0 ? stem : stem.substr(0, stem.size() - end.size()), parts, file.extension()};
}

std::vector<FileSet> sets_among(std::span<const fs::path> files) {
  std::vector<FileSet> sets;
  for (const fs::path& file : files) {
    if (kind_of(file) != FileKind::kModel) continue;
    if (FileSet set = set_of(file); std::ranges::count(sets, set) == 0) sets.push_back(std::move(set));
  }
  return sets;
}

std::optional<fs::path> choose_side_file(std::span<const fs::path> files, const FileSet& set, FileKind kind) {
  const fs::path folder = set.stem.parent_path();
  const auto rank = [&](const fs::path& file) {
    const std::string name = in_lower_case(file.filename().string());
    const auto lacks = [&](const char* word) { return name.find(word) == std::string::npos; };
    const bool wants_q8 = kind == FileKind::kDrafter;
    return std::tuple(file.parent_path() != folder, lacks("q8_0") == wants_q8, lacks("bf16"), lacks("f16"), name);
  };
  std::optional<fs::path> best;
  for (const fs::path& file : files) {
    const bool is_near = file.parent_path() == folder || file.parent_path() == folder.parent_path();
    if (kind_of(file) == kind && is_near && (!best || rank(file) < rank(*best))) best = file;
  }
  return best;
}

std::optional<FileSet> find_set(const fs::path& given) {
  if (given.empty()) return std::nullopt;
  // Only folders are resolved, since a file in the hub's cache is a link to a blob with another name.
  const fs::path path = fs::weakly_canonical(fs::absolute(given).parent_path()) / given.filename();
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    return kind_of(path) == FileKind::kModel || begins_as_gguf(path) ? std::optional(set_of(path)) : std::nullopt;
  }
  if (is_present(path / kIndexFileName) || is_present(path / "model.safetensors")) return std::nullopt;
  const std::vector<fs::path> entries = entries_of(fs::canonical(path));
  std::vector<FileSet> sets = sets_among(entries);
  if (sets.empty()) {
    for (const fs::path& entry : entries) std::ranges::move(sets_among(entries_of(entry)), std::back_inserter(sets));
  }
  if (sets.size() < 2) return sets.empty() ? std::nullopt : std::optional(sets.front());
  std::vector<std::string> names;
  names.reserve(sets.size());
  for (const FileSet& set : sets) names.push_back(set.part(0).lexically_relative(fs::canonical(path)));
  fail("{} has several GGUF models: give one of {}", given.string(), fmt::join(names, ", "));
}

// The folder above may hold other models' side files, unless it is laid out as the hub's repositories are.
std::optional<fs::path> find_side_file(const FileSet& set, FileKind kind) {
  const fs::path folder = set.stem.parent_path();
  std::vector<fs::path> files = entries_of(folder);
  if (has_folder_of_its_own(set) || folder.parent_path().parent_path().filename() == "snapshots") {
    std::ranges::move(entries_of(folder.parent_path()), std::back_inserter(files));
  }
  return choose_side_file(files, set, kind);
}

}  // namespace sluice::checkpoint::gguf
