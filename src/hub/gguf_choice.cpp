#include "hub/gguf_choice.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/fail.h"
#include "base/strings.h"
#include "checkpoint/gguf/file_names.h"

namespace sluice::hub {
namespace {

namespace gguf = checkpoint::gguf;

// "IQ1_M" means the set of that name if there is one, and otherwise UD-IQ1_M.
gguf::FileSet set_called(const HubName& name, const std::vector<gguf::FileSet>& sets) {
  const std::string wanted = in_lower_case(name.quantisation);
  std::vector<gguf::FileSet> exact;
  std::vector<gguf::FileSet> near;
  std::vector<std::string> names;
  for (const gguf::FileSet& set : sets) {
    if (in_lower_case(set.quantisation()) == wanted) exact.push_back(set);
    if (wanted.empty() || set.is_called(wanted)) near.push_back(set);
    const auto is_namesake = [&](const gguf::FileSet& other) { return other.quantisation() == set.quantisation(); };
    names.push_back(std::ranges::count_if(sets, is_namesake) == 1 ? set.quantisation() : set.stem.filename().string());
  }
  if (exact.size() == 1) return exact.front();
  if (near.size() == 1) return near.front();
  if (sets.empty()) fail("{} has no GGUF files: leave out :{}", name.repository, name.quantisation);
  fail("{} does not name one set of GGUF files: write {}:QUANT, with one of {}", name.text(), name.repository,
       fmt::join(names, ", "));
}

}  // namespace

std::optional<GgufChoice> choose_gguf(const HubName& name, std::span<const HubFile> files) {
  std::vector<std::filesystem::path> paths;
  for (const HubFile& file : files) paths.emplace_back(file.path);
  const std::vector<gguf::FileSet> sets = gguf::sets_among(paths);
  const auto is_safetensors = [](const HubFile& file) { return file.path.ends_with(".safetensors"); };
  if (name.quantisation.empty() && (sets.empty() || std::ranges::any_of(files, is_safetensors))) return std::nullopt;

  const gguf::FileSet set = set_called(name, sets);
  GgufChoice choice{set.quantisation()};
  const auto add = [&](const std::string& path) {
    const auto file = std::ranges::find(files, path, &HubFile::path);
    if (file == files.end()) fail("{} lacks {}, so its upload may be unfinished", name.repository, path);
    choice.files.push_back(*file);
  };
  for (int index = 0; index < std::max(set.parts, 1); ++index) add(set.part(index));
  for (const gguf::FileKind kind : {gguf::FileKind::kIndexers, gguf::FileKind::kVision, gguf::FileKind::kDrafter}) {
    if (const auto path = gguf::choose_side_file(paths, set, kind)) add(*path);
  }
  return choice;
}

}  // namespace sluice::hub
