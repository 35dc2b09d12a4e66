#include "checkpoint/io/safetensors.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/fail.h"
#include "base/input_file.h"
#include "base/thread_pool.h"
#include "checkpoint/config/json.h"
#include "checkpoint/io/file.h"
#include "platform/machine.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int64_t kMaxExtent = int64_t{1} << 50;
constexpr int kMaxHeaderThreads = 16;

class ShardTensor final : public ListedTensor, public Stamped {
 public:
  ShardTensor(TensorHeader header, std::shared_ptr<const File> file, uint64_t start)
      : ListedTensor(std::move(header)), file_(std::move(file)), start_(start) {}

  FileStamp file_stamp() const override { return file_->stamp(); }

 private:
  std::string place() const override { return file_->path(); }

  void read_within_bounds(uint64_t offset, std::span<std::byte> out) const override {
    try {
      file_->read(start_ + offset, out);
      file_->refuse_if_changed();
    } catch (const Error& error) {
      fail("{} (reading tensor {})", error.what(), name());
    }
  }

  std::shared_ptr<const File> file_;
  uint64_t start_;
};

struct Shard {
  std::vector<std::unique_ptr<ListedTensor>> tensors;
  bool has_random_weights = false;
};

// Offsets count from the header's end.
struct Entry {
  TensorHeader header;
  uint64_t begin = 0;
  uint64_t end = 0;
};

std::string read_header(const File& file) {
  refuse_lfs_pointer(file.read_string(0, std::min<uint64_t>(file.size(), 64)), file.path());
  const std::string path = file.path();
  const uint64_t size = file.size();
  uint64_t length = 0;
  if (size < sizeof length) fail("{} is truncated: it has {} bytes. Download it again", path, size);
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > kMaxHeaderBytes) {
    fail("{} is corrupt or is not a safetensors file: it gives its header's length as {}", path, length);
  }
  if (length > size - sizeof length) fail("{} is truncated: it ends inside its header. Download it again", path);
  return file.read_string(sizeof length, length);
}

Entry read_entry(const std::string& name, const JsonValue& value) {
  Entry entry{.header = {.name = name, .dtype = value["dtype"].string()}};
  const JsonValue shape = value["shape"].list();
  for (const JsonValue& extent : shape.items()) entry.header.shape.push_back(extent.integer64(0, kMaxExtent));
  const JsonValue range = value["data_offsets"];
  const std::vector<JsonValue> offsets = range.list().items();
  if (offsets.size() != 2) range.refuse("must be a list of 2");
  entry.begin = offsets[0].integer64(0, kMaxExtent);
  entry.end = offsets[1].integer64(static_cast<int64_t>(entry.begin), kMaxExtent);
  return entry;
}

// The tensors must fill the rest of the file exactly. A file that is too long is what a wrongly resumed download gives.
void check_extents(const std::vector<Entry>& entries, const File& file, uint64_t data_start) {
  const std::string path = file.path();
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    const TensorHeader& header = entry.header;
    if (header.bytes() != 0 && header.bytes() != entry.end - entry.begin) {
      fail("{} has a corrupt header: tensor {} is {}, but is given {} bytes", path, header.name,
           header.type_and_shape(), entry.end - entry.begin);
    }
    if (entry.begin != end) {
      fail("{} has a corrupt header: tensor {} begins at offset {}, but the data before it ends at {}", path,
           header.name, entry.begin, end);
    }
    end = entry.end;
  }
  const uint64_t size = file.size();
  if (size > data_start + end) {
    fail("{} is corrupt: it has {} bytes, but its header describes {}. Download it again", path, size,
         data_start + end);
  }
  const auto cut = std::ranges::find_if(entries, [&](const Entry& entry) { return data_start + entry.end > size; });
  if (cut != entries.end()) {
    fail("{} is truncated at tensor {}: it has {} of {} bytes. Download it again", path, cut->header.name, size,
         data_start + end);
  }
}

