#include "text/json/json.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

// The library's lexer takes a byte at a time, which for the base64 of an agent's screenshots would cost more than all
// else in its request. So long strings that need no lexing are taken out of the text first.
struct LiftedStrings {
  std::string rest;                                        // has "" in their places
  std::unordered_map<size_t, std::string_view> by_number;  // keys are counted too
};

bool is_plain_ascii(std::string_view text) {
  uint8_t odd = 0;
  for (const uint8_t letter : text) odd |= (letter < ' ') | (letter > '~') | (letter == '\\');
  return odd == 0;
}

size_t closing_quote(std::string_view text, size_t opening) {
  size_t quote = opening;
  do {
    quote = text.find('"', quote + 1);
  } while (quote != std::string_view::npos && (quote - text.find_last_not_of('\\', quote - 1)) % 2 == 0);
  return quote;
}

LiftedStrings lift_long_strings(std::string_view text) {
  constexpr size_t kLongBytes = 4096;
  LiftedStrings lifted;
  size_t copied = 0;
  for (size_t opening = text.find('"'), number = 0; opening != std::string_view::npos; ++number) {
    const size_t closing = closing_quote(text, opening);
    if (closing == std::string_view::npos) break;
    const std::string_view inside = text.substr(opening + 1, closing - opening - 1);
    if (inside.size() >= kLongBytes && is_plain_ascii(inside)) {
      lifted.by_number.emplace(number, inside);
      lifted.rest += text.substr(copied, opening + 1 - copied);
      copied = closing;
    }
    opening = text.find('"', closing + 1);
  }
  if (copied > 0) lifted.rest += text.substr(copied);
  return lifted;
}

// Builds a value from the parser's events. The library's own builder has no limits, and takes time in proportion to
// the square of an ordered object's size.
class LimitedBuilder final : public nlohmann::json_sax<Json> {
 public:
  LimitedBuilder(const std::string& field, const LiftedStrings& lifted, const JsonWatcher& watch)
      : field_(field), lifted_(lifted), watch_(watch), open_(1) {}

  Json take_result() { return std::move(open_.front().values.front()); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(take_text(value, /*is_key=*/false)); }
  bool binary(binary_t& value) override { return add(std::move(value)); }

  bool start_array(size_t /*size*/) override {
    open();
    open_.back().packs = watch_.packs && watch_.packs(outer_key_, inner_key_);
    return true;
  }
  bool end_array() override {
    Container list = close();
    return add(list.packed.empty() ? Json(std::move(list.values)) : Json::binary(std::move(list.packed)));
  }

  bool start_object(size_t /*size*/) override { return open(); }
  bool key(std::string& name) override {
    Container& object = open_.back();
    const auto& [key, position] =
        *object.positions.try_emplace(take_text(name, /*is_key=*/true), object.values.size()).first;
    object.next = position;
    if (open_.size() == 2) outer_key_ = key;
    if (open_.size() <= 3) inner_key_ = open_.size() == 3 ? key : "";
    if (object.positions.size() > kMaxJsonKeys) refuse(fmt::format("an object has over {} keys", kMaxJsonKeys));
    return true;
  }
  bool end_object() override {
    Container object = close();
    std::vector<const std::string*> names(object.values.size());
    for (const auto& [name, position] : object.positions) names[position] = &name;
    Json::object_t members;
    members.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) members.emplace_back(*names[i], std::move(object.values[i]));
    return add(std::move(members));
  }

  bool parse_error(size_t /*offset*/, const std::string& /*token*/, const Json::exception& error) override {
    // Leave out the library's error code, and its quotation of the input, which may be megabytes long.
    constexpr size_t kLongestReason = 200;
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find("] ") + 2);
    refuse(reason.substr(0, std::min(reason.find("; last read"), kLongestReason)));
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    throw InvalidInput(field_, fmt::format("invalid JSON: {}", reason));
  }

 private:
  struct Container {
    Json::array_t values;
    std::unordered_map<std::string, size_t> positions;  // of an object's keys in `values`
    size_t next = 0;                                    // where the next value goes
    bool packs = false;
    Json::binary_t::container_type packed;

    bool is_list() const { return positions.empty(); }  // an object has a key before it has a value
  };

  std::string take_text(std::string& lexed, bool is_key) {
    const auto found = lifted_.by_number.find(strings_++);
    std::string text = found == lifted_.by_number.end() ? std::move(lexed) : std::string(found->second);
    if (watch_.on_text) watch_.on_text(text, is_key);
    return text;
  }

  bool open() {
    if (open_.size() > kMaxJsonDepth) refuse(fmt::format("nested over {} levels deep", kMaxJsonDepth));
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  // False if the value is no such number, and then the list's earlier entries become values too.
  bool pack(const Json& value) {
    Container& list = open_.back();
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number >= 0 && number <= INT32_MAX && number == std::floor(number)) {
      const auto entry = static_cast<int32_t>(number);
      list.packed.resize(list.packed.size() + sizeof entry);
      std::memcpy(&*(list.packed.end() - sizeof entry), &entry, sizeof entry);
      return true;
    }
    list.packs = false;
    const auto packed = std::exchange(list.packed, {});
    for (size_t index = 0; index < packed.size() / sizeof(int32_t); ++index) keep(packed_entry(packed, index));
    return false;
  }

  void keep(Json value) {
    Container& container = open_.back();
    if (watch_.on_value) {
      const bool in_entry = open_.size() > 2 && open_[2].is_list();
      watch_.on_value({outer_key_, container.is_list() ? container.next + 1 : 0, in_entry ? ++entry_values_ : 0});
      if (open_.size() <= 3) entry_values_ = 0;
    }
    if (container.next == container.values.size()) container.values.emplace_back();
    container.values[container.next++] = std::move(value);
  }

  bool add(Json value) {
    if (!open_.back().packs || !pack(value)) keep(std::move(value));
    return true;
  }

  const std::string& field_;
  const LiftedStrings& lifted_;
  const JsonWatcher& watch_;
  std::string outer_key_;
  std::string inner_key_;
  size_t entry_values_ = 0;
  size_t strings_ = 0;
  std::vector<Container> open_;  // the first receives the whole value
};

