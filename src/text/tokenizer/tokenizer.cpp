#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/word_splitter.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

// What tokenizer.json holds, with the printable alphabet that it spells tokens in turned back into bytes.
struct TokenizerFile {
  std::string split_pattern;
  std::vector<std::string> tokens;  // by id, none empty: the ordinary tokens, then those that are only added tokens
  int ordinary_count = 0;
  std::vector<std::pair<std::string, std::string>> merges;  // the first is applied first
  std::vector<TokenId> added;
  std::vector<TokenId> special;  // those of them that the file calls so
};

// Unlike a client's JSON, this has an object of 200,000 keys, whose order does not matter.
using nlohmann::json;

// A value and its path in the file. A missing value reads as null.
struct Node {
  const json& value;
  std::string path;

  Node operator[](const char* key) const {
    static const json missing;
    const auto found = value.find(key);
    return {found == value.end() ? missing : *found, path.empty() ? key : fmt::format("{}.{}", path, key)};
  }

  Node item(size_t index) const { return {value.at(index), fmt::format("{}[{}]", path, index)}; }

  const Node& of_type(json::value_t type) const {
    if (value.type() != type) fail("{} must be of type {}, not {}", path, json(type).type_name(), value.type_name());
    return *this;
  }

  const std::string& text() const { return of_type(json::value_t::string).value.get_ref<const std::string&>(); }
  size_t count() const { return of_type(json::value_t::array).value.size(); }

  void require(std::initializer_list<json> supported) const {
    if (std::ranges::find(supported, value) != supported.end()) return;
    fail("{} is {}, but only {} is supported", path, value.is_structured() ? value.type_name() : value.dump(),
         supported.begin()->dump());
  }
};

// Saving a tokenizer again through transformers can add a post-processor that leaves the ids as they are.
void check_post_processor(const Node& processor) {
  const Node single = processor["single"];
  const bool adds_nothing = single.value.is_array() && single.count() == 1 && single.value[0].contains("Sequence");
  if (processor["type"].value == "ByteLevel" || adds_nothing) return;
  processor["type"].require({nullptr});
}

// `truncation` and `padding` are not read: calibration runs leave them behind, and transformers overrides them too.
void check_pipeline(const Node& root) {
  root["normalizer"]["type"].require({"NFC"});
  check_post_processor(root["post_processor"]);
  root["decoder"]["type"].require({"ByteLevel"});

  const Node model = root["model"];
  model["type"].require({"BPE"});
  model["dropout"].require({nullptr, 0});
  model["continuing_subword_prefix"].require({"", nullptr});
  model["end_of_word_suffix"].require({"", nullptr});
  model["ignore_merges"].require({false, nullptr});
}

std::string read_split_pattern(const Node& pre_tokenizer) {
  pre_tokenizer["type"].require({"Sequence"});
  const Node steps = pre_tokenizer["pretokenizers"];
  if (steps.count() != 2)
    fail("{} has {} steps, but only Split then ByteLevel is supported", steps.path, steps.count());

  const Node split = steps.item(0);
  split["type"].require({"Split"});
  split["behavior"].require({"Removed"});
  split["invert"].require({true});
  const Node byte_level = steps.item(1);
  byte_level["type"].require({"ByteLevel"});
  byte_level["add_prefix_space"].require({false});
  byte_level["use_regex"].require({false});
  return split["pattern"]["Regex"].text();
}

// GPT-2's alphabet: a visible Latin-1 character stands for itself, and the other 68 bytes take U+0100 onwards in order.
constexpr auto kByteOfLetter = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  int next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : next_spare++] = byte;
  }
  return bytes;
}();

// A spelling outside the alphabet, as an added token's may be, stands for itself.
std::string spelled_bytes(std::string_view spelling) {
  std::string bytes;
  for (size_t i = 0; i < spelling.size(); ++i) {
    size_t letter = static_cast<uint8_t>(spelling[i]);
    if (letter >= 0xE0) return std::string(spelling);
    if (letter >= 0x80) letter = (letter & 0x1F) << 6 | (spelling[++i] & 0x3F);
    if (letter >= kByteOfLetter.size() || kByteOfLetter[letter] < 0) return std::string(spelling);
    bytes += static_cast<char>(kByteOfLetter[letter]);
  }
  return bytes;
}

std::vector<std::string> read_vocabulary(const Node& vocabulary) {
  std::vector<std::string> tokens(vocabulary.of_type(json::value_t::object).value.size());
  for (const auto& [spelling, id] : vocabulary.value.get_ref<const json::object_t&>()) {
    if (spelling.empty()) fail("{} has an empty token", vocabulary.path);
    if (!id.is_number_unsigned() || id.get<size_t>() >= tokens.size() || !tokens[id.get<size_t>()].empty()) {
      fail("{} must use each id from 0 to {} once, which \"{}\" does not", vocabulary.path, tokens.size() - 1,
           spelling);
    }
    tokens[id.get<size_t>()] = spelled_bytes(spelling);
  }
  return tokens;
}

// Older files write a merge as "a b", newer ones as ["a", "b"].
std::pair<std::string, std::string> read_merge(const Node& merges, size_t index) {
  const json& merge = merges.value[index];
  if (merge.is_string()) {
    const std::string_view both = merge.get_ref<const std::string&>();
    const size_t space = both.find(' ');
    if (space != std::string_view::npos) {
      return {spelled_bytes(both.substr(0, space)), spelled_bytes(both.substr(space + 1))};
    }
  } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {spelled_bytes(merge[0].get_ref<const std::string&>()),
            spelled_bytes(merge[1].get_ref<const std::string&>())};
  }
  fail("{} is not a pair of tokens", merges.item(index).path);
}

