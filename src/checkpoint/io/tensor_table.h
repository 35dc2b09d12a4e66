#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sluice::checkpoint {

using Shape = std::vector<int64_t>;

// What a safetensors header says of a tensor.
struct TensorHeader {
  std::string name;
  std::string dtype;  // as safetensors or ggml spells it
  Shape shape;

  // Zero for a dtype whose size is unknown. Saturates, so that an absurd shape cannot wrap round to a likely size.
  uint64_t bytes() const;
  std::string type_and_shape() const;  // "BF16 [128, 6144]"
};

// How many values of a row are stored together: 1 in all but ggml's quantised types, and 0 if the dtype is unknown.
int64_t block_length(std::string_view dtype);

// A tensor with a header and a place: a shard, or the name of a synthetic checkpoint.
class ListedTensor : public Tensor {
 public:
  const TensorHeader& header() const { return header_; }
  const std::string& name() const final { return header_.name; }
  std::string label() const final;
  Dtype dtype() const final;
  uint64_t bytes() const final { return header_.bytes(); }
  void read(uint64_t offset, std::span<std::byte> out) const final;

 protected:
  explicit ListedTensor(TensorHeader header) : header_(std::move(header)) {}

 private:
  virtual std::string place() const = 0;
  virtual void read_within_bounds(uint64_t offset, std::span<std::byte> out) const = 0;

  TensorHeader header_;
};

// Every tensor of a checkpoint, in the order of adding and by name.
class TensorTable {
 public:
  // `source` is the file that lists the tensors, which is named when one is missing.
  explicit TensorTable(std::string source) : source_(std::move(source)) {}

  const std::string& source() const { return source_; }
  void add(std::unique_ptr<ListedTensor> tensor);
  const ListedTensor* find(std::string_view name) const;  // or null
  const ListedTensor& at(std::string_view name) const;    // refuses one that is missing
  const std::vector<std::unique_ptr<ListedTensor>>& all() const { return tensors_; }

 private:
  std::string source_;
  std::vector<std::unique_ptr<ListedTensor>> tensors_;
  std::unordered_map<std::string_view, const ListedTensor*> by_name_;
};

}  // namespace sluice::checkpoint
