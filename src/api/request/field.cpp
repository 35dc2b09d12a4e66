#include "api/request/field.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>

#include "api/errors.h"
#include "api/wire.h"
#include "text/tokenizer/word_splitter.h"

template class sluice::JsonReader<sluice::api::Field, sluice::Json>;

namespace sluice::api {
namespace {

constexpr uint64_t kPeakBytesPerByte = 10;
constexpr uint64_t kPeakBytesPerValue = 1024;  // in the one message that is being rendered; others cost far less
constexpr uint64_t kPeakBytesPerKeptByte = 4;
constexpr size_t kValuesPerReservation = 64;
// Some text is longer in the prompt than in the body: what normalization lengthens, and an argument's key, which the
// template writes twice. So many of those extra bytes cost no more than a value, and count as one.
constexpr size_t kExtraBytesPerValue = 8;
constexpr size_t kShortKeyBytes = 8;

uint64_t peak_bytes(uint64_t text_bytes, uint64_t values) {
  return kPeakBytesPerByte * text_bytes + std::min(kPeakBytesPerValue * values, kValueAllowance);
}

bool holds_token_ids(std::string_view outer_key, std::string_view inner_key) {
  constexpr auto kFields =
      std::to_array<std::string_view>({"prompt", "input_ids", "token_ids", "tokens", "allowed_token_ids"});
  if (outer_key == "sampling_params") return inner_key == "allowed_token_ids";
  return std::ranges::find(kFields, outer_key) != kFields.end();
}

[[noreturn]] void refuse_dense(std::string_view whole, size_t most, std::string_view parts, std::string_view place) {
  throw ApiError(400,
                 fmt::format("{} has over {} {}, which would take too much memory; it passes that in {}", whole, most,
                             parts, in_quotes(place)),
                 "too_many_values");
}

std::string describe(const Json& value) {
  if (value.is_string()) return "a string";
  if (value.is_array() || value.is_binary()) return "a list";
  return value.is_object() ? "an object" : to_text(value);
}

}  // namespace

// A parsed request, which all its fields keep alive.
struct Field::Body {
  Json root;
  std::deque<Json> replacements;
  AskedNames asked;
  Reserve reserve;
  uint64_t text_bytes = 0;
  size_t values = 0;

  // Memory is reserved before the text is parsed, and then in steps as it turns out to hold many values.
  Json parse(std::string_view text, const std::string& path) {
    // A bare NUL is parsed as its escape, which has six times its size.
    if (text.find('\0') != std::string_view::npos) count_values(std::ranges::count(text, '\0'), "unescaped NULs");
    reserve_peak();
    size_t variables = 0;
    const auto on_value = [&](const text::JsonPlace& place) {
      const std::string_view field = path.empty() ? place.outer_key : path;
      count_values(1, field);
      if (place.entry_values > kMaxEntryValues) refuse_dense("one entry", kMaxEntryValues, "JSON values", field);
      if (field == "chat_template_kwargs" && ++variables > kMaxEntryValues)
        refuse_dense("one field", kMaxEntryValues, "JSON values", field);
      if (place.list_entries > kMaxListEntries) refuse_dense("a list", kMaxListEntries, "entries", field);
    };
    size_t extra_bytes = 0;
    const auto on_text = [&](std::string_view string, bool is_key) {
      extra_bytes += text::nfc_growth(string) + (is_key ? std::max(string.size(), kShortKeyBytes) - kShortKeyBytes : 0);
      count_values(extra_bytes / kExtraBytesPerValue, "long keys, or text that normalization lengthens");
      extra_bytes %= kExtraBytesPerValue;
    };
    Json parsed = text::parse_json(text, path, {on_value, path.empty() ? holds_token_ids : nullptr, on_text});
    reserve_peak();
    return parsed;
  }

  void count_values(size_t count, std::string_view field) {
    values += count;
    if (values > kMaxRequestValues) refuse_dense("the request", kMaxRequestValues, "JSON values", field);
    if (values % kValuesPerReservation < count) reserve_peak();  // the count has passed a multiple
  }

