#include "checkpoint/gguf/container.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/fail.h"
#include "base/input_file.h"
#include "base/units.h"

namespace sluice::checkpoint::gguf {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr uint32_t kVersion = 3;
// The published files have about 60 keys, 1,400 tensors, 600,000 list items and 8 MiB of header.
constexpr uint64_t kMostKeys = 1 << 12;
constexpr uint64_t kMostTensors = 1 << 16;
constexpr uint64_t kMostListItems = 1 << 22;  // in all
constexpr uint64_t kMostHeaderBytes = 128 * kMiB;
constexpr uint64_t kMostNameBytes = 256;
constexpr uint32_t kMostRank = 4;
constexpr uint64_t kMostExtent = uint64_t{1} << 40;
constexpr int kMostAlignment = 1 << 20;

enum class KeyType : uint32_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kList, kU64, kI64, kF64 };

struct TensorType {
  uint32_t id;
  std::string_view name;
};

// Those that tensor_table.cpp knows no size for are only named.
constexpr auto kTensorTypes = std::to_array<TensorType>({
    {0, "F32"},      {1, "F16"},     {2, "Q4_0"},     {3, "Q4_1"},   {6, "Q5_0"},    {7, "Q5_1"},   {8, "Q8_0"},
    {9, "Q8_1"},     {10, "Q2_K"},   {11, "Q3_K"},    {12, "Q4_K"},  {13, "Q5_K"},   {14, "Q6_K"},  {15, "Q8_K"},
    {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"}, {20, "IQ4_NL"}, {21, "IQ3_S"}, {22, "IQ2_S"},
    {23, "IQ4_XS"},  {24, "I8"},     {25, "I16"},     {26, "I32"},   {27, "I64"},    {28, "F64"},   {29, "IQ1_M"},
    {30, "BF16"},    {34, "TQ1_0"},  {35, "TQ2_0"},   {39, "MXFP4"}, {40, "NVFP4"},  {41, "Q1_0"},  {42, "Q2_0"},
});

class HeaderReader {
 public:
  explicit HeaderReader(const File& file) : file_(file), size_(file.size()) {}

  uint64_t position() const { return position_; }

  [[noreturn]] void refuse(std::string_view fault) const {
    fail("{} has a corrupt GGUF header: {}. Download it again", file_.path().string(), fault);
  }

  // What it gives lasts until the next call.
  std::string_view take(uint64_t bytes) {
    if (bytes > kMostHeaderBytes - position_)
      refuse(fmt::format("it is longer than {}", format_bytes(kMostHeaderBytes)));
    if (bytes > size_ - position_) {
      fail("{} is truncated: it ends inside its header. Download it again", file_.path().string());
    }
    if (position_ + bytes > start_ + window_.size()) {
      start_ = position_;
      window_ = file_.read_string(start_, std::min(std::max(bytes, kMiB), size_ - start_));
    }
    return std::string_view(window_).substr(std::exchange(position_, position_ + bytes) - start_, bytes);
  }

  template <typename T>
  T number() {
    T value{};
    const std::string_view bytes = take(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  template <typename T = uint64_t>
  T count(uint64_t most, std::string_view what) {
    const T value = number<T>();
    if (value > most) refuse(fmt::format("it gives {} {}, and the limit is {}", value, what, most));
    return value;
  }

  // Names go into messages as they are.
  std::string name() {
    const std::string_view text = take(count(kMostNameBytes, "bytes to a name"));
    if (std::ranges::any_of(text, [](unsigned char letter) { return letter < ' ' || letter > '~'; })) {
      refuse(fmt::format("the name {} is not printable ASCII", json_quoted(text)));
    }
    return std::string(text);
  }

  nlohmann::json value(KeyType type) {
    using enum KeyType;
    switch (type) {
        // clang-format off
      case kU8: return number<uint8_t>();
      case kI8: return number<int8_t>();
      case kU16: return number<uint16_t>();
      case kI16: return number<int16_t>();
      case kU32: return number<uint32_t>();
      case kI32: return number<int32_t>();
      case kU64: return number<uint64_t>();
      case kI64: return number<int64_t>();
      case kF32: return number<float>();
      case kF64: return number<double>();
      case kBool: return number<uint8_t>() != 0;
      case kString: return take(number<uint64_t>());
      case kList: return list();
        // clang-format on
    }
    refuse(fmt::format("a key has the unknown type {}", static_cast<uint32_t>(type)));
  }

 private:
  nlohmann::json list() {
    const auto type = number<KeyType>();
    if (type == KeyType::kList) refuse("a list holds lists");
    const uint64_t length = count(kMostListItems, "items to a list");
    items_ += length;
    if (items_ > kMostListItems) refuse(fmt::format("its lists have more than {} items", kMostListItems));
    nlohmann::json items = nlohmann::json::array();
    for (uint64_t index = 0; index < length; ++index) items.push_back(value(type));
    return items;
  }

  const File& file_;
  uint64_t size_;
  uint64_t position_ = 0;
  uint64_t start_ = 0;  // of the window
  std::string window_;
  uint64_t items_ = 0;
};

void check_beginning(const File& file, HeaderReader& reader) {
  refuse_lfs_pointer(file.read_string(0, std::min<uint64_t>(file.size(), 64)), file.path());
  if (reader.take(kMagic.size()) != kMagic) fail("{} is not a GGUF file: it begins otherwise", file.path().string());
  const auto version = reader.number<uint32_t>();
  if (version == kVersion << 24) fail("{} is a big-endian GGUF file, which is not supported", file.path().string());
  if (version != kVersion)
    fail("{} is GGUF version {}, and only {} is supported", file.path().string(), version, kVersion);
}

// Its `start` counts from that of the data.
RawTensor read_record(HeaderReader& reader, const std::shared_ptr<const File>& file) {
  RawTensor tensor{.header = TensorHeader{reader.name()}, .file = file};
  TensorHeader& header = tensor.header;
  header.shape.resize(reader.count<uint32_t>(kMostRank, "dimensions to a tensor"));
  for (int64_t& extent : std::views::reverse(header.shape)) {
    extent = static_cast<int64_t>(reader.count(kMostExtent, "values to a dimension"));
  }
  const auto id = reader.number<uint32_t>();
  tensor.start = reader.number<uint64_t>();

  const auto* type = std::ranges::find(kTensorTypes, id, &TensorType::id);
  if (type != kTensorTypes.end()) header.dtype = type->name;
  const int64_t block = block_length(header.dtype);
  if (block == 0) {
    fail(
        "{}: tensor {} is {}. Choose a set of the types that it reads, such as "
        "unsloth/MiniMax-M3.1-Flash-GGUF:UD-Q2_K_XL",
        file->path().string(), header.name,
        header.dtype.empty()
            ? fmt::format("of type {}, which is private to a fork of llama.cpp and unknown to Sluice", id)
            : header.dtype + ", which Sluice does not support");
  }
  if ((header.shape.empty() ? 1 : header.shape.back()) % block != 0) {
    reader.refuse(
        fmt::format("tensor {} is {}, whose rows are not whole blocks", header.name, header.type_and_shape()));
  }
  return tensor;
}

template <typename T>
void append_number(std::string& out, T value) {
  const auto bytes = std::bit_cast<std::array<char, sizeof value>>(value);
  out.append(bytes.data(), bytes.size());
}

void append_text(std::string& out, std::string_view text) {
  append_number<uint64_t>(out, text.size());
  out += text;
}

KeyType key_type_of(std::string_view name, const nlohmann::ordered_json& value) {
  if (value.is_array()) return KeyType::kList;
  if (value.is_string()) return KeyType::kString;
  if (value.is_boolean()) return KeyType::kBool;
  if (value.is_number_float()) return KeyType::kF32;
  if (name == "split.no" || name == "split.count") return KeyType::kU16;
  return name == "split.tensors.count" || name == "tokenizer.ggml.token_type" ? KeyType::kI32 : KeyType::kU32;
}

void append_value(std::string& out, std::string_view name, const nlohmann::ordered_json& value) {
  switch (key_type_of(name, value)) {
    case KeyType::kList:
      append_number(out, value.empty() ? KeyType::kString : key_type_of(name, value.front()));
      append_number<uint64_t>(out, value.size());
      for (const auto& item : value) append_value(out, name, item);
      return;
    case KeyType::kString:
      return append_text(out, value.get_ref<const std::string&>());
    case KeyType::kBool:
      return append_number(out, value.get<bool>());
    case KeyType::kF32:
      return append_number(out, value.get<float>());
    case KeyType::kU16:
      return append_number(out, value.get<uint16_t>());
    default:
      return append_number(out, value.get<uint32_t>());
  }
}

}  // namespace

void RawTensor::read(uint64_t offset, std::span<std::byte> out) const {
  try {
    file->read(start + offset, out);
    file->refuse_if_changed();
  } catch (const Error& error) {
    fail("{} (reading tensor {})", error.what(), header.name);
  }
}

Container::Container(const std::filesystem::path& path, std::string_view architecture) : path_(path) {
  const auto file = std::make_shared<const File>(path, File::Mode::kRead);
  HeaderReader reader(*file);
  check_beginning(*file, reader);
  const uint64_t tensor_count = reader.count(kMostTensors, "tensors");
  auto keys = std::make_unique<nlohmann::json>(nlohmann::json::object());
  for (uint64_t left = reader.count(kMostKeys, "keys"); left > 0; --left) {
    const std::string name = reader.name();
    if (keys->contains(name)) reader.refuse(fmt::format("it has the key {} twice", name));
    (*keys)[name] = reader.value(reader.number<KeyType>());
  }
  keys_ = std::make_shared<JsonFile>(std::move(keys), path.string());
  if (const JsonValue own = key("general.architecture");
      !architecture.empty() && (!own || own.string() != architecture)) {
    own.refuse(
        fmt::format(R"(Sluice serves only MiniMax-M3 and MiniMax-M3.1, where this file's is "{}")", architecture));
  }

  const JsonValue given = key("general.alignment");
  const uint64_t alignment = given ? given.integer(1, kMostAlignment) : kDefaultAlignment;
  for (uint64_t index = 0; index < tensor_count; ++index) tensors_.push_back(read_record(reader, file));
  const uint64_t data_start = round_up(reader.position(), alignment);
  const uint64_t size = file->size();
  uint64_t end = data_start;
  for (RawTensor& tensor : tensors_) {
    const uint64_t start = round_up(end, alignment);
    if (tensor.start != start - data_start) {
      reader.refuse(fmt::format("tensor {} begins at offset {}, but should at {}", tensor.header.name, tensor.start,
                                start - data_start));
    }
    if (start > size || tensor.header.bytes() > size - start) {
      fail("{} is truncated at tensor {}: it has {} bytes. Download it again", path.string(), tensor.header.name, size);
    }
    tensor.start = start;
    end = start + tensor.header.bytes();
  }
  // A file that is too long is what a wrongly resumed download gives.
  if (size > round_up(end, alignment)) {
    fail("{} is corrupt: it has {} bytes, but its header describes {}. Download it again", path.string(), size, end);
  }
}

std::string encode_header(const nlohmann::ordered_json& keys, const std::vector<TensorHeader>& tensors) {
  std::string out(kMagic);
  append_number(out, kVersion);
  append_number<uint64_t>(out, tensors.size());
  append_number<uint64_t>(out, keys.size());
  for (const auto& [name, value] : keys.items()) {
    append_text(out, name);
    append_number(out, key_type_of(name, value));
    append_value(out, name, value);
  }
  uint64_t offset = 0;
  for (const TensorHeader& tensor : tensors) {
    append_text(out, tensor.name);
    append_number(out, static_cast<uint32_t>(tensor.shape.size()));
    for (const int64_t extent : std::views::reverse(tensor.shape)) append_number(out, extent);
    append_number(out, std::ranges::find(kTensorTypes, tensor.dtype, &TensorType::name)->id);
    append_number(out, offset);
    offset += round_up(tensor.bytes(), kDefaultAlignment);
  }
  out.resize(round_up<size_t>(out.size(), kDefaultAlignment));
  return out;
}

}  // namespace sluice::checkpoint::gguf
