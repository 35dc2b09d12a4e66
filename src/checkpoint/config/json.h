#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/json_reader.h"

namespace sluice::checkpoint {

// A place in a JsonFile, which must outlive it.
class JsonValue : public JsonReader<JsonValue, nlohmann::json> {
 public:
  bool flag() const { return is_number() ? integer(0, 1) == 1 : boolean(); }
  // Throws "FILE: PATH is VALUE, but REASON".
  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  friend JsonReader;
  friend class JsonFile;
  static constexpr std::string_view kWholeNumber = "a whole number";
  static constexpr size_t kMaxKeyInPath = std::string::npos;

  JsonValue(const nlohmann::json* node, const std::string* file_name, std::string path)
      : JsonReader(node, std::move(path)), file_name_(file_name) {}
  JsonValue at(const nlohmann::json* node, std::string path) const { return {node, file_name_, std::move(path)}; }
  [[noreturn]] void expected(std::string_view what) const { refuse(std::string("must be ").append(what)); }

  const std::string* file_name_;
};

// A parsed document. Its top level must be an object, unless it is given a `key`: then it is that member of the root.
class JsonFile {
 public:
  JsonFile(std::string_view text, std::string file_name, std::string_view key = {});
  JsonFile(std::unique_ptr<nlohmann::json> root, std::string file_name);
  ~JsonFile();
  JsonFile(const JsonFile&) = delete;
  JsonFile& operator=(const JsonFile&) = delete;

  JsonValue root() const { return {root_.get(), &file_name_, ""}; }

 private:
  std::string file_name_;
  std::unique_ptr<nlohmann::json> root_;
};

// Each refuses a value that is present and differs.
void allow_only_flag(const JsonValue& value, bool supported);
void allow_only_text(const JsonValue& value, std::string_view supported);
void allow_only_number(const JsonValue& value, int supported);

// `text` as a JSON string, with its quotes.
std::string json_quoted(std::string_view text);
// Indented, in ASCII, and with a final line break.
std::string json_file_text(const nlohmann::ordered_json& root);

}  // namespace sluice::checkpoint

extern template class sluice::JsonReader<sluice::checkpoint::JsonValue, nlohmann::json>;
