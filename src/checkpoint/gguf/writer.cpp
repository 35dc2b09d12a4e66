#include "checkpoint/gguf/writer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/metadata.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/io/writer.h"
#include "checkpoint/schema/layout.h"

namespace sluice::checkpoint::gguf {
namespace {

// One tensor of the file, and those of the checkpoint that follow each other in it.
struct Record {
  TensorHeader header;
  std::vector<const Tensor*> sources;
};

class RecordList {
 public:
  explicit RecordList(const TensorTable& tensors) {
    for (const auto& tensor : tensors.all()) {
      if (is_vision_tensor(tensor->name())) continue;
      // Only NVFP4 has scales in the published files, and the others' are 1.
      const std::string module = tensor->name().substr(0, tensor->name().rfind('.'));
      if (tensor->name().ends_with(".scale") && tensors.at(module + ".weight").header().dtype != "NVFP4") continue;
      add(*tensor);
    }
  }

  std::vector<Record> records;

 private:
  void add(const ListedTensor& tensor) {
    TensorHeader header{stored_name(tensor.name()), tensor.header().dtype, tensor.header().shape};
    const Tensor* source = &tensor;
    if (is_norm(header.name)) {
      header.dtype = "F32";
      source = &computed(header, [&tensor](uint64_t first, std::span<float> out) {
        const std::vector<float> weights = read_floats(tensor);
        for (float& value : out) value = weights[first++] + 1;
      });
    }
    const bool is_stack = header.name.find("_exps.") != std::string::npos;
    if (is_stack) header.shape.insert(header.shape.begin(), 0);
    const auto [place, is_new] = places_.try_emplace(header.name, records.size());
    if (is_new) records.push_back({std::move(header)});
    Record& record = records[place->second];
    record.sources.push_back(source);
    if (is_stack) ++record.header.shape.front();
  }

  const Tensor& computed(const TensorHeader& header, ComputedTensor::Values values) {
    return *owned_.emplace_back(std::make_unique<ComputedTensor>(header, "", FileStamp{}, std::move(values)));
  }

  std::map<std::string, size_t> places_;
  std::vector<std::unique_ptr<Tensor>> owned_;
};

}  // namespace

void write_set(const BoundCheckpoint& checkpoint, const std::filesystem::path& folder, uint64_t part_bytes,
               const Progress& progress) {
  const RecordList list(checkpoint.tensors());
  std::vector<std::vector<const Record*>> parts;
  for (uint64_t filled = 0; const Record& record : list.records) {
    filled += record.header.bytes();
    if (parts.empty() || filled > part_bytes) {
      parts.emplace_back();
      filled = record.header.bytes();
    }
    parts.back().push_back(&record);
  }
  const auto count = static_cast<int>(parts.size());
  if (count > kMaxParts) fail("that shard size would give {} parts, and the limit is {}", count, kMaxParts);

  const FileSet set{"model", count == 1 ? 0 : count, ".gguf"};
  std::vector<FilePlan> files;
  std::vector<std::unique_ptr<Tensor>> paddings;
  for (int index = 0; index < count; ++index) {
    nlohmann::ordered_json keys = index == 0 ? model_keys(checkpoint) : nlohmann::ordered_json::object();
    keys[std::string(kRandomKey)] = true;
    if (count > 1)
      keys.update({{"split.no", index}, {"split.count", count}, {"split.tensors.count", list.records.size()}});
    FilePlan& file = files.emplace_back(set.part(index));
    std::vector<TensorHeader> headers;
    for (const Record* record : parts[index]) {
      const uint64_t bytes = headers.emplace_back(record->header).bytes();
      const auto halves = static_cast<int64_t>(round_up(bytes, kDefaultAlignment) - bytes) / 2;
      paddings.push_back(
          std::make_unique<ComputedTensor>(TensorHeader{"padding", "BF16", {halves}}, "", FileStamp{},
                                           [](uint64_t, std::span<float> out) { std::ranges::fill(out, 0.0F); }));
      file.tensors.insert(file.tensors.end(), record->sources.begin(), record->sources.end());
      file.tensors.push_back(paddings.back().get());
    }
    file.header = encode_header(keys, headers);
  }
  write_files(folder, files, progress);
}

}  // namespace sluice::checkpoint::gguf
