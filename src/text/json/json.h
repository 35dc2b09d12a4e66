#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>  // whoever uses a Json includes <nlohmann/json.hpp>, which is slow to compile
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace sluice {
// Keeps keys in the order they were written, which the model sees.
using Json = nlohmann::ordered_json;
}  // namespace sluice

namespace sluice::text {

// Code that walks a value recurses, and finding a key takes time in proportion to the size of its object.
inline constexpr int kMaxJsonDepth = 128;
inline constexpr int kMaxJsonKeys = 10'000;  // in one object

struct JsonPlace {
  std::string_view outer_key;  // of the outermost object's member that the value lies in
  size_t list_entries = 0;     // so far, if the value is a list's entry
  size_t entry_values = 0;     // if that member is a list, the values so far in its current entry
};

struct JsonWatcher {
  // Is told of each value as soon as it is parsed. It may throw, to end the parsing of a text that holds too much.
  std::function<void(const JsonPlace& place)> on_value;
  // Is given the keys of the two outermost objects around a list. If it says so, a list of only whole numbers from 0 to
  // INT32_MAX becomes one binary value, which holds them as int32_t in a quarter of the memory.
  std::function<bool(std::string_view outer_key, std::string_view inner_key)> packs;
  // Is shown each string and key, and may throw too.
  std::function<void(std::string_view text, bool is_key)> on_text;
};

// The one way to parse JSON that a client sent. Throws InvalidInput for `field` if the text is malformed, is not UTF-8
// or passes a limit. A byte order mark is skipped; of a repeated key, the first position and the last value are kept.
// In a string, half a surrogate pair becomes U+FFFD and a NUL needs no escape: clients that cut or quote a tool's
// output send both, and would send them again in every later turn.
Json parse_json(std::string_view text, const std::string& field, const JsonWatcher& watch = {});

// Reads the bytes of a list that a JsonWatcher had packed.
int32_t packed_entry(std::span<const uint8_t> packed, size_t index);

// The text with its half surrogate pairs and bare NULs mended, as parse_json() reads it. Nothing if it has neither.
std::optional<std::string> repair_json(std::string_view text);

// UTF-8 text as a JSON string, quotes included.
std::string json_string(std::string_view text);

}  // namespace sluice::text
