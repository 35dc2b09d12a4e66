#pragma once

// What the names of a model's GGUF files say, on a disk or on the hub. A set is one quantisation of the model: one
// file, or the parts NAME-00001-of-0000N.gguf. Side files hold the vision tower, the DSpark drafter, or some indexers.

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::checkpoint::gguf {

enum class FileKind { kOther, kModel, kVision, kDrafter, kIndexers };

FileKind kind_of(const std::filesystem::path& file);

struct FileSet {
  std::filesystem::path stem;  // without the part's number and the extension
  int parts = 0;               // 0 for a file whose name has no number
  std::string extension;

  std::filesystem::path part(int index) const;
  // Its folder's name if the files' names repeat that, and otherwise their last word, as in "UD-Q2_K_XL".
  std::string quantisation() const;
  // Whether `name` is that, the folder's name or an end of the files', in either case.
  bool is_called(std::string_view name) const;
  bool operator==(const FileSet&) const = default;
};

FileSet set_of(const std::filesystem::path& file);
std::vector<FileSet> sets_among(std::span<const std::filesystem::path> files);

// The side file of that kind that suits a set best: one in its folder before one in the folder above, and an exact
// vision tower before a rounded one.
std::optional<std::filesystem::path> choose_side_file(std::span<const std::filesystem::path> files, const FileSet& set,
                                                      FileKind kind);

// For a GGUF file, or a folder with one set in it or in its folders. Empty for any other path. Throws if the folder has
// several sets.
std::optional<FileSet> find_set(const std::filesystem::path& path);
std::optional<std::filesystem::path> find_side_file(const FileSet& set, FileKind kind);

}  // namespace sluice::checkpoint::gguf