struct Surrogate {
  unsigned code = 0;
  size_t size = 0;  // of its spelling; 0 if there is none

  bool leads() const { return code < 0xDC00; }
};

// Spelled as an escape, or in the three bytes that UTF-8 would give it if it allowed surrogates.
Surrogate surrogate_at(std::string_view text) {
  const auto byte = [&](size_t index) -> unsigned { return static_cast<uint8_t>(text[index]); };
  if (text.size() >= 3 && byte(0) == 0xED && (byte(1) & 0xE0) == 0xA0 && (byte(2) & 0xC0) == 0x80) {
    return {0xD000 | (byte(1) & 0x3F) << 6 | (byte(2) & 0x3F), 3};
  }
  unsigned code = 0;
  if (text.size() >= 6 && text.starts_with("\\u")) std::from_chars(text.data() + 2, text.data() + 6, code, 16);
  return code >= 0xD800 && code <= 0xDFFF ? Surrogate{code, 6} : Surrogate{};
}

Json parse_around(std::string_view text, const LiftedStrings& lifted, const std::string& field,
                  const JsonWatcher& watch) {
  const std::optional<std::string> repaired = repair_json(text);
  if (repaired) text = *repaired;
  LimitedBuilder builder(field, lifted, watch);
  if (const auto offset = find_invalid_utf8(text)) builder.refuse(fmt::format("not UTF-8 at byte {}", *offset));
  // The library would take it for the end, and ignore the rest.
  if (const size_t offset = text.find('\0'); offset != std::string_view::npos) {
    builder.refuse(fmt::format("an unescaped NUL at byte {}", offset));
  }
  Json::sax_parse(text, &builder);
  return builder.take_result();
}

}  // namespace

std::optional<std::string> repair_json(std::string_view text) {
  std::string repaired;
  size_t copied = 0;
  bool in_string = false;
  for (size_t at = 0, size = 0; at < text.size(); at += size) {
    const char letter = text[at];
    size = letter == '\\' ? 2 : 1;
    if (letter == '"') in_string = !in_string;
    if (!in_string || (letter != '\\' && letter != '\xED' && letter != '\0')) continue;

    std::string mended = "\\u0000";
    if (letter != '\0') {
      const Surrogate first = surrogate_at(text.substr(at));
      if (first.size == 0) continue;
      const Surrogate second = surrogate_at(text.substr(at + first.size));
      const bool paired = first.leads() && !second.leads();
      size = first.size + (paired ? second.size : 0);
      if (size == sizeof R"(\ud83d\ude00)" - 1) continue;
      mended = paired ? fmt::format("\\u{:x}\\u{:x}", first.code, second.code) : "\\ufffd";
    }
    repaired.append(text.substr(copied, at - copied)).append(mended);
    copied = at + size;
  }
  if (copied == 0) return std::nullopt;
  return std::move(repaired.append(text.substr(copied)));
}

Json parse_json(std::string_view text, const std::string& field, const JsonWatcher& watch) {
  const LiftedStrings lifted = lift_long_strings(text);
  if (lifted.by_number.empty()) return parse_around(text, {}, field, watch);
  try {
    return parse_around(lifted.rest, lifted, field, watch);
  } catch (const InvalidInput&) {
    return parse_around(text, {}, field, watch);  // which fails too, but names the true place
  }
}

int32_t packed_entry(std::span<const uint8_t> packed, size_t index) {
  int32_t entry = 0;
  std::memcpy(&entry, &packed[index * sizeof entry], sizeof entry);
  return entry;
}

std::string json_string(std::string_view text) { return Json(text).dump(); }

}  // namespace sluice::text
