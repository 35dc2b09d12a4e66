#pragma once

// A GGUF file's tensors under MiniMax's names and conventions, so that they are bound as any other checkpoint's are.
// This undoes what llama.cpp's converter does. A tensor whose name is unknown keeps it, and binding refuses it.

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "checkpoint/gguf/container.h"

namespace sluice::checkpoint::gguf {

// Null if there is none of that name.
const RawTensor* find_tensor(std::span<const RawTensor> tensors, std::string_view name);

void add_text_tensors(std::span<const RawTensor> tensors, TensorTable& table);
void add_vision_tensors(std::span<const RawTensor> tensors, int heads, TensorTable& table);
void add_drafter_tensors(std::span<const RawTensor> tensors, TensorTable& table);

// GGUF's name for a tensor of the text model. A layer's experts share theirs.
std::string stored_name(std::string_view published);

// The converter adds 1 to the weights of these.
inline bool is_norm(std::string_view stored_name) { return stored_name.ends_with("norm.weight"); }

// A BF16 or F32 tensor whose values are worked out as they are read.
class ComputedTensor final : public ListedTensor, public Stamped {
 public:
  using Values = std::function<void(uint64_t first, std::span<float> out)>;

  // With `exact`, a value that BF16 cannot hold is refused, and not rounded.
  ComputedTensor(TensorHeader header, std::string place, FileStamp stamp, Values values, bool exact = true)
      : ListedTensor(std::move(header)),
        place_(std::move(place)),
        stamp_(stamp),
        values_(std::move(values)),
        exact_(exact) {}

  FileStamp file_stamp() const override { return stamp_; }

 private:
  std::string place() const override { return place_; }
  void read_within_bounds(uint64_t offset, std::span<std::byte> out) const override;

  std::string place_;
  FileStamp stamp_;
  Values values_;
  bool exact_;
};

}  // namespace sluice::checkpoint::gguf
