#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/json_reader.h"
#include "base/numeric.h"
#include "base/units.h"
#include "text/json/json.h"
#include "text/template/jinja_template.h"

namespace sluice::api {

// A request takes at most ten times its size in memory, and kValueAllowance more for its JSON values, which cost far
// more than their text. The limits keep them within that. tests/python/api/test_request_memory.py measures it.
inline constexpr uint64_t kValueAllowance = 64 * kMiB;
// In one request, with those of the JSON inside its strings. A list of token ids counts as one. A history of 20,000
// tool calls, which fills a window of a million tokens, has under 450,000.
inline constexpr size_t kMaxRequestValues = 500'000;
// In one entry of a field that is a list, such as a message or a tool, and in the template's variables.
inline constexpr size_t kMaxEntryValues = text::kMaxTemplateValues;
inline constexpr size_t kMaxListEntries = text::kMaxTemplateEntries;

// The keys that readers have asked for at one place in a request. All the items of a list count as one place.
struct AskedNames {
  std::map<std::string, AskedNames, std::less<>> members;
  bool free_form = false;  // the client chooses the keys, as in a schema
};

// A place in a request's JSON. It keeps the parsed body alive, and refuses by throwing InvalidInput with its path.
class Field : public JsonReader<Field, Json> {
 public:
  // Is told how much memory the request will need at its peak, whenever parsing has raised that. It may throw.
  using Reserve = std::function<void(uint64_t bytes)>;

  // Throws unless `text` is a JSON object.
  static Field parse_body(std::string_view text, Reserve reserve = {});

  // Also notes that the key was asked for.
  Field operator[](std::string_view key) const;  // NOLINT(bugprone-derived-method-shadowing-base-method)
  // Compares with JSON text, numbers by their value.
  bool equals(std::string_view json) const;

  const std::string& string_within(size_t most_bytes) const;
  bool flag(bool fallback = false) const { return *this ? boolean() : fallback; }
  std::string_view string_or_empty() const { return *this ? string() : std::string_view(); }
  const std::string& name() const;  // a string that is not empty
  uint64_t integer_bits() const;    // of any signed or unsigned 64-bit integer
  // Where token ids belong, a list of whole numbers is packed. It is then no list, and only token_ids() reads it.
  bool is_packed() const;
  std::vector<TokenId> token_ids(int vocabulary) const;
  std::string object_text() const;
  // The text of an object of just these members, less those that are absent.
  std::string members_text(std::initializer_list<std::string_view> keys) const;
  const Json& json() const { return *node_; }
  // Which is how PHP and Lua write an empty object.
  bool is_empty_list() const { return is_list() && size() == 0; }
  // Another value in this one's place. replaced_by() is for one that is made of the request's own parts, and attach()
  // for JSON text from elsewhere, which counts against the request's limits.
  Field replaced_by(Json value) const;
  Field attach(std::string_view json) const;
  // For a string of JSON text. Throws InvalidInput if that is malformed.
  bool holds_object() const;

  // What the request holds from when it is tokenized until it is answered: its conversation and its tools' schemas.
  uint64_t kept_bytes() const;

  // Says that any key may come here. object_text() does so too.
  const Field& free_form() const;
  const AskedNames& asked_names() const { return *asked_; }

  // `complaint` follows the path: "must be a string".
  [[noreturn]] void refuse(std::string_view complaint) const;
  // For a request that is well formed, but asks for what Sluice cannot do yet.
  [[noreturn]] void refuse_unsupported(std::string_view advice) const;
  // For a field that changes a reply on other servers. Ignoring it would give a reply that only looks right, so it is
  // refused unless it is absent or equals `harmless`: JSON text that asks for what happens anyway.
  void allow_only(std::string_view harmless = {}) const;

 private:
  friend JsonReader;
  struct Body;
  static constexpr std::string_view kWholeNumber = "an integer";
  static constexpr size_t kMaxKeyInPath = 64;  // each member copies its path, so a long key must not be in it whole

  Field(std::shared_ptr<Body> body, const Json* node, AskedNames* asked, std::string path)
      : JsonReader(node, std::move(path)), body_(std::move(body)), asked_(asked) {}
  Field at(const Json* node, std::string path) const { return {body_, node, asked_, std::move(path)}; }
  [[noreturn]] void expected(std::string_view what) const;

  std::shared_ptr<Body> body_;
  AskedNames* asked_;  // null where nothing is recorded
};

}  // namespace sluice::api

extern template class sluice::JsonReader<sluice::api::Field, sluice::Json>;
