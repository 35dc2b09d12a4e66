#include "checkpoint/io/writer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/fail.h"
#include "base/thread_pool.h"
#include "base/units.h"
#include "checkpoint/config/json.h"
#include "checkpoint/io/file.h"
#include "checkpoint/io/safetensors.h"
#include "platform/machine.h"

namespace sluice::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxShards = 512;  // a reader keeps them all open, and may commonly open 1,024 files
constexpr uint64_t kPieceBytes = 4 * kMiB;
constexpr int kMaxWriterThreads = 16;

std::vector<FilePlan> plan_shards(const TensorTable& tensors, const ShardOptions& options, ShardContents& contents) {
  std::vector<FilePlan> shards;
  for (uint64_t filled = 0; const auto& tensor : tensors.all()) {
    filled += tensor->bytes();
    if (shards.empty() || filled > options.max_bytes) {
      shards.emplace_back();
      filled = tensor->bytes();
    }
    shards.back().tensors.push_back(tensor.get());
  }
  if (shards.size() > kMaxShards) {
    fail("a shard size of {} would give {} shards, and the limit is {}", format_bytes(options.max_bytes), shards.size(),
         kMaxShards);
  }
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    shards[shard].file_name = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
    if (shards.size() == 1 && !options.only_name.empty()) shards[shard].file_name = options.only_name;
    std::vector<TensorHeader>& headers = contents[shards[shard].file_name];
    for (const Tensor* tensor : shards[shard].tensors) headers.push_back(tensors.at(tensor->name()).header());
    shards[shard].header = encode_shard_header(headers, options.metadata);
  }
  return shards;
}

// Removes the folders and files that were made through it, unless it is told to keep them.
class Output {
 public:
  explicit Output(fs::path folder) : folder_(std::move(folder)) {}
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;

  ~Output() {
    std::error_code ignored;
    for (; !made_.empty(); made_.pop_back()) fs::remove(made_.back(), ignored);
  }

  void prepare(uint64_t bytes) {
    try {
      fs::path path;
      for (const fs::path& part : folder_) {
        if (path /= part; !fs::exists(path) && fs::create_directory(path)) made_.push_back(path);
      }
      if (!fs::is_directory(folder_)) fail("'{}' is not a folder", folder_.string());
      if (!fs::is_empty(folder_)) fail("{} is not empty: give a new or empty folder", folder_.string());
      if (const uint64_t available = fs::space(folder_).available; available < bytes) {
        fail("the checkpoint needs {}, but the disk of {} has {} free", format_bytes(bytes), folder_.string(),
             format_bytes(available));
      }
    } catch (const fs::filesystem_error& error) {
      fail("cannot write to {}: {}", folder_.string(), error.code().message());
    }
  }

  std::unique_ptr<File> create(std::string_view file_name, std::string_view opening) {
    auto file = std::make_unique<File>(folder_ / file_name, File::Mode::kCreate);
    made_.push_back(file->path());
    file->write(0, std::as_bytes(std::span(opening)));
    return file;
  }

  void keep() { made_.clear(); }

 private:
  fs::path folder_;
  std::vector<fs::path> made_;
};

// A thread's unit of work.
struct Piece {
  const Tensor* tensor;
  uint64_t offset;
  uint64_t bytes;
  uint64_t file_offset;
};

std::vector<Piece> cut_into_pieces(const FilePlan& shard) {
  std::vector<Piece> pieces;
  uint64_t start = shard.header.size();
  for (const Tensor* tensor : shard.tensors) {
    const uint64_t bytes = tensor->bytes();
    for (uint64_t offset = 0; offset < bytes; offset += kPieceBytes) {
      pieces.push_back({tensor, offset, std::min(kPieceBytes, bytes - offset), start + offset});
    }
    start += bytes;
  }
  return pieces;
}

void write_shards(Output& output, const std::vector<FilePlan>& shards, uint64_t data_bytes, const Progress& progress) {
  ThreadPool pool(std::min(platform::usable_cores(), kMaxWriterThreads));
  std::vector buffers(pool.size(), std::vector<std::byte>(kPieceBytes));
  std::mutex reporting;
  uint64_t done = 0;
  for (const FilePlan& shard : shards) {
    const auto file = output.create(shard.file_name, shard.header);
    const std::vector<Piece> pieces = cut_into_pieces(shard);
    pool.for_each(std::ssize(pieces), [&](int64_t index, int thread) {
      const Piece& piece = pieces[index];
      const auto bytes = std::span(buffers[thread]).first(piece.bytes);
      piece.tensor->read(piece.offset, bytes);
      file->write(piece.file_offset, bytes);
      const std::scoped_lock lock(reporting);
      done += piece.bytes;
      if (progress) progress(done, data_bytes);
    });
  }
}

}  // namespace

uint64_t total_bytes(const std::vector<TensorHeader>& tensors) {
  uint64_t bytes = 0;
  for (const TensorHeader& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

std::string encode_shard_header(const std::vector<TensorHeader>& tensors, std::map<std::string, std::string> metadata) {
  metadata.emplace("format", "pt");
  nlohmann::ordered_json::object_t entries{{"__metadata__", metadata}};
  uint64_t offset = 0;
  for (const TensorHeader& tensor : tensors) {
    const std::array offsets{offset, offset + tensor.bytes()};
    entries.push_back({tensor.name, {{"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", offsets}}});
    offset = offsets[1];
  }
  std::string json =
      nlohmann::ordered_json(std::move(entries)).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  const uint64_t length = round_up(json.size(), sizeof(uint64_t));  // aligns the data, for readers that map it
  json.resize(length, ' ');
  std::string prefix(sizeof length, '\0');
  std::memcpy(prefix.data(), &length, sizeof length);
  return prefix + json;
}

std::string encode_index(const ShardContents& shards) {
  nlohmann::ordered_json::object_t places;
  uint64_t data_bytes = 0;
  for (const auto& [file_name, tensors] : shards) {
    data_bytes += total_bytes(tensors);
    for (const TensorHeader& tensor : tensors) places.emplace_back(tensor.name, file_name);  // [] would be quadratic
  }
  return json_file_text({{"metadata", {{"total_size", data_bytes}}}, {"weight_map", std::move(places)}});
}

void write_files(const fs::path& folder, const std::vector<FilePlan>& files, const Progress& progress) {
  uint64_t data_bytes = 0;
  uint64_t text_bytes = 0;
  for (const FilePlan& file : files) {
    for (const Tensor* tensor : file.tensors) data_bytes += tensor->bytes();
    text_bytes += file.header.size();
  }
  Output output(folder);
  output.prepare(data_bytes + text_bytes);
  write_shards(output, files, data_bytes, progress);
  output.keep();
}

void write_checkpoint(const fs::path& folder, const TensorTable& tensors, const TextFiles& files,
                      const ShardOptions& options, const Progress& progress) {
  ShardContents contents;
  std::vector<FilePlan> plans = plan_shards(tensors, options, contents);
  for (const auto& [file_name, text] : files) plans.push_back({file_name, text});
  if (options.indexed) plans.push_back({std::string(kIndexFileName), encode_index(contents)});
  write_files(folder, plans, progress);
}

}  // namespace sluice::checkpoint