// `tokenizers` ignores an added token's id: it takes the vocabulary's, or else the next free one. A file that says
// otherwise would mean one thing to that library and another to its reader.
void read_added_token(const Node& token, const json& vocabulary, TokenizerFile& file) {
  for (const char* option : {"single_word", "lstrip", "rstrip", "normalized"}) token[option].require({false, nullptr});
  const std::string& content = token["content"].text();
  if (content.empty()) fail("{} is empty", token.path);

  const size_t id = vocabulary.value(content, file.tokens.size());
  if (token["id"].value != id) fail("{} (\"{}\") must have id {}", token.path, content, id);
  if (id == file.tokens.size()) file.tokens.push_back(content);
  if (file.tokens[id] != content) fail("{} (\"{}\") stands for other bytes in the vocabulary", token.path, content);
  file.added.push_back(static_cast<TokenId>(id));
  if (token["special"].value == true) file.special.push_back(static_cast<TokenId>(id));
}

json parse(std::string_view text) {
  try {
    return json::parse(text);
  } catch (const json::exception& error) {
    fail("invalid JSON: {:.300}", error.what());
  }
}

// Throws Error if the file is malformed, or its pipeline is not the one that Tokenizer implements.
TokenizerFile parse_tokenizer_file(std::string_view text) {
  const json document = parse(text);
  const Node root{document, ""};
  check_pipeline(root);

  const Node vocabulary = root["model"]["vocab"];
  TokenizerFile file{.split_pattern = read_split_pattern(root["pre_tokenizer"]), .tokens = read_vocabulary(vocabulary)};
  file.ordinary_count = static_cast<int>(file.tokens.size());

  const Node merges = root["model"]["merges"];
  file.merges.reserve(merges.count());
  for (size_t i = 0; i < merges.count(); ++i) file.merges.push_back(read_merge(merges, i));

  const Node added = root["added_tokens"];
  if (!added.value.is_null()) {
    for (size_t i = 0; i < added.count(); ++i) read_added_token(added.item(i), vocabulary.value, file);
  }
  return file;
}

}  // namespace

struct Tokenizer::Impl {
  explicit Impl(TokenizerFile file)
      : tokens(std::move(file.tokens)),
        splitter(file.split_pattern),
        bpe(std::span(tokens).first(file.ordinary_count), file.merges),
        special(std::move(file.special)) {
    std::ranges::sort(file.added, std::greater(), [&](TokenId id) { return tokens[id].size(); });
    for (const TokenId id : file.added) added[static_cast<uint8_t>(tokens[id].front())].push_back(id);
  }

  std::optional<TokenId> added_token_at(std::string_view text, size_t offset, const AddedTokenFilter& accept) const {
    for (const TokenId id : added[static_cast<uint8_t>(text[offset])]) {
      if (text.substr(offset).starts_with(tokens[id]) && (!accept || accept(id, offset))) return id;
    }
    return std::nullopt;
  }

  void encode_ordinary(std::string_view text, std::vector<TokenId>& out) const {
    if (text.empty()) return;
    std::string normal = to_nfc(text);
    if (normal == text) std::string().swap(normal);  // the copy is freed before the tokens need their memory
    splitter.split(normal.empty() ? text : normal, [&](std::string_view word) { bpe.encode(word, out); });
  }

  std::vector<std::string> tokens;
  WordSplitter splitter;
  Bpe bpe;
  std::vector<TokenId> special;
  std::array<std::vector<TokenId>, 256> added;  // by first byte, longest first
};

Tokenizer::Tokenizer(std::string_view tokenizer_json) {
  try {
    impl_ = std::make_unique<Impl>(parse_tokenizer_file(tokenizer_json));
  } catch (const Error& error) {
    fail("tokenizer.json: {}", error.what());
  }
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, const AddedTokenFilter& accept) const {
  std::vector<TokenId> out;
  out.reserve(text.size());
  encode_into(text, accept, out);
  return out;
}

void Tokenizer::encode_into(std::string_view text, const AddedTokenFilter& accept, std::vector<TokenId>& out) const {
  if (const auto offset = find_invalid_utf8(text)) {
    throw InvalidInput("", fmt::format("the text is not UTF-8 at byte {}", *offset));
  }
  size_t done = 0;
  for (size_t offset = 0; offset < text.size();) {
    const auto id = impl_->added_token_at(text, offset, accept);
    if (!id) {
      ++offset;
      continue;
    }
    impl_->encode_ordinary(text.substr(done, offset - done), out);
    out.push_back(*id);
    offset += bytes(*id).size();
    done = offset;
  }
  impl_->encode_ordinary(text.substr(done), out);
}

std::string Tokenizer::decode(std::span<const TokenId> tokens) const {
  std::string joined;
  for (const TokenId id : tokens) joined += bytes(id);
  return repair_utf8(joined);
}

std::string_view Tokenizer::bytes(TokenId id) const {
  return id >= 0 && id < size() ? impl_->tokens[id] : std::string_view();
}

bool Tokenizer::is_special(TokenId id) const { return std::ranges::count(impl_->special, id) > 0; }

int Tokenizer::size() const { return static_cast<int>(impl_->tokens.size()); }

std::optional<TokenId> Tokenizer::find(std::string_view text) const {
  if (text.empty()) return std::nullopt;
  const auto added = impl_->added_token_at(text, 0, {});
  return added && bytes(*added) == text ? added : impl_->bpe.find(text);
}

}  // namespace sluice::text