  void reserve_peak() const {
    if (reserve) reserve(peak_bytes(text_bytes, values));
  }
};

Field Field::parse_body(std::string_view text, Reserve reserve) {
  const auto body = std::make_shared<Body>();
  body->reserve = std::move(reserve);
  body->text_bytes = text.size();
  try {
    body->root = body->parse(text, "");
    if (!body->root.is_object()) throw InvalidInput("", "it is " + describe(body->root));
  } catch (const InvalidInput& error) {
    throw ApiError(400, fmt::format("the request body must be a JSON object: {}", error.what()), "invalid_json");
  }
  return {body, &body->root, &body->asked, ""};
}

Field Field::operator[](std::string_view key) const {
  Field found = JsonReader::operator[](key);
  found.asked_ = *this && asked_ != nullptr && !asked_->free_form ? &asked_->members[std::string(key)] : nullptr;
  return found;
}

bool Field::equals(std::string_view json) const { return *this && *node_ == text::parse_json(json, path_); }

const std::string& Field::string_within(size_t most_bytes) const {
  if (string().size() > most_bytes) refuse(fmt::format("may be at most {} bytes", most_bytes));
  return string();
}

const std::string& Field::name() const {
  if (string().empty()) refuse("must not be empty");
  return string();
}

uint64_t Field::integer_bits() const {
  if (*this && node_->is_number_integer()) return node_->get<uint64_t>();
  const std::optional<int64_t> whole = *this ? whole_value(*node_) : std::nullopt;
  // Past 2^53 a number with a point no longer names one integer.
  if (!whole || std::abs(*whole) > int64_t{1} << 53) expected("a 64-bit integer");
  return static_cast<uint64_t>(*whole);
}

bool Field::is_packed() const { return *this && node_->is_binary(); }

std::vector<TokenId> Field::token_ids(int vocabulary) const {
  const bool packed = is_packed();
  std::vector<TokenId> ids(packed ? node_->get_binary().size() / sizeof(int32_t) : size());
  for (size_t index = 0; index < ids.size(); ++index) {
    const Json unpacked = packed ? Json(text::packed_entry(node_->get_binary(), index)) : Json();
    const Json& entry = packed ? unpacked : (*node_)[index];
    const int64_t id = whole_value(entry).value_or(-1);
    if (id < 0 || id >= vocabulary) {
      at(&entry, fmt::format("{}[{}]", path_, index)).expected(fmt::format("a token id from 0 to {}", vocabulary - 1));
    }
    ids[index] = static_cast<TokenId>(id);
  }
  return ids;
}

std::string Field::object_text() const { return to_text(object().free_form().json()); }

Field Field::replaced_by(Json value) const {
  return {body_, &body_->replacements.emplace_back(std::move(value)), nullptr, path_};
}

Field Field::attach(std::string_view json) const {
  body_->text_bytes += json.size();
  return replaced_by(body_->parse(json, path_));
}

bool Field::holds_object() const { return body_->parse(string(), path_).is_object(); }

uint64_t Field::kept_bytes() const {
  return peak_bytes(body_->text_bytes / kPeakBytesPerKeptByte, body_->values / kPeakBytesPerKeptByte);
}

const Field& Field::free_form() const {
  if (asked_ != nullptr) asked_->free_form = true;
  return *this;
}

std::string Field::members_text(std::initializer_list<std::string_view> keys) const {
  Json members = Json::object();
  for (const std::string_view key : keys) {
    if (const Field value = (*this)[key]) members[std::string(key)] = value.json();
  }
  return to_text(members);
}

void Field::refuse(std::string_view complaint) const {
  throw InvalidInput(path_, fmt::format("{} {}", path_, complaint));
}

void Field::refuse_unsupported(std::string_view advice) const {
  throw ApiError(400, fmt::format("{} is not supported yet: {}", path_, advice), "unsupported_parameter", path_);
}

void Field::allow_only(std::string_view harmless) const {
  if (!*this) return;
  if (harmless.empty()) refuse_unsupported("leave it out");
  if (!equals(harmless)) refuse_unsupported(fmt::format("leave it out, or send {}", harmless));
}

void Field::expected(std::string_view what) const {
  refuse(*this ? fmt::format("must be {}, not {}", what, describe(*node_))
               : fmt::format("is required, and must be {}", what));
}

}  // namespace sluice::api
