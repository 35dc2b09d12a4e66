#pragma once

// A GGUF file is typed keys, a record for each tensor, and then the tensors' bytes. It is little-endian.

#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config/json.h"
#include "checkpoint/io/file.h"
#include "checkpoint/io/tensor_table.h"

namespace sluice::checkpoint::gguf {

inline constexpr uint64_t kDefaultAlignment = 32;
inline constexpr int kMaxParts = 512;
// A file with this key was written by `sluice synth`.
inline constexpr std::string_view kRandomKey = "sluice.random_weights";

// The bytes of a tensor in a file. Its header has GGUF's name, ggml's name for the type, and the outermost size first.
struct RawTensor {
  TensorHeader header;
  std::shared_ptr<const File> file;
  uint64_t start = 0;

  void read(uint64_t offset, std::span<std::byte> out) const;
};

// A file whose header has been read, and found to agree with its size. Every tensor has a type that Sluice reads.
class Container {
 public:
  // With `architecture`, a file of another is refused before its tensors are looked at.
  explicit Container(const std::filesystem::path& path, std::string_view architecture = {});

  const std::filesystem::path& path() const { return path_; }
  JsonValue key(std::string_view name) const { return keys_->root()[name]; }
  const std::vector<RawTensor>& tensors() const { return tensors_; }

 private:
  std::filesystem::path path_;
  std::shared_ptr<const JsonFile> keys_;
  std::vector<RawTensor> tensors_;
};

// The header of a file of these tensors, each of which is to be padded to kDefaultAlignment. A whole number is written
// as llama.cpp expects that key, a fraction as F32, and a list by its first item.
std::string encode_header(const nlohmann::ordered_json& keys, const std::vector<TensorHeader>& tensors);

}  // namespace sluice::checkpoint::gguf
