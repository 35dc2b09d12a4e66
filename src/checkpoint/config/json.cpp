#include "checkpoint/config/json.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"

template class sluice::JsonReader<sluice::checkpoint::JsonValue, nlohmann::json>;

namespace sluice::checkpoint {
namespace {

using nlohmann::json;

std::string printable(const json& scalar) { return scalar.dump(-1, ' ', true, json::error_handler_t::replace); }

std::string describe_node(const json* node) {
  constexpr size_t kLongest = 80;
  if (node == nullptr) return "missing";
  if (node->is_object()) return "an object";
  if (node->is_array()) return fmt::format("a list of {}", node->size());
  const std::string text = printable(*node);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

// The library's message, less its error code and its echo of the input, which may be binary.
std::string_view cause(const json::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(message.find(' ') + 1);
  return message.substr(0, message.find("; last read"));
}

}  // namespace

void JsonValue::refuse(std::string_view reason) const {
  fail("{}: {} is {}, but {}", *file_name_, path_, describe_node(node_), reason);
}

JsonFile::JsonFile(std::string_view text, std::string file_name, std::string_view key)
    : file_name_(std::move(file_name)) {
  try {
    root_ = std::make_unique<json>();
    (key.empty() ? *root_ : (*root_)[key]) = json::parse(text);
  } catch (const json::exception& error) {
    fail("{} is not valid JSON: {}", file_name_, cause(error));
  }
  if (!root_->is_object()) fail("{} holds {}, but must hold a JSON object", file_name_, describe_node(root_.get()));
}

JsonFile::JsonFile(std::unique_ptr<json> root, std::string file_name)
    : file_name_(std::move(file_name)), root_(std::move(root)) {}

JsonFile::~JsonFile() = default;

void allow_only_flag(const JsonValue& value, bool supported) {
  if (value && value.flag() != supported) value.refuse(fmt::format("only {} is supported", supported));
}

void allow_only_text(const JsonValue& value, std::string_view supported) {
  if (value && value.string() != supported) value.refuse(fmt::format(R"(only "{}" is supported)", supported));
}

void allow_only_number(const JsonValue& value, int supported) {
  if (value) value.integer(supported, supported);
}

std::string json_quoted(std::string_view text) { return printable(json(text)); }

std::string json_file_text(const nlohmann::ordered_json& root) {
  return root.dump(2, ' ', true, json::error_handler_t::replace) + '\n';
}

}  // namespace sluice::checkpoint