Shard open_shard(const fs::path& path) {
  const auto file = std::make_shared<const File>(path, File::Mode::kRead);
  const std::string text = read_header(*file);
  const JsonFile header(text, "the header of " + path.string());

  Shard shard;
  std::vector<Entry> entries;
  header.root().for_each_member([&](const std::string& name, const JsonValue& value) {
    if (name == "__metadata__") {
      shard.has_random_weights = static_cast<bool>(value[kRandomWeightsKey]);
    } else {
      entries.push_back(read_entry(name, value));
    }
  });
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  const uint64_t data_start = sizeof(uint64_t) + text.size();
  check_extents(entries, *file, data_start);
  for (Entry& entry : entries) {
    shard.tensors.push_back(std::make_unique<ShardTensor>(std::move(entry.header), file, data_start + entry.begin));
  }
  return shard;
}

// The names of the tensors in each file.
using Index = std::map<std::string, std::vector<std::string>>;

Index read_index(const fs::path& path) {
  const JsonFile file(read_text_file(path), path);
  Index index;
  file.root()["weight_map"].for_each_member([&](const std::string& tensor, const JsonValue& value) {
    const auto [entry, is_new] = index.try_emplace(value.string());
    if (is_new && !names_a_file_within(value.string())) value.refuse("must name a file in this folder");
    entry->second.push_back(tensor);
  });
  return index;
}

// One message for an unfinished download, in place of one for each attempt to start.
void refuse_missing_shards(const fs::path& folder, const Index& index) {
  const auto is_missing = [&](const Index::value_type& entry) { return !is_present(folder / entry.first); };
  const auto first = std::ranges::find_if(index, is_missing);
  if (first == index.end()) return;
  fail("{} is missing, and with it tensor {}. Of the {} shards that {} names, {} are present: finish the download",
       (folder / first->first).string(), first->second.front(), index.size(), kIndexFileName,
       std::ssize(index) - std::ranges::count_if(index, is_missing));
}

}  // namespace

bool names_a_file_within(const fs::path& name) {
  const fs::path normal = name.lexically_normal();
  return !normal.empty() && !normal.is_absolute() && *normal.begin() != "..";
}

TensorTable open_safetensors(const fs::path& path) {
  Shard shard = open_shard(path);
  TensorTable tensors(path);
  for (auto& tensor : shard.tensors) tensors.add(std::move(tensor));
  return tensors;
}

Shards open_shards(const fs::path& folder) {
  const std::string single_file = "model.safetensors";
  const bool has_index = is_present(folder / kIndexFileName);
  if (!has_index && !is_present(folder / single_file)) {
    fail("{} has neither {} nor {}", folder.string(), kIndexFileName, single_file);
  }
  const fs::path source = has_index ? folder / kIndexFileName : folder / single_file;
  const Index index = has_index ? read_index(source) : Index{{single_file, {}}};
  refuse_missing_shards(folder, index);

  std::vector<fs::path> paths;
  for (const auto& entry : index) paths.push_back(folder / entry.first);
  std::vector<Shard> shards(paths.size());
  ThreadPool(std::min(platform::usable_cores(), kMaxHeaderThreads))
      .for_each(std::ssize(paths), [&](int64_t shard, int /*thread*/) { shards[shard] = open_shard(paths[shard]); });

  // Tensors that the index leaves out are listed too, so that a stale index cannot hide a scale.
  Shards result{.tensors = TensorTable(source)};
  for (Shard& shard : shards) {
    result.has_random_weights |= shard.has_random_weights;
    for (auto& tensor : shard.tensors) result.tensors.add(std::move(tensor));
  }
  for (const auto& [file_name, names] : index) {
    for (const std::string& name : names) {
      if (result.tensors.find(name) == nullptr) {
        fail("tensor {} is not in {}, where {} places it", name, (folder / file_name).string(), kIndexFileName);
      }
    }
  }
  return result;
}

}  // namespace sluice::checkpoint
